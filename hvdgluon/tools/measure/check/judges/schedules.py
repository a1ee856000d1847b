"""Does the learning rate's schedule still fit the number of updates?"""

from hvdgluon.tools.measure.check import mends
from hvdgluon.tools.measure.check.evidence import Evidence
from hvdgluon.tools.measure.check.judges.verdict import Verdict

_FITS = 1.25
_CHANGED = 1.5


def judge(alone: Evidence, job: Evidence, verdict: Verdict) -> None:
    for (first,), (start, _) in zip(alone.starts, job.starts, strict=False):
        if not (first["schedule"] and (schedule := start["schedule"])):
            rates = {ranks[0]["rate"] for ranks in job.steps(start["learner"])}
            if len(rates) > 2 and alone.steps_in_all(first) != job.steps_in_all(start):
                text = "Whether the rates that the script sets by hand fit its number of updates."
                verdict.leave(None, text)
            continue
        at, totals = schedule["place"]["at"], (alone.steps_in_all(first), job.steps_in_all(start))
        if verdict.count("same-data"):
            verdict.leave("schedule", f"The schedule at {at}: sharding will change the epochs.")
            continue
        if not (totals[0] and totals[1]):
            text = f"Whether the schedule at {at} fits: the number of updates cannot be read off."
            verdict.leave("schedule", text)
            continue
        before, now = first["schedule"]["length"] / totals[0], schedule["length"] / totals[1]
        is_cut_off = now > (_FITS if schedule["has_end"] else 1) and now > _CHANGED * before
        ends_early = schedule["has_end"] and _CHANGED * now < before and before > 1 / _FITS > now
        if before < _FITS and (is_cut_off or ends_early):
            verdict.accuse(
                "schedule",
                at,
                f"At two ranks the schedule lasts {schedule['length']:g} steps, and the script "
                f"takes {totals[1]}. Alone, they are {first['schedule']['length']:g} and "
                f"{totals[0]}. Compute its length from the steps that one rank takes in an epoch.",
                mends.of_schedule(verdict.sources, schedule["place"], now / before),
            )
        else:
            verdict.verify("schedule", f"The schedule at {at} fits two ranks as well as one.")
