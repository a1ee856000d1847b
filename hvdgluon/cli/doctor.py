"""`hvdgluon doctor`."""

import typer

from hvdgluon.errors import HvdgluonError

_DETAIL_COLUMN = 22


def doctor() -> None:
    """Report versions and build features, and run a two-rank job on each engine."""
    from hvdgluon.tools.doctor.checks import examine

    failed = []
    for finding in examine():
        verdict, colour, text = "ok", "green", finding.detail
        if not finding.works:
            verdict, colour = ("FAILED", "red") if finding.essential else ("note", "yellow")
            text += f"\n{finding.cure}"
            if finding.essential:
                failed.append(finding.name)
        text = text.replace("\n", "\n" + " " * _DETAIL_COLUMN)
        typer.echo(f"{typer.style(f'{verdict:8}', fg=colour)}{finding.name:14}{text}")
    if failed:
        raise HvdgluonError(f"These do not work: {', '.join(failed)}. Each has its cure above.")
