"""The figures that draw a bar for each run. One without data is None."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator

from hvdgluon.tools.measure.compare import bottleneck as parts
from hvdgluon.tools.measure.compare.figures import speed
from hvdgluon.tools.measure.compare.report.curves import WIDTH, colour_of
from hvdgluon.tools.measure.compare.results import Results, RunResult

_PART_COLOURS = {
    parts.DATA: "#9a60b4",
    parts.COMPUTE: "#2a7f62",
    parts.SHARED_COMPUTE: "#7fb8a4",
    parts.WAIT: "#f2b134",
    parts.EXCHANGE: "#d9552b",
    parts.STOCK_STEP: "#8f2d10",
    parts.UPDATE: "#5470c6",
    parts.SCRIPT: "#c4c4c4",
}
_ROUNDING = 1e-5
_SMALLEST_SHOWN = 1e-10


def throughput(runs: Sequence[RunResult]) -> Figure | None:
    if len(runs) < 2:
        return None
    runs = sorted(runs, key=speed, reverse=True)
    figure, (axes,) = _frame(runs)
    speeds = np.array([speed(run) for run in runs])
    low, high = np.array([run.samples_per_second_range or [speed(run)] * 2 for run in runs]).T
    whiskers = {"xerr": [speeds - low, high - speeds], "ecolor": "#777", "capsize": 2}
    bars = axes.barh(range(len(runs)), speeds, color=list(map(colour_of, runs)), **whiskers)
    axes.bar_label(bars, [f"{value:,.0f}" for value in speeds], padding=4)
    axes.set(xlabel="samples a second", xlim=(0, 1.1 * high.max()))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure


def time_spent(runs: Sequence[RunResult], results: Results) -> Figure | None:
    if not (runs := [run for run in runs if sum(run.time_ms.values())]):
        return None
    figure, (axes,) = _frame(runs, extra_height=0.5)
    splits, ends = [parts.split_step(run, results) for run in runs], np.zeros(len(runs))
    for part, colour in _PART_COLOURS.items():
        if any(widths := [split.get(part, 0) for split in splits]):
            axes.barh(range(len(runs)), widths, left=ends, color=colour, label=part)
            ends = ends + widths
    steps = [run.step_ms or 0 for run in runs]
    axes.plot(
        steps, range(len(runs)), "k|", markersize=12, markeredgewidth=2, label="a normal step"
    )
    axes.set(xlabel="milliseconds", xlim=(0, 1.04 * max(*ends, *steps)))
    figure.legend(loc="outside upper right", ncols=5)
    return figure


def traffic(runs: Sequence[RunResult]) -> Figure | None:
    runs = [run for run in runs if run.bytes_sent is not None and run.backend != "local"]
    if not any(run.bytes_sent for run in runs):
        return None
    figure, panels = _frame(runs, 1 + any(run.server_bytes for run in runs), extra_height=0.3)
    workers, servers = panels[0], panels[-1]
    rows = np.arange(len(runs))
    workers.barh(rows - 0.2, [run.bytes_sent for run in runs], 0.4, color="#5470c6", label="sent")
    received = [run.bytes_received for run in runs]
    workers.barh(rows + 0.2, received, 0.4, color="#a9b8e3", label="received")
    for row, run in enumerate(runs):
        for number, load in enumerate(run.server_bytes):
            height = 0.8 / len(run.server_bytes)
            place = row - 0.4 + (number + 0.5) * height
            servers.barh(place, load, height, color="#d9552b", edgecolor="white", linewidth=0.5)
    for axes, title in zip(panels, ("One worker", "Into each server"), strict=False):
        axes.set(title=title, xlabel="bytes a step", xlim=(0, max(1, axes.get_xlim()[1])))
        axes.xaxis.set_major_formatter(EngFormatter("B"))
        axes.locator_params("x", nbins=5)
    figure.legend(loc="outside upper right", ncols=2)
    return figure


def distance(runs: Sequence[RunResult]) -> Figure | None:
    runs = [run for run in runs if run.max_weight_error is not None and run.backend != "local"]
    if not runs:
        return None
    figure, (axes,) = _frame(runs)
    errors = [run.max_weight_error or 0 for run in runs]
    widths = np.maximum(errors, _SMALLEST_SHOWN)
    bars = axes.barh(range(len(runs)), widths, color=list(map(colour_of, runs)))
    axes.bar_label(bars, [f"{error:.1e}" if error else "0" for error in errors], padding=4)
    axes.axvline(_ROUNDING, color="black", linestyle=":")
    axes.set(xscale="log", xlim=(_SMALLEST_SHOWN, 30 * max(_ROUNDING, *errors)))
    axes.set(xlabel="largest difference in a weight")
    axes.xaxis.set_major_formatter("{x:.0e}")
    axes.xaxis.set_minor_locator(NullLocator())
    return figure


def _frame(
    runs: Sequence[RunResult], columns: int = 1, extra_height: float = 0
) -> tuple[Figure, Any]:
    figure = Figure((WIDTH, 0.8 + extra_height + 0.24 * len(runs)))
    row = figure.subplots(1, columns, sharey=True, squeeze=False)[0]
    row[0].set_yticks(range(len(runs)), [run.name for run in runs])
    row[0].set_ylim(len(runs) - 0.4, -0.6)
    for axes in row:
        axes.grid(False, axis="y")
    return figure, row
