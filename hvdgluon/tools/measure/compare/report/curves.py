"""The figures that draw a line for each kind of run. One without data is None."""

from collections.abc import Sequence
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter, PercentFormatter

from hvdgluon.tools.measure.compare.figures import speed
from hvdgluon.tools.measure.compare.results import RunResult
from hvdgluon.tools.measure.compare.settings import MODES, plan_runs
from hvdgluon.tools.measure.contenders import SYNC_BN_SUFFIX

WIDTH = 10
_FAMILIES = [run.family for run in plan_runs([1], [1], modes=MODES)]
_PALETTE = [colormaps["tab20"](n) for n in (1, 3, 0, 2, 4, 6, 18, 16, 8, 10, 9, 11, 12, 5, 14)]


def colour_of(run: RunResult) -> Any:
    family = run.family.removesuffix(SYNC_BN_SUFFIX)
    return _PALETTE[_FAMILIES.index(family)] if family in _FAMILIES else "black"


def learning(runs: Sequence[RunResult]) -> Figure | None:
    """Each kind of run at its largest size, with its best number of servers."""
    ranked = sorted(runs, key=lambda run: (run.workers, speed(run)))
    best = {run.family: run for run in ranked}
    shown = [run for run in runs if best[run.family] is run and len(run.history) > 1]
    if not shown:
        return None
    figure = Figure((WIDTH, 5.6))
    grid = figure.subplots(2, 2, sharex="col", sharey="row")
    for row, measure in zip(grid, ("loss", "accuracy"), strict=True):
        for axes, clock in zip(row, ("samples", "elapsed_seconds"), strict=True):
            for run in shown:
                x, y = ([getattr(e, name) for e in run.history] for name in (clock, measure))
                axes.plot(x, y, label=run.name, **_line(run))
    grid[0, 0].set(title="By samples", ylabel="training loss")
    grid[0, 1].set(title="By time")
    grid[1, 0].set(xlabel="samples", ylabel="held-out accuracy")
    grid[1, 0].xaxis.set_major_formatter(EngFormatter(sep=""))
    grid[1, 0].yaxis.set_major_formatter(PercentFormatter(1))
    ends = [run.history[-1].elapsed_seconds for run in shown]
    if max(ends) > 10 * min(ends):
        grid[1, 1].set_xscale("log")
        grid[1, 1].xaxis.set_major_formatter("{x:g}")
        grid[1, 1].xaxis.set_minor_formatter(NullFormatter())
    grid[1, 1].set(xlabel="seconds of training")
    return _with_legend(figure, grid[0, 0])


def scaling(runs: Sequence[RunResult]) -> Figure | None:
    singles = (run for run in runs if run.workers == 1 and run.is_exact)
    alone = max(singles, key=speed, default=None)
    lines: dict[str, dict[int, RunResult]] = {}
    for run in runs:
        if run.backend != "local":
            points = lines.setdefault(run.family, {})
            points[run.workers] = max(run, points.get(run.workers, run), key=speed)
    lines = {family: points for family, points in lines.items() if len(points) > 1}
    if not alone or not lines:
        return None
    figure = Figure((WIDTH, max(3, 0.22 * len(lines))))
    throughput, efficiency = figure.subplots(1, 2, sharex=True)
    for family, points in lines.items():
        workers, looks = sorted(points), _line(next(iter(points.values())))
        speeds = [speed(points[count]) for count in workers]
        throughput.plot(workers, speeds, label=family, **looks)
        per_worker = speeds[0] / workers[0]
        shares = [s / (n * per_worker) for n, s in zip(workers, speeds, strict=True)]
        efficiency.plot(workers, shares, **looks)
    throughput.axhline(speed(alone), color="black", linestyle=":", label="one process, all cores")
    throughput.set(title="Samples a second", xlabel="workers", ylim=(0, None))
    throughput.set_xticks(sorted({count for points in lines.values() for count in points}))
    throughput.yaxis.set_major_formatter(EngFormatter(sep=""))
    efficiency.set(title="Scaling efficiency", xlabel="workers", ylim=(0, None))
    efficiency.yaxis.set_major_formatter(PercentFormatter(1))
    return _with_legend(figure, throughput)


def staleness(runs: Sequence[RunResult]) -> Figure | None:
    shown = [run for run in runs if run.staleness]
    shown = [run for run in shown if run.workers > 1] or shown
    if not shown:
        return None
    figure = Figure((WIDTH, max(2.6, 0.22 * len(shown))))
    axes = figure.subplots()
    for number, run in enumerate(shown):
        ages, pushes = range(max(map(int, run.staleness)) + 1), sum(run.staleness.values())
        shares = [run.staleness.get(str(age), 0) / pushes for age in ages]
        axes.plot(ages, shares, ".-", color=f"C{number}", label=run.name, drawstyle="steps-mid")
    axes.set(xlabel="updates by other workers since the pull", ylabel="pushes", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _with_legend(figure, axes)


def _line(run: RunResult) -> dict[str, Any]:
    dashes = ":" if run.backend == "local" else "--" if run.stock else "-"
    return {"color": colour_of(run), "linestyle": dashes, "marker": "o", "markersize": 3.5}


def _with_legend(figure: Figure, axes: Axes) -> Figure:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
    return figure
