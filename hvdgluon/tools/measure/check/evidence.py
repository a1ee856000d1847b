"""What the ranks of one run have reported."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence

from hvdgluon.errors import JobError
from hvdgluon.tools.measure.connection import Message
from hvdgluon.tools.measure.script.job import ScriptJob
from hvdgluon.tools.measure.script.protocol import About

Ranks = Sequence[Message]
"""The ranks' reports of one event."""

_LEAST_PATIENCE_SECONDS, _PATIENCE_IN_GAPS = 3.0, 5


class _StrandedError(Exception):
    """A rank waits for another that will never come."""


class Evidence:
    def __init__(self, workers: int) -> None:
        self.about = About()
        self.answers: list[Message] = []
        """To the last order that all ranks have carried out."""
        self.error: str | None = None
        self._news: list[dict[str, list[Message]]] = [defaultdict(list) for _ in range(workers)]
        self._has_begun = self._is_stranded = False
        self._heard_at = self._longest_gap = 0.0

    @property
    def can_go_on(self) -> bool:
        return not (self.error or self._is_stranded or any(self.by_rank("end")))

    @property
    def has_ended(self) -> bool:
        """Whether the script has run to its end on all ranks."""
        return all(self.by_rank("end"))

    @property
    def updates(self) -> list[Ranks]:
        return self.of_kind("update")

    @property
    def starts(self) -> list[Ranks]:
        """One for each learner that has stepped on all ranks."""
        first, *others = ({m["learner"]: m for m in own} for own in self.by_rank("start"))
        common = (number for number in first if all(number in own for own in others))
        return [[own[number] for own in (first, *others)] for number in common]

    @property
    def final_steps(self) -> tuple[int, int] | None:
        """If a rank has ended: its number of steps, and the most that any rank has begun."""
        begun = list(map(len, self.by_rank("entering")))
        ended = [count for count, end in zip(begun, self.by_rank("end"), strict=True) if end]
        return (min(ended), max(begun)) if ended else None

    def by_rank(self, kind: str) -> list[list[Message]]:
        return [own[kind] for own in self._news]

    def of_kind(self, kind: str) -> list[Ranks]:
        return list(zip(*self.by_rank(kind), strict=False))

    def steps(self, learner: int) -> list[Ranks]:
        """A rank that has joined misses some, so a step is known by the optimizer's count."""
        own = [[m for m in steps if m["learner"] == learner] for steps in self.by_rank("step")]
        if all(m["waits_for_all"] for m in own[0]):
            return list(zip(*own, strict=False))
        first, *others = ({m["update"]: m for m in steps} for steps in own)
        return [
            [m, *(o[n] for o in others)] for n, m in first.items() if all(n in o for o in others)
        ]

    def steps_in_all(self, start: Message) -> int | None:
        """A learner's calls of step() in the whole script."""
        loops = start["loops"]
        if loops and all(loop["reaches"] and loop["length"] for loop in loops):
            return math.prod(loop["length"] for loop in loops)
        return len(self.steps(start["learner"])) if self.has_ended else None

    def collect(self, job: ScriptJob, updates: int) -> None:
        """Let the script go on until it has taken that many in all, if it can."""
        order = {"steps": updates - len(self.updates)} if self._has_begun else job.first_order
        self._has_begun = True
        try:
            self.answers = job.ask(order, self._listen, self._look_for_stranded_rank)
        except _StrandedError:
            self._is_stranded = True
        except JobError as error:
            self.error = str(error)

    def _listen(self, news: Message) -> None:
        self._news[news["rank"]][news["kind"]].append(news)
        if news["kind"] == "about":
            self.about = About(**news["about"])
        now = time.monotonic()
        self._longest_gap = max(self._longest_gap, now - (self._heard_at or now))
        self._heard_at = now
        if (final := self.final_steps) and final[0] < final[1] and self._waits_for_all():
            raise _StrandedError

    def _look_for_stranded_rank(self) -> None:
        """After a rank's end, or with loops of unequal length, the others may wait for ever."""
        loops = ([[loop["length"] for loop in s["loops"]] for s in ranks] for ranks in self.starts)
        may_hang = any(self.by_rank("end")) or any(own.count(own[0]) < len(own) for own in loops)
        patience = max(_LEAST_PATIENCE_SECONDS, _PATIENCE_IN_GAPS * self._longest_gap)
        if may_hang and time.monotonic() > self._heard_at + patience:
            raise _StrandedError

    def _waits_for_all(self) -> bool:
        steps = self.by_rank("step")[0]
        return any(step["waits_for_all"] and step["convention"] != "local" for step in steps)
