"""The runs of a check."""

import importlib.util
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from hvdgluon.launch.cluster import Cluster
from hvdgluon.tools.measure.check.editing import Edit, Mend
from hvdgluon.tools.measure.check.evidence import Evidence
from hvdgluon.tools.measure.check.judges import judge
from hvdgluon.tools.measure.check.judges.gradients import SMALL_ERROR, error_of, gradients_of
from hvdgluon.tools.measure.check.judges.verdict import Mistake, Verdict
from hvdgluon.tools.measure.check.outcome import Finding, Outcome
from hvdgluon.tools.measure.contenders import CONTENDERS, REFERENCE
from hvdgluon.tools.measure.script.job import NEVER_TRAINS, ScriptJob
from hvdgluon.tools.measure.script.protocol import About, Orders

_FEWEST_UPDATES, _USUAL_UPDATES, _MOST_UPDATES = 6, 32, 512
# A limit in seconds would make the verdict depend on the machine, so the work is estimated.
_WORK, _WEIGHTS_UPDATED = 1e12, 3e8
_ROUNDING = 0.01


@dataclass(frozen=True)
class Check:
    """`workers` is the size of the user's real job. At least `steps` updates are watched."""

    command: Sequence[str]
    scratch: Path
    workers: int | None = None
    steps: int | None = None
    cluster: Cluster | None = None
    timeout: float | None = None

    def run(self, tries_mends: bool = True) -> tuple[Outcome, About]:
        alone = self._watch_alone({})
        about = alone.about
        if not alone.updates:
            return Outcome(error=f"At one rank: {alone.error or NEVER_TRAINS}"), about
        about = replace(about, steps=alone.steps_in_all(alone.starts[0][0]))
        if about.written_for == "one process":
            return self._measure_distance(about), about
        verdict, error = self._judge(alone, {})
        mends = self._find_mends(verdict) if tries_mends and not error else {}
        findings = []
        for number, mistake in enumerate(verdict.mistakes):
            lines = verdict.sources.changed_lines(mends.get(number, []))
            tried = f" This change passed a second check:\n{lines}" if lines else ""
            findings.append(Finding(mistake.kind, mistake.text + tried))
        verified = (text for text, kind in verdict.verified.items() if not verdict.count(kind))
        return Outcome(
            verdict.step_scale,
            findings,
            error=error,
            verified=[text.strip() for text in verified],
            unverified=list(verdict.unverified),
            patch=verdict.sources.diff(_edits(mends)) or None,
        ), about

    def _watch(self, orders: Orders, wanted: Callable[[Evidence], int]) -> Evidence:
        """`wanted` tells, from the evidence so far, how many updates to watch in all."""
        evidence, updates = Evidence(orders.contender.workers), orders.steps
        with closing(
            ScriptJob(self.command, orders, self.scratch, {}, self.cluster, self.timeout)
        ) as job:
            while evidence.can_go_on and updates > len(evidence.updates):
                evidence.collect(job, updates)
                updates = wanted(evidence) if evidence.can_go_on else 0
        return evidence

    def _watch_alone(self, files: Mapping[str, str]) -> Evidence:
        def wanted(run: Evidence) -> int:
            if run.about.written_for == "one process" and orders.replaces != "nothing":
                return 0
            learners = [s[0] for s in run.starts]
            found = (
                gradients_of(run.steps(s["learner"]), range(len(s["names"]))) for s in learners
            )
            is_noisy = any(gradients and error_of(gradients) > SMALL_ERROR for gradients in found)
            return self._next_length(run, is_noisy)

        # The drop-in runner serves a script for any engine, and learns which one it wants.
        orders = Orders("check", REFERENCE, _FEWEST_UPDATES, holds_weights=True, files=dict(files))
        alone = self._watch(orders, wanted)
        orders = _as_written(alone.about, orders, 1)
        if alone.error and len(alone.updates) < _FEWEST_UPDATES and orders.contender.stock:
            # It may use something of its engine that the drop-in runner lacks.
            about, alone = alone.about, self._watch(orders, wanted)
            alone.about = replace(alone.about, written_for=about.written_for)
        return alone

    def _judge(self, alone: Evidence, files: Mapping[str, str]) -> tuple[Verdict, str | None]:
        def wanted(run: Evidence) -> int:
            loops = run.starts[0][0]["loops"] if run.starts else []
            in_first_epoch = bool(loops) and len(run.updates) < (loops[0]["length"] or 0) + 2
            is_open = in_first_epoch or judge(alone, held or run, run, self.workers).wants_more
            return self._next_length(run, is_open)

        steps = max(len(alone.updates), _FEWEST_UPDATES)
        orders = _as_written(alone.about, Orders("check", REFERENCE, steps, files=dict(files)), 2)
        held = None
        together = held = self._watch(replace(orders, holds_weights=True), wanted)
        # A script may insist that it learns, or leave its loops when it has.
        loops = [loop for ranks in held.starts[:1] for loop in ranks[0]["loops"]]
        if held.updates and (held.error or not all(loop["reaches"] for loop in loops)):
            together = self._watch(orders, wanted)
        error = together.error or (None if together.updates else NEVER_TRAINS)
        return judge(alone, held, together, self.workers), error and f"At two ranks: {error}"

    def _next_length(self, run: Evidence, is_open: bool) -> int:
        calls = run.updates[0][0]["calls"]
        values, weights = sum(math.prod(call["shape"]) for call in calls), run.about.parameters
        most = int(
            min(_MOST_UPDATES, _WORK / (weights * values or 1), _WEIGHTS_UPDATED / (weights or 1))
        )
        least = max(self.steps or 0, min(_USUAL_UPDATES, most))
        return max(least, min(2 * len(run.updates), max(most, 2 * _FEWEST_UPDATES)) * is_open)

    def _find_mends(self, verdict: Verdict) -> dict[int, Mend]:
        """By the mistake's number. All together have passed a second check."""
        mendable = {n: mistake for n, mistake in enumerate(verdict.mistakes) if mistake.mends}
        likeliest = {number: mistake.mends[0] for number, mistake in mendable.items()}
        if len(likeliest) > 1 and self._holds(verdict, likeliest):
            return likeliest
        held: dict[int, Mend] = {}
        for number, mistake in mendable.items():
            tried = (held | {number: mend} for mend in mistake.mends)
            held = next((mends for mends in tried if self._holds(verdict, mends)), held)
        return held

    def _holds(self, before: Verdict, mends: Mapping[int, Mend]) -> bool:
        files = before.sources.edited(_edits(mends))
        alone = self._watch_alone(files)
        if not alone.updates:
            return False
        after, error = self._judge(alone, files)
        left: list[Mistake] = [m for number, m in enumerate(before.mistakes) if number not in mends]
        may_be_open = set(before.unverified.values()) | {None}
        return (
            not error
            and all(
                after.count(m.kind) <= sum(o.kind == m.kind for o in left) for m in after.mistakes
            )
            and may_be_open.issuperset(after.unverified.values())
        )

    def _measure_distance(self, about: About) -> Outcome:
        """Between the weights of one process and those of the drop-in runner's job."""
        one = Orders("weights", REFERENCE, self.steps or _FEWEST_UPDATES, replaces="all")
        reports = []
        for orders, ranks in (one, "one rank"), (_as_written(about, one, 2), "two ranks"):
            run = self._watch(orders, lambda _: 0)
            if not run.answers:
                return Outcome(error=f"At {ranks}: {run.error or 'One rank ended early.'}")
            reports.append(run.answers[0])
        alone, together = reports
        moved = math.dist(alone["before"], alone["after"])
        is_comparable = len(alone["after"]) == len(together["after"]) and 0 < moved < math.inf
        apart = math.dist(alone["after"], together["after"]) if is_comparable else math.nan
        notes = ["Run it with `hvdgluon run --drop-in`.", *filter(None, [together["split"]])]
        if not math.isfinite(apart):
            return Outcome(notes=["Its weights did not move, or are not finite.", *notes])
        if apart > _ROUNDING * moved:
            notes.insert(
                0,
                "That is more than rounding. Dropout and augmentation draw other numbers in a job: "
                "turn them off to see the rest.",
            )
        return Outcome(distance=apart / moved, notes=notes)


def _edits(mends: Mapping[int, Mend]) -> list[Edit]:
    return [edit for mend in mends.values() for edit in mend]


def _as_written(about: About, orders: Orders, workers: int) -> Orders:
    if about.written_for in ("horovod", "kvstore"):
        stock = replace(CONTENDERS[f"stock-{about.written_for}"], workers=workers)
        return replace(orders, contender=stock, replaces="nothing")
    on_servers = about.needs_servers or not importlib.util.find_spec("horovod")
    ours = CONTENDERS["hvdgluon-kvstore" if on_servers else "hvdgluon-horovod"]
    return replace(orders, contender=replace(ours, workers=workers))
