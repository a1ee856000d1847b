"""Is the job's update as large as one process's on the same global batch?"""

import math
import statistics
from collections.abc import Collection

from hvdgluon.tools.measure.check import mends
from hvdgluon.tools.measure.check.evidence import Evidence, Ranks
from hvdgluon.tools.measure.check.judges.gradients import exact_factor, gradients_of, ratio_of
from hvdgluon.tools.measure.check.judges.verdict import Verdict
from hvdgluon.tools.measure.connection import Message

_EQUAL, _CLEARLY_OTHER = 0.05, 0.55  # in doublings
_ADAPTIVE = ("adam", "adamax", "adagrad", "adadelta", "nadam", "rmsprop", "lamb", "ftml", "signum")
_CANNOT_JUDGE = {
    "asynchronous": "Each worker's step is an update of its own, so step() takes its own count.",
    "wrapped": (
        "A gluon.Trainer cannot pass step()'s argument through hvd.DistributedOptimizer. "
        "Use hvd.DistributedTrainer with the plain optimizer."
    ),
}


def judge(
    alone: Evidence,
    job: Evidence,
    starts: Ranks,
    own_weights: Collection[str],
    workers: int | None,
    verdict: Verdict,
) -> None:
    start = starts[0]
    at, steps = start["call"]["at"], job.steps(start["learner"])
    first = next((s[0] for s in alone.starts if s[0]["learner"] == start["learner"]), None)

    def cannot_tell(reason: str, more_may_tell: bool = False) -> None:
        verdict.leave("step-size", f"The size of the update at {at}. {reason}", more_may_tell)

    if not (first and steps and (single := alone.steps(start["learner"]))):
        return cannot_tell("It was not reached in both runs.")
    if start["learner"] in verdict.unsummed:
        return cannot_tell("Its gradients are not summed yet.")
    if reason := _CANNOT_JUDGE.get(steps[0][0]["convention"]):
        return cannot_tell(reason)
    shapes = zip(start["names"], *(s["shapes"] for s in (first, *starts)), strict=False)
    common = [
        n for n, (name, *s) in enumerate(shapes) if name not in own_weights and s[1:] == s[:-1]
    ]
    one, two = gradients_of(single, common), gradients_of(steps, common)
    if not (one and two):
        return cannot_tell("No gradient that the ranks have in common reached it.")
    shares = _shares_of_the_batch(alone, job)
    scale, is_sure = ratio_of(one, two, shares)
    if not is_sure:
        return cannot_tell(
            f"Its gradients vary too much. They suggest a factor of {scale:.2f}.", True
        )
    if shares[0] < 1 and any(name.endswith("gamma") for name in start["names"]):
        # Batch norm on fewer samples changes the gradient by itself, so the loss's form must agree.
        by_form = (exact_factor(one, two) or 1) / (
            shares[0] if single[0][0]["is_loss_divided"] else 1
        )
        if _distance(scale, by_form) > _CLEARLY_OTHER:
            return cannot_tell("Batch norm on a smaller batch changes it. Try a larger batch.")
    allowed, remark = _allow_for_intent(scale, single[0][0], steps[0][0], alone, sum(shares))
    if allowed is None or (own_weights and _distance(allowed, 1) > _EQUAL):
        return cannot_tell(remark or "The ranks hold different parts of the model.")
    if _distance(allowed, 1) < _CLEARLY_OTHER and _distance(allowed, 1) > _EQUAL:
        return cannot_tell(f"It is {allowed:.2f} times one process's, as uneven batches can cause.")
    if _distance(allowed, 1) <= _EQUAL:
        verdict.step_scale = verdict.step_scale or 1.0
        verdict.verify("step-size", f"The update at {at} has the size of one process's. {remark}")
        return None
    verdict.step_scale = scale = round(allowed, 2)
    if (
        scale == 2
        and steps[0][0]["was_summed"]
        and (cure := mends.of_second_sum(verdict.sources, at))
    ):
        text = (
            "allreduce_grads() has summed the gradients, and step() sums them again. Use update()."
        )
        return verdict.accuse("step-size", at, text, [cure])
    counts = " and ".join(f"{step['count']:g}" for step in steps[0])
    samples = " and ".join(f"{update['samples']:g}" for update in job.updates[0])
    seen = (
        f"Alone, it divided by {single[0][0]['count']:g} for {alone.updates[0][0]['samples']:g} "
        f"samples. At two ranks it was given {counts}, for {samples}."
    )
    text = f"{_explain(scale, single[0][0], steps[0][0], start, workers)} {seen}"
    return verdict.accuse("step-size", at, text, mends.of_step_size(verdict.sources, start, scale))


