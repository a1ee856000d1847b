"""The network lab: one machine as several hosts, each behind a link of a chosen bandwidth."""

from hvdgluon.launch.lab.network import Lab, check_available

__all__ = ["Lab", "check_available"]
