"""A benchmark's results, as tables and as JSON."""

import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from hvdgluon.cores import usable_cores
from hvdgluon.launch.placement import place_on_this_host
from hvdgluon.launch.spec import JobSpec
from hvdgluon.tools.measure.bench.memory import Usage
from hvdgluon.tools.measure.bench.settings import Settings
from hvdgluon.tools.measure.bench.sweep import Point
from hvdgluon.tools.measure.bench.training import FASTEST_STOCK, Case
from hvdgluon.tools.measure.bench.turns import Spread
from hvdgluon.tools.measure.contenders import Contender
from hvdgluon.tools.outputs import write_json

FORMAT = 2
_UNWRAPPED_COLUMNS = 1000


def write_report(path: Path, settings: Settings, key: str, results: Sequence[Case | Point]) -> None:
    slot = place_on_this_host(JobSpec([sys.executable], settings.workers))[0]
    inherited = os.environ.get("OMP_NUM_THREADS", "")
    document = {
        "format": FORMAT,
        "settings": asdict(settings),
        "cores": usable_cores(),
        "threads_per_rank": int(inherited) if inherited.isdecimal() else slot.threads,
        key: [asdict(result) for result in results],
    }
    write_json(document, path, option="--json")


def print_case(case: Case, settings: Settings) -> None:
    title = (
        f"{case.model}, {case.optimizer}: {settings.workers} workers, batch {case.batch_size} each"
    )
    title += f", {settings.load_ms:g} ms of loading" * bool(settings.load_ms)
    title += ", waiting only for the loss" * settings.overlaps
    if settings.rounds:
        baselines = [
            f"{case.fastest_stock or name}" if name == FASTEST_STOCK else name
            for name in case.rows[0].speed_up
        ]
        _print_table(
            f"{title}. Medians of {settings.rounds} rounds, with their range.",
            [
                *("contender", "path", "step ms"),
                *(f"speed-up over\n{name}" for name in baselines),
                *("bytes\nsent", "bytes\nreceived"),
            ],
            [
                [
                    *(row.name, row.path or ""),
                    *map(_spread, [row.step_ms, *row.speed_up.values()]),
                    *map(_busiest, [row.bytes_sent, row.bytes_received]),
                ]
                for row in case.rows
            ],
        )
    if measured := [(row.name, row.memory) for row in case.rows if row.memory]:
        moments = ("start", "end", "peak")
        _print_table(
            f"{title}. Summed PSS in MiB over {measured[0][1].steps} steps.",
            ["contender", *(f"{who}\n{when}" for who in ("ranks", "servers") for when in moments)],
            [[name, *_usage(used.workers), *_usage(used.servers)] for name, used in measured],
        )
    for row in case.rows:
        if row.model != case.model:
            print(f"{row.name} cannot train {case.model}, so it got {row.model}.", flush=True)
        if row.error:
            print(f"{row.name} failed: {row.error}", flush=True)


def print_sweep(points: Sequence[Point], engines: Sequence[Contender], settings: Settings) -> None:
    def megabytes(rate: float | None) -> str:
        return "-" if rate is None else f"{rate / 1e6:,.2f}"

    order = [engine.name for engine in engines]
    _print_table(
        f"One sum over {settings.workers} workers. Medians of {settings.rounds} rounds.",
        ["engine", "bytes", "latency ms", "algorithm MB/s", "bus MB/s"],
        [
            [
                point.name,
                f"{point.bytes:,}",
                _spread(point.latency_ms),
                megabytes(point.algorithm_bytes_per_second),
                megabytes(point.bus_bytes_per_second),
            ]
            for point in sorted(points, key=lambda point: order.index(point.name))
        ],
    )
    for point in points:
        if point.error:
            print(f"{point.name} failed at {point.bytes:,} bytes: {point.error}")


def _spread(figure: Spread | None) -> str:
    return f"{figure.median:.2f} ({figure.low:.2f}-{figure.high:.2f})" if figure else "-"


def _busiest(bytes_by_rank: Sequence[float] | None) -> str:
    return f"{max(bytes_by_rank):,.0f}" if bytes_by_rank else "-"


def _usage(usage: Usage | None) -> list[str]:
    if usage is None:
        return ["-"] * 3
    return [f"{size / 2**20:,.1f}" for size in (usage.start, usage.end, usage.peak)]


def _print_table(title: str, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    # Names are the user's text, never markup.
    width = None if sys.stdout.isatty() else _UNWRAPPED_COLUMNS
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for number, heading in enumerate(headings):
        table.add_column(heading, justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console.print(title, soft_wrap=True)
    console.print(table)
