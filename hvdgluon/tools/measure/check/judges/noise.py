"""Does each rank draw random numbers of its own?"""

from hvdgluon.tools.measure.check import mends
from hvdgluon.tools.measure.check.evidence import Evidence
from hvdgluon.tools.measure.check.judges.verdict import Verdict
from hvdgluon.tools.measure.connection import Message


def judge(job: Evidence, shape_of_same_data: list[int] | None, verdict: Verdict) -> None:
    updates, start = job.updates, job.starts[0][0]
    # The first update's draws include the initial weights, and perhaps the data set.
    draws = [_equal_draws(*ranks) for ranks in updates[1:]]
    usual = next(filter(None, draws), []) if 2 * sum(map(bool, draws)) > len(draws) else []
    if noise := [draw for draw in usual if draw["shape"] != shape_of_same_data]:
        at, what, generator = noise[0]["at"], "random numbers here", noise[0]["generator"]
    elif all(a["generator"] is not None and a["generator"] == b["generator"] for a, b in updates):
        at = next(iter(updates[0][0]["calls"]), start["call"])["at"]
        what, generator = "dropout masks or other noise in this net", "mx"
    else:
        verdict.verify("same-noise", "The ranks share no dropout masks, and no noise for samples.")
        return
    name = {"mx": "MXNet", "np": "NumPy"}[generator]
    verdict.accuse(
        "same-noise",
        at,
        f"Both ranks draw the same {what}, which one process would not do. Once their weights are "
        f"equal, give {name}'s generator another seed on each rank.",
        mends.of_same_noise(verdict.sources, start, generator),
    )


def _equal_draws(one: Message, other: Message) -> list[Message]:
    theirs = {draw["digest"] for draw in other["draws"]}
    return [draw for draw in one["draws"] if draw["digest"] in theirs]
