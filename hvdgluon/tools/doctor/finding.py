"""The result of one check."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    name: str
    works: bool
    detail: str
    cure: str = ""
    essential: bool = False
