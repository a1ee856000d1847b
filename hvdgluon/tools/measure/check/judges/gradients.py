"""The size of a job's gradient over one process's, from runs that held the same weights.

Nothing here knows the loss. Where the batches' gradients agree well enough, their means are
compared. Otherwise their norms are, always between gradients of equally many samples.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hvdgluon.tools.measure.check.evidence import Ranks

_ALIGNED = 0.98  # the cosine of two mean gradients
_STEADY = 0.02
# In doublings:
_NEAR = 0.35
SMALL_ERROR = 0.12
_SURE_IN_ERRORS = 3


class Gradients(NamedTuple):
    """Of each update, as rows."""

    applied: np.ndarray
    """What the optimizer got, after rescale_grad."""
    own: list[np.ndarray]
    """By rank, what backward had left."""


def gradients_of(steps: Sequence[Ranks], weights: Sequence[int]) -> Gradients | None:
    """Of the `weights` at these places. Updates without a finite gradient are left out."""
    applied: list[np.ndarray] = []
    own = []
    for ranks in steps:
        final, local = (
            [
                np.concatenate([[], *(step[key][n] for n in weights if n < len(step[key]))])
                for step in ranks
            ]
            for key in ("gradient", "own")
        )
        if len({len(values) for values in (*final, *local)}) > 1:
            continue
        scaled = [_rescale(step, ranks) * values for step, values in zip(ranks, final, strict=True)]
        total = np.sum(scaled, axis=0) / (1 if ranks[0]["is_share"] else len(ranks))
        is_like_first = not applied or len(total) == len(applied[0])
        if is_like_first and all(0 < _norm(v) < math.inf for v in (total, local[0], sum(local))):
            applied.append(total)
            own.append(local)
    return Gradients(np.array(applied), list(np.swapaxes(own, 0, 1))) if applied else None


def error_of(alone: Gradients) -> float:
    """Of a comparison with as many updates of a job, in doublings."""
    return math.sqrt(2) * _mean_and_error(np.log2(_norm(alone.applied)))[1]


def exact_factor(alone: Gradients, job: Gradients) -> float | None:
    """By which the job's way from backward to the optimizer scales more, if that is steady."""
    factors = [_factor(run) for run in (alone, job)]
    if not all(map(_is_steady, factors)):
        return None
    return statistics.median(factors[1]) / statistics.median(factors[0])


def ratio_of(alone: Gradients, job: Gradients, shares: Sequence[float]) -> tuple[float, bool]:
    """The ratio, and whether it is sure. `shares` are the ranks' batches over the process's.

    Beside the `exact_factor` there is only the loss, whose scale changes by a power of two.
    """
    if alone.applied.shape[1] != job.applied.shape[1]:
        return math.nan, False
    exact = exact_factor(alone, job) or 1
    estimates = [_by_means(alone, job), *_by_norms(alone, job, _factor(job), shares)]
    for doublings, error in filter(None, estimates):
        nearest = math.log2(exact) + round(doublings - math.log2(exact))
        if max(shares) > 1.2 * min(shares) and abs(doublings) < abs(doublings - nearest):
            nearest = 0  # unequal batches give no power of two
        off = abs(doublings - nearest)
        if off < _NEAR and 1 - off > _SURE_IN_ERRORS * error:
            return 2**nearest, True
    return 2**doublings, False


def _factor(run: Gradients) -> np.ndarray:
    return _norm(run.applied) / _norm(sum(run.own))


def _rescale(step: dict, ranks: Ranks) -> float:
    if step["rescale"] is not None:
        return step["rescale"]
    count = sum(own["count"] for own in ranks) if step["convention"] == "own" else step["count"]
    return step["scale"] / count if count else 0


def _by_means(alone: Gradients, job: Gradients) -> tuple[float, float] | None:
    one, two = alone.applied.mean(axis=0), job.applied.mean(axis=0)
    if len(one) < 3 or not one @ two > _ALIGNED * _norm(one) * _norm(two):
        return None
    return math.log2(_norm(two) / _norm(one)), 0


def _by_norms(
    alone: Gradients, job: Gradients, factor: np.ndarray, shares: Sequence[float]
) -> list[tuple[float, float]]:
    if sum(shares) < math.sqrt(2):  # the global batch is the process's
        # The ranks may repeat each other's samples, so they are paired across updates.
        sizes = [factor * _norm(job.own[0] + np.roll(job.own[1], 1, axis=0))]
    else:
        # As if each rank had the first one's batch. A summed loss grows with it, and a mean not.
        growths = dict.fromkeys((len(shares), sum(shares) / shares[0]))
        sizes = [growth * factor * _norm(job.own[0]) for growth in growths]
    reference = _norm(alone.applied)
    count = min(len(reference), len(factor))
    found = [_mean_and_error(np.log2(size[:count] / reference[:count])) for size in sizes]
    return [min(found, key=lambda estimate: abs(estimate[0]))]


def _mean_and_error(values: np.ndarray) -> tuple[float, float]:
    if len(values) < 3:
        return float(values.mean()), math.inf
    return float(values.mean()), float(values.std(ddof=1)) / math.sqrt(len(values))


def _is_steady(values: np.ndarray) -> bool:
    """Most are the same: an epoch's last batch may be smaller."""
    middle = statistics.median_low(values)
    return 2 * sum(abs(values - middle) <= _STEADY * middle) > len(values)


def _norm(values: np.ndarray | int) -> np.ndarray:
    return np.linalg.norm(values, axis=-1)
