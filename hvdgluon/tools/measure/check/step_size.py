"""The size of a job's update over one process's, from the steps of a run of each.

An update's weight is what its gradient would be if each term of the loss had a gradient of 1. It is
1 for the mean over the global batch, and must not depend on the number of ranks.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Step = dict[str, Any]
Run = Sequence[Sequence[Step]]
"""For each update of one trainer, the reports of all ranks."""

_STEADY = 0.02
_SURELY_RIGHT, _SURELY_WRONG = 0.3, 0.55  # distances from 1, in doublings
_AGREEMENT = 0.4
_EARLY_UPDATES = 3  # later, the two runs' weights are too far apart to compare their losses
_ADAPTIVE = ("adam", "adamax", "adagrad", "adadelta", "nadam", "rmsprop", "lamb", "ftml", "signum")


@dataclass(frozen=True)
class Batches:
    growth: float
    """The job's global batch over the single rank's."""
    samples: float
    """Of the single rank, in an update."""
    axes: Sequence[int]
    """The first two of the net's input there."""


@dataclass(frozen=True)
class StepSize:
    scale: float | None
    remark: str = ""

    @property
    def is_wrong(self) -> bool:
        return self.scale is not None and abs(math.log2(self.scale)) >= _SURELY_WRONG


def measure(alone: Run, together: Run, batches: Batches) -> StepSize:
    first = together[0][0]
    if first["convention"] not in ("own", "total"):
        return StepSize(None, _OTHER_CONVENTIONS[first["convention"]])
    weights = [_per_update(run, "weight") for run in (alone, together)]
    if not all(values and statistics.median(values) > 0 for values in weights):
        return StepSize(None, "No loss reached this trainer through backward().")
    scale = statistics.median(weights[1]) / statistics.median(weights[0])
    hidden = any(step["hidden"] for run in (alone, together) for step in run[0])
    if hidden or not all(map(_is_steady, weights)):
        losses = _ratio_of_early_losses(alone, together)
        nearest = 2.0 ** round(math.log2(scale))
        if not losses or max(_distance(losses, nearest), _distance(scale, nearest)) > _AGREEMENT:
            return StepSize(None, _unclear_loss(scale, losses))
        scale = nearest
    edits = [[ranks[0]["edit"] for ranks in run] for run in (alone, together)]
    edit = statistics.median(edits[1]) / (statistics.median(edits[0]) or 1) or 1
    if all(map(_is_steady, edits)) and _distance(edit, 2.0 ** round(math.log2(edit))) < _STEADY:
        scale *= 2.0 ** round(math.log2(edit))
    elif _distance(scale * edit, 1) < _SURELY_WRONG <= _distance(scale, 1):
        return StepSize(None, "The script changes the gradients by hand, which may make up for it.")
    if _distance(scale, 1) < _SURELY_WRONG and not _is_plain_sum(alone[0][0]):
        return StepSize(1.0 if _distance(scale, 1) < _SURELY_RIGHT else None, _ratio(scale))
    return _allow_for_intent(round(scale, 2), alone[0][0], first, batches)


def explain(size: StepSize, alone: Step, together: Step, start: Step, workers: int | None) -> str:
    """The message of a finding."""
    assert size.scale is not None
    real = workers if workers and workers > 2 else 8
    text = (
        f"With 2 workers, the update is {_factor(size.scale)} what one process would take on the "
        f"same samples. With {real} workers it is {_factor(size.scale ** math.log2(real))} that."
    )
    if start["optimizer"].lower() in _ADAPTIVE:
        text += (
            f" That is before {start['optimizer']}, which cancels most of a constant factor, but "
            "not against its epsilon, weight decay or clip_gradient."
        )
    if alone["rate"] != together["rate"]:
        text += " That leaves out the learning rate, which the script changes with the job's size."
    if _distance(together["scale"] / alone["scale"], size.scale) < _STEADY:
        return (
            f"{text} The cause is the optimizer's rescale_grad, which hvd.DistributedOptimizer "
            "also divides. Give the trainer the plain optimizer, with one rescale_grad at any size."
        )
    if together["convention"] == "own":
        return f"{text} This trainer averages over the workers, so step() takes one worker's count."
    if alone["averaged"]:
        return (
            f"{text} This trainer sums the workers' gradients, and each worker's loss is a mean, "
            "so step() must count the workers."
        )
    return f"{text} This trainer sums over the workers, so step() takes the count of them all."


