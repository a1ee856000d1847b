"""Does each rank train on samples of its own, and on as many batches as the others?"""

import math
from collections.abc import Iterator
from typing import Any

from hvdgluon.tools.measure.check import mends
from hvdgluon.tools.measure.check.evidence import Evidence, Ranks
from hvdgluon.tools.measure.check.judges.verdict import Verdict
from hvdgluon.tools.measure.connection import Message

_PADDING = 0.05  # of a shard: samplers repeat a few samples to make the shards equal
_WITH_REPLACEMENT = 0.1
_CHANCE_OVERLAP, _LEAST_OVERLAP = 0.2, 6  # of the samples that the nets were fed
_CUT_BY_THE_SCRIPT = 1.5
_COVERED = 0.7  # the ranks may each drop a short last batch
_CURE = (
    "Give each rank its own part of one common order, by its rank in the whole job and not on its "
    "host."
)


def judge_samples(alone: Evidence, job: Evidence, verdict: Verdict) -> list[int] | None:
    """Returns the shape of the net's input, if both ranks fed it the same."""
    same = _same_input(job)
    shape, is_followed = same["shape"] if same else None, False
    for epochs in _training_epochs(job):
        at = epochs[0][0]["place"]["at"]
        if (overlaps := [_overlap(*ranks) for ranks in epochs]).count(None) == len(overlaps):
            continue
        is_followed, overlap = True, max(share for share in overlaps if share is not None)
        if overlap:
            _accuse(job, epochs[0][0]["place"], overlap, "in an epoch", verdict)
        elif not same:
            verdict.verify("same-data", f"The ranks' samples from {at} differ over a whole epoch.")
            _judge_coverage(alone, epochs[0], verdict)
    if verdict.count("same-data"):
        return shape
    if same:
        place = {"at": same["at"], "names": job.starts[0][0]["call"]["names"]}
        _accuse(job, place, 1, f"in all {len(job.updates)} updates", verdict)
    elif not is_followed:
        _judge_rows(job, verdict)
    return shape


def judge_epoch_lengths(job: Evidence, verdict: Verdict) -> None:
    starts = job.starts[0]
    steps = [step for own in job.by_rank("step") for step in own]
    exchanges = all(update["exchanged_in"] for update in job.by_rank("update")[0])
    if not any(s["waits_for_all"] and (s["convention"] != "local" or exchanges) for s in steps):
        verdict.verify("uneven-epochs", "No rank waits in each step for one that may have ended.")
        return
    loops = list(zip(*(start["loops"] for start in starts), strict=False))
    lengths = [[own["length"] for own in ranks] for ranks in loops]
    batches = [[own["batches"] for own in epochs[0]] for epochs in _training_epochs(job)]
    if lengths and None in lengths[0] and batches:
        lengths[0] = batches[0]
    uneven = next(
        (n for n, own in enumerate(lengths) if None not in own and len(set(own)) > 1), None
    )
    runs_through = all(own["reaches"] for ranks in loops for own in ranks)
    final = job.final_steps
    if uneven is not None and runs_through:
        at, seen = loops[uneven][0]["at"], "The ranks have {} and {} batches in this loop."
        seen = seen.format(*lengths[uneven])
    elif final and final[0] < final[1]:
        at = loops[0][0]["at"] if loops else starts[0]["call"]["at"]
        seen = f"One rank ended after {final[0]} steps, and the other went on."
    else:
        is_even = uneven is None and bool(lengths and None not in lengths[0])
        if job.has_ended or (is_even and runs_through):
            verdict.verify("uneven-epochs", "The ranks take equally many steps.")
        elif is_even or (uneven is None and batches and len({*batches[0], None}) == 2):
            verdict.verify("uneven-epochs", "The ranks' epochs have equally many batches.")
            verdict.leave(None, "Whether the ranks leave their loops together.", more_may_tell=True)
        else:
            text = "Whether the ranks take equally many steps: the script's end was not reached."
            verdict.leave("uneven-epochs", text, more_may_tell=True)
        return
    verdict.accuse(
        "uneven-epochs",
        at,
        f"{seen} The one with more waits for ever, or the job fails. Cut the shards to one length, "
        "and let the ranks decide together when to stop.",
        mends.of_uneven_epochs(verdict.sources, at, starts[0]),
    )


def _judge_coverage(alone: Evidence, ranks: Ranks, verdict: Verdict) -> None:
    epochs = (epoch for update in alone.by_rank("update")[0] for epoch in update["epochs"])
    whole = next((epoch for epoch in epochs if epoch["loader"] == ranks[0]["loader"]), None)
    if whole and (count := sum(own["count"] for own in ranks)) < _COVERED * whole["count"]:
        verdict.accuse(
            "unused-data",
            ranks[0]["place"]["at"],
            f"An epoch of both ranks has only {count / whole['count']:.0%} of the samples that one "
            "rank trains on alone. Divide the data among the ranks only once.",
        )


