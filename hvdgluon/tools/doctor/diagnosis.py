"""The result of one check."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Diagnosis:
    name: str
    works: bool
    detail: str
    cure: str = ""
    essential: bool = False