def _allow_for_intent(scale: float, alone: Step, together: Step, batches: Batches) -> StepSize:
    """Some scripts that look wrong at two ranks are right for what their author runs."""
    grows = _distance(batches.growth, 1) > _SURELY_WRONG
    if _is_plain_sum(alone) and grows:
        # Nothing divides by the batch, so one process's update would grow with it too.
        if alone["hidden"] and _distance(scale, 1) < _SURELY_RIGHT:
            return StepSize(1.0)
        if not alone["hidden"] and _distance(scale, batches.growth) < _SURELY_RIGHT:
            return StepSize(1.0, "The loss is a sum that nothing divides by the batch size.")
        return StepSize(None, _UNDIVIDED[together["convention"]])
    if _distance(scale, 1) < _SURELY_WRONG:
        return StepSize(1.0 if _distance(scale, 1) < _SURELY_RIGHT else None, _ratio(scale))
    rates = alone["rate"], together["rate"]
    if scale > 1 and all(rates) and _distance(scale * rates[1] / rates[0], 1) < _STEADY:
        return StepSize(
            1.0, "The gradient grows with the job, and the learning rate makes up for it."
        )
    if scale > 1 and grows and (size := _size_written_in(alone, together, batches)):
        remark = f"step({alone['count']:g}) is right for {size} workers, and for no other number."
        return StepSize(1.0 if size == 2 else None, remark)
    return StepSize(scale)


def _is_plain_sum(step: Step) -> bool:
    return step["count"] == 1 and not step["averaged"] and step["scale"] == 1


def _size_written_in(alone: Step, together: Step, batches: Batches) -> int | None:
    """The number of workers for which a constant argument is the total, if it looks like one."""
    count = alone["count"]
    tokens = batches.samples * batches.axes[-1]
    if count != together["count"] or count in (
        batches.samples,
        tokens,
        alone["terms"],
        *batches.axes,
    ):
        return None
    size = count if alone["averaged"] and count < batches.samples else count / batches.samples
    return int(size) if size >= 2 and size == int(size) else None


def _per_update(run: Run, field: str) -> list[float]:
    """The ranks' sum of `field`, scaled as the trainer scales the gradients."""
    values = []
    for ranks in run:
        counts = [step["count"] for step in ranks]
        if divisor := sum(counts) if ranks[0]["convention"] == "own" else counts[0]:
            values.append(ranks[0]["scale"] * sum(step[field] for step in ranks) / divisor)
    return [abs(value) for value in values if math.isfinite(value)]


def _ratio_of_early_losses(alone: Run, together: Run) -> float | None:
    """None if the updates disagree about it."""
    one, two = (_per_update(run, "loss")[:_EARLY_UPDATES] for run in (alone, together))
    pairs = list(zip(one, two, strict=False))
    if not pairs or not all(a and b for a, b in pairs):
        return None
    ratio = statistics.geometric_mean(b / a for a, b in pairs)
    return ratio if all(_distance(b / a, ratio) < 1 for a, b in pairs) else None


def _is_steady(values: Sequence[float]) -> bool:
    """Most are the same: an epoch's last batch may be smaller."""
    middle = statistics.median_high(values)
    return 2 * sum(abs(value - middle) <= _STEADY * middle for value in values) > len(values)


def _distance(one: float, other: float) -> float:
    return abs(math.log2(one / other))


def _ratio(scale: float) -> str:
    return "" if _distance(scale, 1) < _STEADY else f"The updates' sizes were as {scale:.2f} to 1."


def _unclear_loss(scale: float, losses: float | None) -> str:
    by_value = f"its values suggest {losses:.2f}" if losses else "its values are too unsteady"
    return (
        "The loss is scaled by the data, or inside a block that cannot be followed. Its form "
        f"suggests an update {scale:.2f} times one process's, and {by_value}."
    )


def _factor(scale: float) -> str:
    named = {0.5: "half (0.5 times)", 2: "double (2 times)"}
    return named.get(scale) or (f"1/{1 / scale:.3g} of" if scale < 1 else f"{scale:.3g} times")


_OTHER_CONVENTIONS = {
    "asynchronous": "Each worker's step is an update of its own, so step() takes its own count.",
    "wrapped": (
        "A gluon.Trainer cannot pass step()'s argument through hvd.DistributedOptimizer. "
        "Use hvd.DistributedTrainer with the plain optimizer."
    ),
    "local": "The trainer does not sum over the ranks, so any sum is the script's own.",
}
_UNDIVIDED = {
    "own": (
        "step(1) takes the mean over the workers. That is right after a mean loss. If the loss is "
        "a sum on purpose, one process would take the sum over the workers instead."
    ),
    "total": (
        "step(1) takes the sum over the workers. That is right if the loss is a sum on purpose. "
        "After a mean loss, step() needs the number of workers."
    ),
}
