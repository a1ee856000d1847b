"""A comparison's results as a table for the terminal."""

from rich import box
from rich.console import Console
from rich.table import Table

from hvdgluon.compare.results import Results, RunResult
from hvdgluon.compare.verdict import describe_training, judge

HEADINGS = ("run", "workers", "servers", "step ms", "samples/s", "accuracy", "weight error")


def print_table(results: Results, console: Console | None = None) -> None:
    # Model names, paths and failure reasons are the user's text, never markup.
    console = console or Console(markup=False, emoji=False, highlight=False)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(HEADINGS[0])
    for heading in HEADINGS[1:]:
        table.add_column(heading, justify="right")
    for run in results.runs:
        table.add_row(*cells(run))

    console.print(f"\n{describe_training(results)}", soft_wrap=True)
    # Wrapped names are hard to tell apart, so a wide table runs over the edge instead.
    table.width = console.measure(table, options=console.options.update_width(1000)).maximum
    console.print(table, crop=False)
    lines = [
        f"Weight error: largest distance from the reference after step {results.checked_steps}.",
        *(f"Note: {note}" for note in results.notes),
        *(f"{run.name} failed: {run.error}" for run in results.runs if run.error),
    ]
    for verdict in judge(results):
        lines += ["", f"{verdict.title}:", *(f"  {a}: {b}" for a, b in verdict.findings.items())]
    console.print("\n".join(lines), soft_wrap=True)


def cells(run: RunResult) -> list[str]:
    def show(value: float | None, style: str) -> str:
        return "-" if value is None else format(value, style)

    return [
        run.name,
        str(run.workers),
        str(run.servers),
        show(run.step_ms, ".2f"),
        show(run.samples_per_second, ",.0f"),
        "failed" if run.error else show(run.accuracy, ".1%"),
        show(run.max_weight_error, ".1e"),
    ]
