"""What a check found."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

FORMAT = 2

Kind = Literal[
    "step-size",
    "same-data",
    "same-noise",
    "replicas-differ",
    "ignored-setting",
    "uneven-epochs",
    "unused-data",
    "schedule",
]


@dataclass(frozen=True)
class Finding:
    kind: Kind
    message: str


@dataclass
class Outcome:
    step_scale: float | None = None
    """The size of the job's update over the right one's, at two ranks."""
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    """Why the script did not run to the end of the check."""
    distance: float | None = None
    """Of a single-process script's weights from the job's, over the distance that they moved."""
    verified: list[str] = field(default_factory=list)
    unverified: list[str] = field(default_factory=list)
    patch: str | None = None
    """The mends that held, as a unified diff with a character for each byte."""

    def as_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    def paragraphs(self) -> list[str]:
        """A summary, and then the details."""
        if count := len(self.findings):
            summary = f"The check found {count} mistake{'s' * (count > 1)}."
        elif self.error:
            summary = "The check could not be completed."
        elif self.distance is not None:
            summary = (
                "The script is written for one process. Two workers end "
                f"{self.distance:.1e} from its weights, as a share of the distance they moved."
            )
        elif self.unverified or self.step_scale is None:
            summary = "The check found no mistake, but could not verify everything."
        else:
            summary = "The check found no mistake."
        findings = [f"[{finding.kind}] {finding.message}" for finding in self.findings]
        lists = [
            "\n  - ".join([heading, *items])
            for heading, items in (("Verified:", self.verified), ("Not verified:", self.unverified))
            if items
        ]
        return [summary, *findings, *lists, *self.notes, *filter(None, [self.error])]
