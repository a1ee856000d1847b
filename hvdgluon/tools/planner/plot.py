"""A plan's scaling curves, as a picture."""

from pathlib import Path

from matplotlib.figure import Figure

from hvdgluon.errors import UsageError
from hvdgluon.tools import plotting
from hvdgluon.tools.planner.model import seconds_alone
from hvdgluon.tools.planner.plan import Plan

_SUFFIXES = (".png", ".svg", ".pdf")


def save_plot(plan: Plan, path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"--plot takes a file name that ends in {', '.join(_SUFFIXES)}.")
    with plotting.style():
        figure = Figure((7, 4), dpi=110)
        axes = figure.subplots()
        counts, problem = list(plan.options[0].curve), plan.problem
        perfect = [count * problem.batch_size / seconds_alone(problem) for count in counts]
        axes.plot(counts, perfect, ":", color="grey", label="perfect scaling")
        for option, dashes in zip(plan.options, ("-", "-", "--"), strict=True):
            stop = option.scaling_stops_at
            label = f"{option.label}: scales to {stop:,}" if stop else option.label
            (line,) = axes.plot(counts, list(option.curve.values()), dashes, label=label)
            axes.plot(plan.workers, option.prediction.samples_per_second, "o", c=line.get_color())
        axes.plot([], [], "o", color="grey", label=f"the plan: {plan.workers:,}")
        axes.set(xlabel="workers", ylabel="samples a second", yscale="log")
        axes.set_xscale("log", base=2)
        if plan.workers <= counts[-1]:
            axes.set_xticks([count for count in counts if count.bit_count() == 1])
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.yaxis.set_major_formatter("{x:,.10g}")
        axes.yaxis.set_minor_formatter("")
        axes.legend()
        try:
            figure.savefig(path)
        except OSError as error:
            raise UsageError(
                f"Cannot write {path}: {error.strerror}. Choose another --plot."
            ) from error
