"""A comparison's results as a table for the terminal."""

from rich import box
from rich.console import Console
from rich.table import Table

from hvdgluon.compare.results import Results, RunResult

_FIGURES = ("workers", "servers", "step ms", "samples/s", "accuracy", "weight error")


def print_table(results: Results, console: Console | None = None) -> None:
    # Model names, paths and failure reasons are the user's text, never markup.
    console = console or Console(markup=False, emoji=False, highlight=False)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("run", overflow="fold")
    for heading in _FIGURES:
        table.add_column(heading, justify="right", overflow="fold")
    for run in results.runs:
        table.add_row(run.name, str(run.workers), str(run.servers), *_figures(run))

    training = results.training
    links = f", links of {results.bandwidth / 1e6:g} Mbit/s" if results.bandwidth else ""
    console.print(
        f"\n{training.model} ({results.parameters:,} weights) on {training.data}: "
        f"epochs {training.epochs}, global batch {training.batch_size}, "
        f"threads per rank {results.threads_per_rank}{links}",
        soft_wrap=True,
    )
    console.print(table)
    lines = [
        f"Weight error: largest distance from the reference after step {results.checked_steps}.",
        *(f"Note: {note}" for note in results.notes),
        *(f"{run.name} failed: {run.error}" for run in results.runs if run.error),
    ]
    console.print("\n".join(lines), soft_wrap=True)


def _figures(run: RunResult) -> list[str]:
    def show(value: float | None, style: str) -> str:
        return "-" if value is None else format(value, style)

    return [
        show(run.step_ms, ".2f"),
        show(run.samples_per_second, ",.0f"),
        "failed" if run.error else show(run.accuracy, ".1%"),
        show(run.max_weight_error, ".1e"),
    ]
