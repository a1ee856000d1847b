"""Do the ranks hold the same weights, where the script means them to?"""

from collections.abc import Sequence
from itertools import pairwise

from hvdgluon.tools.measure.check import mends
from hvdgluon.tools.measure.check.evidence import Evidence, Ranks
from hvdgluon.tools.measure.check.judges.verdict import Verdict

_SUMMED = 1.6


def judge(job: Evidence, verdict: Verdict) -> set[str]:
    """Returns the names of the weights that each rank has for itself, on purpose."""
    learners = [(starts, job.steps(starts[0]["learner"])) for starts in job.starts]
    learners = [(starts, steps) for starts, steps in learners if steps]
    any_is_summed = any(_summed(starts, steps) for starts, steps in learners)
    own: set[str] = set()
    for starts, steps in learners:
        own |= _judge_learner(job, starts, steps, any_is_summed, verdict)
    untrained = zip(*(answer["untrained"] for answer in job.answers), strict=False)
    if name := next((one[0] for one, other in untrained if one[1] != other[1]), None):
        verdict.accuse(
            "replicas-differ",
            job.starts[0][0]["built"]["at"],
            f"{name} differs between the ranks, and no trainer has it. Broadcast all of the net's "
            "parameters, or load the same file on every rank.",
        )
    if job.answers and job.answers[0]["unreached_rates"] and job.can_go_on:
        lines, on_servers = (
            job.answers[0]["unreached_rates"],
            learners[0][1][0][0]["on_stock_servers"],
        )
        text = f"The change of the rate at {', '.join(lines)}, which was not reached."
        if on_servers:
            verdict.leave(None, f"{text} If it is later, the stock kvstore will ignore it.")
        verdict.wants_more = True
    return own


def find_ignored_settings(job: Evidence, verdict: Verdict) -> None:
    ignored: dict[tuple[str, str], str] = {}
    for step in (step for own in job.by_rank("step") for step in own):
        for item in step["ignored"]:
            ignored.setdefault((item["at"], item["setting"]), item["what"])
    for (at, _), what in ignored.items():
        verdict.accuse(
            "ignored-setting",
            at,
            f"The stock kvstore ignores {what}. Its servers get one copy of the optimizer, at the "
            "first step, without the parameters' multipliers. Launch with "
            "`hvdgluon run --drop-in`, which updates on the workers.",
        )


def _judge_learner(
    job: Evidence, starts: Ranks, steps: Sequence[Ranks], any_is_summed: bool, verdict: Verdict
) -> set[str]:
    start, names = starts[0], starts[0]["names"]
    at = start["built"]["at"]
    if steps[0][0]["convention"] == "asynchronous":
        verdict.verify("replicas-differ", f"The trainer at {at} is asynchronous, so ranks differ.")
        return set()
    parted = {
        n: update for update, ranks in reversed([*enumerate(steps)]) for n in _differing(ranks)
    }
    if not parted:
        text = f"The ranks hold equal weights after each of {len(steps)} updates by {at}."
        verdict.verify("replicas-differ", text)
        return set()
    exchanges = {
        phase
        for own in (*job.by_rank("update")[0][1:], *job.answers[:1])
        for phase in own["exchanged_in"]
    }
    # The script has changed the weights between a step and the next pass, after an exchange.
    is_averaged = "after the step" in exchanges and any(
        after["settled"] not in (None, before["weights"])
        for earlier, later in pairwise(steps)
        for before, after in zip(earlier, later, strict=True)
    )
    summed = _summed(starts, steps)
    if is_averaged and not summed & parted.keys():
        if any(min(own["growth"] for own in ranks) > _SUMMED for ranks in steps):
            text = "The script adds up the ranks' weights, which doubles them. Take their mean."
            verdict.accuse("replicas-differ", at, text)
        text = f"The ranks of {at} take steps of their own, and the script combines their weights."
        verdict.verify("replicas-differ", text)
        return set()
    if apart := sorted(summed & parted.keys(), key=lambda n: (parted[n], n)):
        _accuse_summed(starts, steps[parted[apart[0]]], apart[0], parted[apart[0]], verdict)
        return set()
    broadcast = job.by_rank("sources")[0][0]["broadcast"]
    is_split = "in the pass" in exchanges
    if is_split or (any_is_summed and not any(names[n] in broadcast for n in parted)):
        text = f"Each rank trains a {names[min(parted)]} of its own, as a part of the model."
        verdict.verify("replicas-differ", text)
        return {names[n] for n in parted}
    unreached = job.answers[0]["unreached_calls"] if job.answers and job.can_go_on else []
    if unreached or (job.has_ended and "after the step" in job.answers[0]["exchanged_in"]):
        later = f"{', '.join(unreached)}, which was not reached" if unreached else "its end"
        text = (
            f"Whether the ranks of {at} meet again. They part, and the script may combine them at"
        )
        verdict.leave("replicas-differ", f"{text} {later}.", more_may_tell=True)
        return set()
    verdict.unsummed.add(start["learner"])
    verdict.accuse(
        "replicas-differ",
        at,
        f"Nothing sums the gradient of {names[min(parted)]} over the ranks, so each trains a model "
        "of its own. Give these parameters to a distributed trainer or optimizer.",
        mends.of_local_trainer(verdict.sources, start),
    )
    return set()


def _accuse_summed(starts: Ranks, ranks: Ranks, place: int, update: int, verdict: Verdict) -> None:
    start, name = starts[0], starts[0]["names"][place]
    if not update and place in _differing(starts):
        text = f"The ranks start with different values of {name}. Broadcast rank 0's parameters."
        verdict.accuse(
            "replicas-differ", start["built"]["at"], text, mends.of_start(verdict.sources, start)
        )
        return
    rates, counts = ([step[key] for step in ranks] for key in ("rate", "count"))
    cause = "Make each change to the weights or the optimizer's state on every rank."
    if rates[0] != rates[1]:
        cause = f"Their learning rates are {rates[0]:g} and {rates[1]:g}. Set it on every rank."
    elif counts[0] != counts[1] and ranks[0]["rescale"] is not None:
        if verdict.count("uneven-epochs"):  # which has set a short batch beside a full one
            return
        cause = (
            f"They passed step() {counts[0]:g} and {counts[1]:g}, and each divided the sum by its "
            "own. Pass the mean over the ranks, or launch with `hvdgluon run --drop-in`."
        )
    text = f"After update {update + 1}, {name} differs between the ranks. {cause}"
    verdict.accuse("replicas-differ", start["call"]["at"], text)


def _differing(ranks: Ranks) -> list[int]:
    pairs = zip(*(own["weights"] for own in ranks), strict=False)
    return [place for place, (one, other) in enumerate(pairs) if one != other]


def _summed(starts: Ranks, steps: Sequence[Ranks]) -> set[int]:
    """The weights that a trainer spanning the job has, or whose gradients the script sums."""
    places = range(min(len(start["names"]) for start in starts))
    if steps[0][0]["convention"] != "local":
        return set(places)
    one, other = steps[-1]
    return {
        n
        for n in places
        if one["gradient"][n] == other["gradient"][n]
        and one["own"][n : n + 1] != other["own"][n : n + 1]
    }
