"""From the laps of a run's ranks to its speed, its time split and its bytes."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hvdgluon.tools.measure.contenders import Contender
from hvdgluon.tools.measure.laps import BLOCKS, Laps


def figures_of(run: Contender, ranks: Sequence[Laps], global_batch: float) -> dict[str, Any]:
    """Fields of a `RunResult`."""
    traffic = _traffic(run, ranks, global_batch)
    staleness: Counter[str] = sum((Counter(laps.staleness) for laps in ranks), Counter())
    ranks = without_evaluations(ranks)
    rates = sorted(block_rates(ranks, run.is_synchronous))
    rates = rates[1:-1] if len(rates) == BLOCKS else rates  # one stall would tie it with all
    time_ms = time_spent(ranks, run.is_synchronous)
    alone = ranks[0].compute_seconds
    return traffic | {
        "samples_per_step": global_batch,
        "step_ms": 1000 * global_batch / statistics.median(rates),
        "samples_per_second": statistics.median(rates),
        "samples_per_second_range": [min(rates), max(rates)],
        "path": ranks[0].path,
        "compute_ms": time_ms.get("compute") if alone is None else 1000 * alone,
        "time_ms": time_ms,
        "staleness": {age: staleness[age] for age in sorted(staleness, key=int)},
    }


def without_evaluations(ranks: Sequence[Laps]) -> Sequence[Laps]:
    """Leave out the steps in which a rank evaluated, and the next, in which the others may wait."""
    dropped = {step + later for laps in ranks for step in laps.interrupted for later in (0, 1)}
    if not dropped or dropped.issuperset(range(len(ranks[0].seconds))):
        return ranks

    def kept(values: list[float]) -> list[float]:
        return [value for step, value in enumerate(values) if step not in dropped]

    return [
        replace(
            laps,
            seconds=kept(laps.seconds),
            samples=kept(laps.samples),
            parts={name: kept(values) for name, values in laps.parts.items()},
        )
        for laps in ranks
    ]


def block_rates(ranks: Sequence[Laps], synchronous: bool) -> list[float]:
    """The job's samples a second, in each of a few equal blocks of its timed steps."""
    working = [laps for laps in ranks if laps.seconds]
    blocks = min(BLOCKS, max(len(laps.seconds) for laps in working))

    def summed(values: Sequence[float]) -> np.ndarray:
        if len(values) < blocks:  # a slow rank counts in every block with its whole run
            return np.full(blocks, sum(values), float)
        return np.array([part.sum() for part in np.array_split(np.array(values), blocks)])

    # The other ranks of a synchronous run also wait in a step while rank 0 evaluates.
    rates = [
        summed(laps.samples) / summed((ranks[0] if synchronous else laps).seconds)
        for laps in working
    ]
    return np.sum(rates, axis=0).tolist()


def time_spent(ranks: Sequence[Laps], synchronous: bool) -> dict[str, float]:
    """Milliseconds that add up to rank 0's mean step."""
    root = ranks[0]
    if not root.seconds:
        return {}
    parts = {name: statistics.fmean(values) for name, values in root.parts.items()}
    if synchronous and "wait" in parts:
        # The last rank to arrive waits for nobody, so what it spends there is the engine's time.
        travel = float(np.min([laps.parts["wait"] for laps in ranks], axis=0).mean())
        parts["wait"] = max(0.0, parts["wait"] - travel)
        parts["communicate"] += travel
    step = statistics.fmean(root.seconds)
    if root.compute_seconds is not None:
        parts["compute"] = root.compute_seconds
    elif "update" in parts:  # the trainer has accounted for all of its own time
        parts["compute"] = max(0.0, step - sum(parts.values()))
    counted = sum(parts.values())
    if counted > step:  # they overlap. Shrinking all alike keeps the largest one the largest.
        parts = {name: seconds * step / counted for name, seconds in parts.items()}
    parts["other"] = max(0.0, step - counted)
    return {name: 1000 * seconds for name, seconds in sorted(parts.items())}


def _traffic(run: Contender, ranks: Sequence[Laps], global_batch: float) -> dict[str, Any]:
    steps = sum(sum(laps.samples) for laps in ranks) / global_batch
    sent_to: Counter[str] = sum((Counter(laps.sent_to) for laps in ranks), Counter())
    received = sum(sum(laps.received_from.values()) for laps in ranks)
    if run.backend != "local" and run.workers > 1 and not any(laps.sent_to for laps in ranks):
        return {}  # this kernel does not count
    # Workers send to nothing but the servers, apart from a few bytes to the scheduler.
    loads = [*sorted(sent_to.values(), reverse=True), *[0] * run.servers][: run.servers]
    return {
        "bytes_sent": sum(sent_to.values()) / run.workers / steps,
        "bytes_received": received / run.workers / steps,
        "server_bytes": [load / steps for load in loads],
    }
