"""What the ranks decide from a step's headers.

These are pure functions. Every rank calls them with the same input, so all reach the same result.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hvdgluon.comm.headers import Flag, Header, by_rank
from hvdgluon.errors import JobError

_IDLE = Flag.EMPTY | Flag.JOINED
_NOT_STEPPING = _IDLE | Flag.LAST_WINDOW
_MUST_AGREE = Flag.JOINED | Flag.SUMMED | Flag.QUEUED
_UNEVEN = Flag.NEW_LAYOUT | Flag.EMPTY | Flag.HAS_OLD_SUMS | Flag.COMPARE_WEIGHTS


class Decision(NamedTuple):
    call: str
    """One of "step", "flush" and "allreduce_grads"."""
    active: list[int]
    """The ranks that are not waiting in join(). The first is the leader."""
    flags: int
    """Those of any active rank."""
    sample_counts: Sequence[float]
    row_counts: Sequence[int]
    is_uneven: bool
    """The ranks differ in their settings or in what they contribute, so the headers do not do."""
    already_summed: bool
    """Every rank holds the same global sum, so nothing has to travel."""
    is_queued: bool
    """All ranks finish the step in the background."""


def decide(headers: Sequence[Header]) -> Decision | None:
    """None if no rank has anything to apply."""
    if all(header.flags & _IDLE for header in headers):
        return None
    active = [rank for rank, header in enumerate(headers) if not header.flags & Flag.JOINED]
    flags = functools.reduce(operator.or_, (headers[rank].flags for rank in active))
    offers = {(own.fingerprint, own.detail, own.flags & _MUST_AGREE) for own in headers}
    is_even = len(offers) == 1 and not flags & _UNEVEN
    return Decision(
        call=headers[active[0]].call,
        active=active,
        flags=flags,
        sample_counts=[header.sample_count for header in headers],
        row_counts=[header.row_count for header in headers],
        is_uneven=not is_even,
        already_summed=is_even and bool(flags & Flag.SUMMED),
        is_queued=is_even and bool(flags & Flag.QUEUED),
    )


class Counting:
    """step() takes each rank's own samples."""

    def total(self, stepping: Mapping[int, float], waiting: Mapping[int, float]) -> float:
        """The global count. The `waiting` ranks may have seen only part of the window."""
        return sum(stepping.values()) + sum(waiting.values())

    def share(self, total: float, rank: int) -> float:
        """What a rank would have passed, had rank 0 seen all of `total`."""
        return 0.0 if rank else total

    def ranks_in_total(self, ranks: int) -> int:
        """By what a stock trainer multiplies one rank's count."""
        return ranks


class CountingTotals(Counting):
    """step() takes the samples of all ranks."""

    def total(self, stepping: Mapping[int, float], waiting: Mapping[int, float]) -> float:
        if len(set(stepping.values())) > 1:
            shown = by_rank({rank: f"{count:.10g}" for rank, count in stepping.items()})
            raise JobError(
                "KVStoreTrainer.step() takes the total batch over all workers, but the workers "
                f"passed different values: {shown}. Pass the total ({sum(stepping.values()):.10g}) "
                "everywhere, or use hvdgluon.Trainer, whose step() takes each rank's own count."
            )
        return max((stepping or waiting).values())

    def share(self, total: float, rank: int) -> float:
        return total

    def ranks_in_total(self, ranks: int) -> int:
        return 1


def total_samples(headers: Sequence[Header], counts: Sequence[float], counting: Counting) -> float:
    stepping: dict[int, float] = {}
    waiting: dict[int, float] = {}
    for rank, (header, count) in enumerate(zip(headers, counts, strict=True)):
        (waiting if header.flags & _NOT_STEPPING else stepping)[rank] = count
    return counting.total(stepping, waiting)
