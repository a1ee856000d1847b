"""A plan, for the terminal."""

import math
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from hvdgluon.tools.planner.model import MOST_WORKERS, Problem
from hvdgluon.tools.planner.plan import Plan, label_of
from hvdgluon.units import format_bandwidth, format_bytes, format_seconds

_BAR_WIDTH = 12


def print_plan(plan: Plan) -> None:
    console, problem = Console(markup=False, emoji=False, highlight=False), plan.problem
    workers = "1 worker" if plan.workers == 1 else f"{plan.workers:,} workers, each"
    samples = f"{_number(problem.batch_size)} sample{'s' * (problem.batch_size != 1)}"
    console.print(
        f"{workers} with {samples} in a step of "
        f"{format_seconds(problem.step_seconds)}, on links of "
        f"{format_bandwidth(8 * problem.link)}. "
        f"The model has {problem.parameters:,} weights ({format_bytes(problem.model_bytes)}). "
        f"{_assumptions(problem)}\n\n"
        f"Servers needed: {plan.servers_needed:,}. To exchange the model once a step, each worker "
        f"moves {format_bytes(plan.worker_traffic)}/s each way, and the fabric carries "
        f"{format_bytes(plan.fabric_traffic)}/s."
    )
    headings = ["", "step", "samples/s", "efficiency", "bottleneck", "round trips", "scales to"]
    rows = [
        (
            option.label,
            format_seconds(option.prediction.step_seconds),
            _number(option.prediction.samples_per_second),
            _percent(option.prediction.efficiency),
            "the cores" if option.prediction.cores_are_the_limit else option.prediction.bottleneck,
            f"{option.prediction.round_trips:,}",
            f"{option.scaling_stops_at:,}" if option.scaling_stops_at else f"over {MOST_WORKERS:,}",
        )
        for option in plan.options
    ]
    console.print(_table(headings, rows))
    console.print("Samples a second, with bars on a logarithmic scale:")
    console.print(_chart(plan))
    if plan.costs:
        headings = ["cheapest first", "samples/s", "cost an hour", "a million samples"]
        costs = (
            (
                label_of(c.architecture, c.servers),
                c.samples_per_second,
                c.per_hour,
                c.per_million_samples,
            )
            for c in plan.costs
        )
        console.print(_table(headings, ((name, *map(_number, rest)) for name, *rest in costs)))
    console.print(f"A GPU on the servers? {plan.gpu_servers.reason}")
    for note in plan.notes:
        console.print(f"Note: {note}")


def _assumptions(problem: Problem) -> str:
    if tables := problem.tables:
        text = (
            f"Of those, {tables.parameters:,} are in tables, in rows of "
            f"{_number(tables.row_width)}. A worker touches {_number(tables.touched_rows)} of "
            "the rows in a step."
        )
    else:
        text = f"The largest layer has {_percent(problem.largest_layer)} of them."
    if problem.data_seconds:
        text += f" A batch takes {format_seconds(problem.data_seconds)} to load."
    if problem.update_on_servers:
        text += " Where servers update the weights, forward waits for all of them."
    return text


def _chart(plan: Plan) -> Table:
    counts = [2**power for power in range(MOST_WORKERS.bit_length())]
    speeds = [option.curve[count] for option in plan.options for count in counts]
    least, most, width = min(speeds), max(speeds), max(map(len, map(_number, speeds)))

    def bar(speed: float) -> str:
        length = math.log(2 * speed / least) / math.log(2 * most / least) * _BAR_WIDTH
        return f"{_number(speed):>{width}} {'#' * math.ceil(length):<{_BAR_WIDTH}}"

    rows = ([f"{n:,}", *(bar(option.curve[n]) for option in plan.options)] for n in counts)
    return _table(["workers", *(option.label for option in plan.options)], rows, justify="left")


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], justify: str = "right") -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for number, heading in enumerate(headings):
        table.add_column(heading, justify=justify if number else "left", overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        table.add_row(*row)
    return table


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "under 1%"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
