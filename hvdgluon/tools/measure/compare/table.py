"""A comparison's results as a table for the terminal."""

from rich import box
from rich.console import Console
from rich.table import Table

from hvdgluon.tools.measure.compare.results import Results
from hvdgluon.tools.measure.compare.verdict import describe_workload, judge, where_sync_gives_way


def print_table(results: Results, console: Console | None = None) -> None:
    # Model names, paths and failure reasons are the user's text, never markup.
    console = console or Console(markup=False, emoji=False, highlight=False)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    (first, *others), *rows = table_rows(results)
    table.add_column(first)
    for heading in others:
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(*row)

    if results.check:
        console.print("\n" + "\n\n".join(results.check.paragraphs()), soft_wrap=True)
    console.print(f"\n{describe_workload(results)}", soft_wrap=True)
    # Wrapped names are hard to tell apart, so a wide table runs over the edge instead.
    table.width = console.measure(table, options=console.options.update_width(1000)).maximum
    console.print(table, crop=False)
    steps = results.checked_steps
    lines = [
        f"Samples: {results.script.counting or 'none were counted'}."
        if results.script
        else f"Weight error: largest distance from the reference after step {steps}.",
        *(f"Note: {note}" for note in results.notes),
        *(f"{run.name} failed: {run.error}" for run in results.runs if run.error),
    ]
    if overview := where_sync_gives_way(results):
        lines += ["", "Synchronous training:", *(f"  {line}" for line in overview)]
    for verdict in judge(results):
        lines += ["", f"{verdict.title}:", *(f"  {a}: {b}" for a, b in verdict.findings.items())]
        lines += ["", verdict.command]
    console.print("\n".join(lines), soft_wrap=True)


def table_rows(results: Results) -> list[list[str]]:
    """The headings, then a row for each run."""
    last = ("samples a step", "data ms") if results.script else ("accuracy", "weight error")
    rows = [["run", "workers", "servers", "step ms", "samples/s", *last]]
    for run in results.runs:
        if results.script:
            own = [_show(run.samples_per_step, ",.0f"), _show(run.time_ms.get("data"), ".2f")]
        else:
            own = [_show(run.accuracy, ".1%"), _show(run.max_weight_error, ".1e")]
        speed = [_show(run.step_ms, ".2f"), _show(run.samples_per_second, ",.0f")]
        own[0] = "failed" if run.error else own[0]
        rows.append([run.name, str(run.workers), str(run.servers), *speed, *own])
    return rows


def _show(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