def _shares_of_the_batch(alone: Evidence, job: Evidence) -> list[float]:
    def values(updates: list[Message]) -> float:
        sizes = (sum(math.prod(call["shape"]) for call in update["calls"]) for update in updates)
        return statistics.median_high(sizes)

    whole = values(alone.by_rank("update")[0])
    return [values(own) / whole if whole and values(own) else 1 for own in job.by_rank("update")]


def _allow_for_intent(
    scale: float, alone: Message, together: Message, run: Evidence, growth: float
) -> tuple[float | None, str]:
    """Some scripts that look wrong at two ranks are right for what their author runs."""
    grows = _distance(growth, 1) > _CLEARLY_OTHER
    if grows and alone["count"] == alone["scale"] == 1 and not alone["is_loss_divided"]:
        # Nothing divides by the batch, so one process's update would grow with it too.
        if _distance(scale, growth) < _EQUAL:
            return 1, "The loss is a sum that nothing divides by the batch size."
        return None, (
            "Nothing divides the loss by the batch size. The job takes the mean of the workers' "
            "sums, where one process would take their sum."
        )
    if scale < 2**_CLEARLY_OTHER:
        return scale, ""
    rates = alone["rate"], together["rate"]
    if all(rates) and _distance(scale * rates[1] / rates[0], 1) < _EQUAL:
        return 1, "The gradient grows with the job, and the learning rate makes up for it."
    if grows and (size := _size_written_in(alone, together, run.updates[0][0])):
        remark = f"Dividing by {alone['count']:g} is right for {size} workers, and no other number."
        return 1 if size == 2 else None, remark
    return scale, ""


def _size_written_in(alone: Message, together: Message, update: Message) -> int | None:
    """The number of workers for which a constant divisor is the total, if it looks like one."""
    count, samples = round(alone["count"], 6), update["samples"]
    axes = update["calls"][0]["shape"][:2] if update["calls"] else [1]
    if alone["count"] != together["count"] or count in (samples, math.prod(axes), axes[0]):
        return None
    size = count if alone["is_loss_divided"] and count < samples else count / samples
    return int(size) if size >= 2 and size == int(size) else None


def _explain(
    scale: float, alone: Message, together: Message, start: Message, workers: int | None
) -> str:
    real = workers if workers and workers > 2 else 8
    text = (
        f"With 2 workers, the update is {_factor(scale)} what one process would take on the "
        f"same samples. With {real} workers it is {_factor(scale ** math.log2(real))} that."
    )
    if start["optimizer"].lower() in _ADAPTIVE:
        text += (
            f" That is before {start['optimizer']}, which cancels most of a constant factor, but "
            "not against its epsilon, weight decay or clip_gradient."
        )
    if alone["rate"] != together["rate"]:
        text += " That leaves out the learning rate, which the script changes with the job's size."
    if _distance(together["scale"] / alone["scale"], scale) < _EQUAL:
        return f"{text} The cause is the optimizer's rescale_grad. Keep it the same at any size."
    divisor = "rescale_grad" if start["is_module"] else "the step"
    if together["convention"] == "own":
        return f"{text} The engine averages, so {divisor} must divide by one worker's count."
    if together["convention"] == "local":
        return f"{text} The script combines the gradients itself. It must take their mean once."
    if alone["is_loss_divided"]:
        return (
            f"{text} The engine sums the workers' gradients, and each worker's loss is a mean, "
            f"so {divisor} must divide by the number of workers."
        )
    return f"{text} The engine sums, so {divisor} must divide by the count of all workers."


def _distance(one: float, other: float) -> float:
    return abs(math.log2(one / other))


def _factor(scale: float) -> str:
    named = {0.5: "half (0.5 times)", 2: "double (2 times)"}
    return named.get(scale) or (f"1/{1 / scale:.3g} of" if scale < 1 else f"{scale:.3g} times")
