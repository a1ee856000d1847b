"""From the ranks' answers in a run's turns to its speed, its time split and its bytes."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from hvdgluon.tools.measure.compare.results import RunResult
from hvdgluon.tools.measure.connection import Message
from hvdgluon.tools.measure.contenders import Contender

Turn = Sequence[Message]
"""The ranks' answers."""

FEWEST_TURNS = 5
_LEAST_DIFFERENCE = 1.05
_MISS = 0.04  # the chance that a run's true median lies above its range, and as much below


def rate_of(run: Contender, turn: Turn) -> float | None:
    """The job's samples a second. None if evaluations have left no step to count."""
    rates = [sum(own["samples"]) / sum(own["seconds"]) for own in turn if own["seconds"]]
    if not rates or (run.is_synchronous and len(rates) < len(turn)):
        return None
    if not run.is_synchronous:
        return sum(rates)
    # A rank that evaluates leaves those steps out, while the others count their wait for it.
    timed = min(turn, key=lambda own: (len(own["seconds"]), -sum(own["seconds"])))
    return sum(statistics.fmean(own["samples"]) for own in turn) / statistics.fmean(
        timed["seconds"]
    )


def speed_figures(quiet: list[float], disturbed: list[float], batch: float) -> dict[str, Any]:
    """Fields of a `RunResult`. Without enough quiet turns, a run has no range."""
    rate = statistics.median(quiet or disturbed)
    return {
        "samples_per_step": batch,
        "step_ms": 1000 * batch / rate,
        "samples_per_second": rate,
        "samples_per_second_range": _range_of_median(quiet),
        "turns": list(quiet),
        "disturbed_turns": list(disturbed),
    }


def speed(run: RunResult) -> float:
    return run.samples_per_second or 0


def is_tie(one: RunResult, other: RunResult) -> bool:
    """Whether the figures leave open which is faster."""
    slower, faster = sorted((one, other), key=speed)
    if not (slower.samples_per_second_range and faster.samples_per_second_range):
        return True
    overlap = slower.samples_per_second_range[1] >= faster.samples_per_second_range[0]
    return overlap or speed(faster) < _LEAST_DIFFERENCE * speed(slower)


def is_settled(one: RunResult, other: RunResult) -> bool:
    """Whether one is clearly faster, or neither can be faster by enough to matter."""
    if not (one.samples_per_second_range and other.samples_per_second_range):
        return False
    bounds = [*one.samples_per_second_range, *other.samples_per_second_range]
    return not is_tie(one, other) or max(bounds) < _LEAST_DIFFERENCE**2 * min(bounds)


def time_spent(run: Contender, turn: Turn, only_updates: bool) -> dict[str, float]:
    """Rank 0's milliseconds, from a turn that finished each part before the next.

    `only_updates` tells that the run's step() exchanges nothing.
    """
    if not (steps := turn[0]["parts"]):
        return {}
    usual: Callable[[list[float]], float]
    usual = _without_longest if run.is_synchronous else statistics.fmean  # EASGD's is its exchange
    if run.is_synchronous:
        # The last rank to arrive waits for nobody, so its time in step() is the step's own.
        own = [
            min(rank.get("step", 0) for rank in ranks)
            for ranks in zip(*(r["parts"] for r in turn), strict=False)
        ]
    else:
        own = [step.get("step", 0) for step in steps]
    parts = {name: usual([s.get(name, 0) for s in steps]) for name in ("data", "compute", "other")}
    parts["wait"] = usual([s.get("step", 0) - least for s, least in zip(steps, own, strict=False)])
    if only_updates:
        parts["update"] = usual(own)
    elif run.stock:
        parts["communicate"] = usual(own)
    else:
        parts["update"] = min(usual(own), usual([step["update"] for step in steps]))
        parts["communicate"] = usual(own) - parts["update"]
    return {name: 1000 * seconds for name, seconds in sorted(parts.items())}


def traffic(run: Contender, turns: Sequence[Turn]) -> dict[str, Any]:
    """Fields of a `RunResult`, for one step of every worker."""
    answers = [own for turn in turns for own in turn]
    steps = sum(own["steps"] for own in answers) / run.workers
    sent_to: Counter[str] = sum((Counter(own["sent_to"]) for own in answers), Counter())
    if not steps or (run.backend != "local" and run.workers > 1 and not sent_to):
        return {}  # this kernel does not count
    # Workers send to nothing but the servers, apart from a few bytes to the scheduler.
    loads = [*sorted(sent_to.values(), reverse=True), *[0] * run.servers][: run.servers]
    return {
        "bytes_sent": sent_to.total() / run.workers / steps,
        "bytes_received": sum(own["bytes_received"] for own in answers) / run.workers / steps,
        "server_bytes": [load / steps for load in loads],
    }


def staleness_of(turn: Turn) -> dict[str, int]:
    pushes: Counter[str] = sum((Counter(own["staleness"]) for own in turn), Counter())
    return {age: pushes[age] for age in sorted(pushes, key=int)}


def _range_of_median(rates: list[float]) -> list[float] | None:
    """By the sign test, which assumes nothing about how the turns' speeds are distributed."""
    if (count := len(rates)) < FEWEST_TURNS:
        return None
    dropped, chance = 0, 1 / 2**count
    while (chance := chance + math.comb(count, dropped + 1) / 2**count) <= _MISS:
        dropped += 1
    return [sorted(rates)[dropped], sorted(rates)[-1 - dropped]]


def _without_longest(seconds: list[float]) -> float:
    """The mean. The longest may have stalled."""
    return statistics.fmean(sorted(seconds)[:-1] if len(seconds) > 2 else seconds)
