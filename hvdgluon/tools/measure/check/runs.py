"""The runs of a check."""

import importlib.util
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from hvdgluon.launch.cluster import Cluster
from hvdgluon.tools.measure.check.findings import judge
from hvdgluon.tools.measure.check.outcome import Outcome
from hvdgluon.tools.measure.contenders import CONTENDERS, REFERENCE
from hvdgluon.tools.measure.script.job import Watched, watch
from hvdgluon.tools.measure.script.protocol import About, Orders

_LEAST_STEPS = 6
_ROUNDING = 0.01
_EXTRA_SECONDS = 2.0  # a quick script is watched for longer, to see it change its learning rate


def check_script(
    command: Sequence[str],
    scratch: Path,
    *,
    workers: int | None = None,
    steps: int | None = None,
    cluster: Cluster | None = None,
    timeout: float | None = None,
) -> tuple[Outcome, About]:
    """`workers` is the size of the user's real job."""

    def run(orders: Orders) -> Watched:
        return watch(command, orders, scratch, {}, cluster, timeout)

    # The drop-in runner serves a script for any engine, and learns which one it wants.
    first = Orders(
        "check", REFERENCE, steps or _LEAST_STEPS, seconds=0 if steps else _EXTRA_SECONDS
    )
    alone = run(first)
    said = alone.of_kind("about")[0][-1:]
    about = About(**{k: v for message in said for k, v in message.items() if k != "kind"})
    as_written = _orders_as_written(about, first)
    if alone.error and not alone.ends and as_written.replaces == "nothing":
        alone = run(as_written)  # it may use something of its engine that the drop-in lacks
    updates = len(alone.of_kind("update")[0])
    if not updates or (alone.error and updates < first.steps):
        return Outcome(error=f"At one rank: {alone.error}"), about
    if about.written_for == "one process":
        return _measure_distance(run, _orders_as_written(about, first), first.steps), about
    contender = replace(as_written.contender, workers=2)
    together = run(replace(as_written, contender=contender, steps=updates, seconds=0))
    outcome = judge(alone, together, about, workers)
    if len(together.ends) == 1 and not together.error:
        outcome.notes.append(
            "The script ended on one rank while the other went on. If their numbers of batches "
            "differ, a stock trainer waits for ever."
        )
    if failed := next((run for run in (together, alone) if run.error), None):
        outcome.error = f"At {'one rank' if failed is alone else 'two ranks'}: {failed.error}"
    return outcome, about


def _measure_distance(run: Callable[[Orders], Watched], ours: Orders, steps: int) -> Outcome:
    """Between the weights of one process and those of the drop-in runner's job."""
    reports = []
    for contender in (REFERENCE, replace(ours.contender, workers=2)):
        watched = run(Orders("weights", contender, steps, replaces="all"))
        if watched.error:
            ranks = "one rank" if contender is REFERENCE else "two ranks"
            return Outcome(error=f"At {ranks}: {watched.error}")
        reports.append(watched.of_kind("weights")[0][-1])
    alone, together = reports
    moved = math.dist(alone["before"], alone["after"])
    is_comparable = len(alone["after"]) == len(together["after"]) and 0 < moved < math.inf
    apart = math.dist(alone["after"], together["after"]) if is_comparable else math.nan
    notes = ["Run it with `hvdgluon run --drop-in`.", together["split"]]
    if not math.isfinite(apart):
        return Outcome(notes=["Its weights did not move, or are not finite.", *notes])
    if apart > _ROUNDING * moved:
        notes.insert(
            0,
            "That is more than rounding. Dropout and augmentation draw other numbers in a job: "
            "turn them off to see the rest.",
        )
    return Outcome(distance=apart / moved, notes=notes)


def _orders_as_written(about: About, orders: Orders) -> Orders:
    if about.written_for in ("horovod", "kvstore"):
        stock = CONTENDERS[f"stock-{about.written_for}"]
        return replace(orders, contender=stock, replaces="nothing")
    on_servers = about.needs_servers or not importlib.util.find_spec("horovod")
    ours = CONTENDERS["hvdgluon-kvstore" if on_servers else "hvdgluon-horovod"]
    return replace(orders, contender=ours)
