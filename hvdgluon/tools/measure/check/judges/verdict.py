"""What the judges write down."""

from collections.abc import Iterable
from dataclasses import dataclass

from hvdgluon.tools.measure.check.editing import Mend, Sources
from hvdgluon.tools.measure.check.evidence import Evidence
from hvdgluon.tools.measure.check.outcome import Kind


@dataclass(frozen=True)
class Mistake:
    kind: Kind
    text: str
    """It starts with the file and line, and gives the cure in words."""
    mends: list[Mend]
    """None of them has been tried."""


class Verdict:
    def __init__(self, together: Evidence) -> None:
        sent = together.by_rank("sources")[0]
        self.sources = Sources(sent[0]["files"] if sent else {})
        self.step_scale: float | None = None
        self.mistakes: list[Mistake] = []
        self.verified: dict[str, Kind] = {}
        self.unverified: dict[str, Kind | None] = {}
        self.unsummed: set[int] = set()
        """The learners whose gradients should be summed over the ranks, and are not."""
        self.wants_more = False
        """More updates might settle something."""

    def accuse(self, kind: Kind, at: str, text: str, mends: Iterable[Mend] = ()) -> None:
        if all(mistake.text != f"{at}: {text}" for mistake in self.mistakes):
            self.mistakes.append(Mistake(kind, f"{at}: {text}", [mend for mend in mends if mend]))

    def verify(self, kind: Kind, text: str) -> None:
        self.verified[text] = kind

    def leave(self, kind: Kind | None, text: str, more_may_tell: bool = False) -> None:
        """`kind` is None if most of the matter has been verified."""
        self.unverified[text] = kind
        self.wants_more |= more_may_tell

    def count(self, kind: Kind) -> int:
        return sum(mistake.kind == kind for mistake in self.mistakes)
