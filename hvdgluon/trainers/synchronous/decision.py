"""What the ranks decide from a step's headers.

These are pure functions. Every rank calls them with the same input, so all reach the same result.
"""

import functools
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from hvdgluon.comm.headers import Flag, Header, by_rank
from hvdgluon.errors import JobError

_IDLE = Flag.EMPTY | Flag.JOINED
_NOT_STEPPING = _IDLE | Flag.LAST_WINDOW
_IRREGULAR = Flag.NEW_LAYOUT | Flag.EMPTY | Flag.HAS_OLD_SUMS


class Decision(NamedTuple):
    call: str
    """One of "step", "flush" and "allreduce_grads"."""
    active: list[int]
    """The ranks that are not waiting in join(). The first is the leader."""
    flags: int
    """Those of any active rank."""
    settings_differ: bool
    needs_reports: bool
    """The ranks differ in what they have to contribute, so each must report it in full."""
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
    alike = len(active) == len(headers) and len({header.detail for header in headers}) == 1
    summed = alike and all(header.flags & Flag.SUMMED for header in headers)
    queued = alike and all(header.flags & Flag.QUEUED for header in headers)
    agreed = (summed or not flags & Flag.SUMMED) and (queued or not flags & Flag.QUEUED)
    regular = alike and agreed and not flags & _IRREGULAR
    return Decision(
        call=headers[active[0]].call,
        active=active,
        flags=flags,
        settings_differ=len({headers[rank].fingerprint for rank in active}) > 1,
        needs_reports=not regular,
        already_summed=regular and summed,
        is_queued=regular and queued,
    )


def asks_to_stop(headers: Sequence[Header]) -> bool:
    return any(header.flags & Flag.STOP for header in headers)


class Report(NamedTuple):
    """What one rank's gradient arrays hold."""

    fresh: Collection[int]
    """The parameters that its backward has reached."""
    unused_sums: Collection[int]
    """Those that hold the result of an allreduce_grads() that no update has used."""
    sum_checksums: Mapping[int, int]
    """For allreduce_grads(): of each gradient that holds an earlier call's result."""
    sample_count: float


class Gradients(NamedTuple):
    fresh: set[int]
    """The parameters that backward has reached on any rank."""
    to_update: set[int]
    equal_sums: set[int]
    """Those that hold one and the same earlier sum on all active ranks."""
    rewritten_sums: set[int]
    """Those that held one, until each rank wrote its own values there."""


def combine(reports: Sequence[Report], active: Sequence[int]) -> Gradients:
    fresh = {index for report in reports for index in report.fresh}
    unused_sums = {index for report in reports for index in report.unused_sums}
    checksums = [reports[rank].sum_checksums for rank in active]
    everywhere = set(checksums[0]).intersection(*checksums) - fresh
    equal = {index for index in everywhere if len({own[index] for own in checksums}) == 1}
    return Gradients(fresh, fresh | unused_sums, equal, everywhere - equal)


class Counting:
    """step() takes each rank's own samples."""

    def total(self, stepping: Mapping[int, float], waiting: Mapping[int, float]) -> float:
        """The global count. The `waiting` ranks may have seen only part of the window."""
        return sum(stepping.values()) + sum(waiting.values())

    def share(self, total: float, rank: int) -> float:
        """What a rank would have passed, had rank 0 seen all of `total`."""
        return 0.0 if rank else total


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


def total_samples(headers: Sequence[Header], counts: Sequence[float], counting: Counting) -> float:
    stepping: dict[int, float] = {}
    waiting: dict[int, float] = {}
    for rank, (header, count) in enumerate(zip(headers, counts, strict=True)):
        (waiting if header.flags & _NOT_STEPPING else stepping)[rank] = count
    return counting.total(stepping, waiting)
