"""`report.html`: the verdict, the figures and the table, in one file that loads nothing."""

from hvdgluon.tools.measure.compare.report.page import write_report

__all__ = ["write_report"]