def _training_epochs(job: Evidence) -> Iterator[list[Ranks]]:
    """For each loader whose batches the nets train on whole, the ranks' first epochs."""
    updates = job.by_rank("update")
    fed = sum(update["samples"] for update in updates[0][1:])
    for loader in dict.fromkeys(name for update in updates[0] for name in update["pulled"]):
        pulls = [update["pulled"].get(loader, 0) for update in updates[0]]
        # If the script draws a whole list first, or takes only a part, it may do its own sharding.
        if sum(map(bool, pulls)) > 1 and sum(pulls[1:]) < _CUT_BY_THE_SCRIPT * fed:
            own = (
                [e for u in rank for e in u["epochs"] if e["loader"] == loader] for rank in updates
            )
            if epochs := list(zip(*own, strict=False)):
                yield list(epochs)


def _overlap(one: Message, other: Message) -> float | None:
    """The share of a rank's samples that the other has too. None if their ids do not tell."""
    if one["source"] != other["source"]:
        return None
    if one["multiset"] == other["multiset"]:
        return 1
    if max(one["repeats"], other["repeats"]) > _WITH_REPLACEMENT:
        return None
    # Each has reported its smallest ids, so both are complete up to the lower of their last.
    last = min(one["ids"][-1], other["ids"][-1])
    ours, theirs = ({n for n in own["ids"] if n <= last} for own in (one, other))
    common, fewer = len(ours & theirs), min(len(ours), len(theirs))
    return common / fewer if common > max(1, _PADDING * fewer) else 0


def _same_input(job: Evidence) -> Message | None:
    """The call of a net that got the same data on both ranks in every update."""
    updates = job.updates
    slots = list(
        zip(*(zip(a["calls"], b["calls"], strict=False) for a, b in updates), strict=False)
    )
    same = [slot for slot in slots if all(a["digest"] == b["digest"] for a, b in slot)]
    drawn = [draw["shape"] for ranks in updates[1:] for draw in ranks[0]["draws"]]
    steps = job.steps(job.starts[0][0]["learner"])
    equal_gradients = all(one["own"] == other["own"] for one, other in steps)
    for slot in same:
        call = slot[0][0]
        is_data = not call["is_output"] and (call["shape"] not in drawn or len(slots) == 1)
        # An input that never changes may be a constant, such as a graph's features.
        if is_data and (len({a["digest"] for a, _ in slot}) > 1 or equal_gradients):
            return call
    is_all_equal = not slots and equal_gradients and any(steps[0][0]["own"])
    return {"at": job.starts[0][0]["call"]["at"], "shape": None} if is_all_equal else None


def _judge_rows(job: Evidence, verdict: Verdict) -> None:
    """Without a loader, a rank's epoch lasts until it repeats a sample or its loop ends."""
    loops = job.starts[0][0]["loops"]
    length = (loops[0]["length"] if loops else None) or math.inf
    seen: list[set[Any]] = [set(), set()]
    count = 0
    for count, ranks in enumerate(job.updates):
        firsts = [[c for c in own["calls"] if c["at"] == own["calls"][0]["at"]] for own in ranks]
        rows = [{row for call in calls for row in call["rows"]} for calls in firsts]
        if count >= length or any(own & earlier for own, earlier in zip(rows, seen, strict=True)):
            break
        seen = [own | earlier for own, earlier in zip(rows, seen, strict=True)]
    else:
        count += 1
        if count < length and not job.has_ended:
            text = f"The ranks' samples after update {count}: no loader tells their indices."
            verdict.leave(None, text, more_may_tell=True)
    common, fewer = len(seen[0] & seen[1]), min(map(len, seen))
    calls = job.updates[0][0]["calls"]
    if count > 1 and common >= max(_LEAST_OVERLAP, _CHANCE_OVERLAP * fewer):
        place = {"at": calls[0]["at"], "names": job.starts[0][0]["call"]["names"]}
        _accuse(job, place, common / fewer, f"in {count} updates", verdict)
    elif count < min(2, len(job.updates)):
        text = "Whether the ranks' samples overlap. They differ, but each rank repeats its own."
        verdict.leave("same-data", text)
    else:
        text = f"The ranks' nets got different inputs. {count} updates were compared by sample."
        verdict.verify("same-data", text)


def _accuse(job: Evidence, place: Message, share: float, when: str, verdict: Verdict) -> None:
    what = "the same samples" if share > 1 - _PADDING else f"{share:.0%} of each other's samples"
    verdict.accuse(
        "same-data",
        place["at"],
        f"Both ranks train on {what} {when}, so one repeats the work of the other. {_CURE}",
        mends.of_same_data(verdict.sources, place),
    )
