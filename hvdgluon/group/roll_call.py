"""The small fixed-size message with which every collective call begins.

Each rank learns what all the others have entered, so a disagreement is an error and not a hang.
A step's roll call travels beside its gradients, and carries the sample count and the flags.
"""

import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from hvdgluon.backends.base import Backend

_FORMAT = struct.Struct("<28sIIIdQ")
ENTRY_BYTES = _FORMAT.size

JOINED = 1 << 0
"""Out of data and waiting in join(): follows whichever trainer call the others make."""
FOLLOWABLE = 1 << 1
"""A trainer call that joined ranks can follow."""
SENT = 1 << 2
"""The gradients are on their way already."""
EMPTY = 1 << 3
"""No batch since the last update."""
NEW_LAYOUT = 1 << 4
IGNORE_STALE = 1 << 5
NOT_FINITE = 1 << 6
EDITED_WEIGHTS = 1 << 7
LAST_WINDOW = 1 << 9
"""flush() inside join(): this rank may have had fewer batches than the others."""
STOP = 1 << 8


class Entry(NamedTuple):
    call: str
    subject: int = 0
    """Which trainer, or which root."""
    flags: int = 0
    fingerprint: int = 0
    weight: float = 0.0
    detail: int = 0

    def pack(self) -> bytes:
        return _FORMAT.pack(self.call.encode(), *self[1:])


def unpack(rows: bytes) -> list[Entry]:
    return [Entry(call.rstrip(b"\0").decode(), *rest) for call, *rest in _FORMAT.iter_unpack(rows)]


class RollCall(Protocol):
    def exchange(self, entry: Entry) -> list[Entry]:
        """Every rank's entry, in rank order."""


class EngineRollCall:
    """An allgather made of a sum: each rank fills its own row, 16 bits to a float32."""

    def __init__(self, backend: Backend) -> None:
        self._rank = backend.rank
        self._rows = np.zeros((backend.size, ENTRY_BYTES // 2), np.float32)
        self._channel = backend.open_small(self._rows.reshape(-1))

    def exchange(self, entry: Entry) -> list[Entry]:
        self._rows[:] = 0
        self._rows[self._rank] = np.frombuffer(entry.pack(), np.uint16)
        self._channel.start()
        self._channel.wait()
        return unpack(self._rows.astype(np.uint16).tobytes())


class SoloRollCall:
    def exchange(self, entry: Entry) -> list[Entry]:
        return [entry]


def name_ranks(ranks: Iterable[int]) -> str:
    listed = list(ranks)
    return f"rank{'s' if len(listed) > 1 else ''} {', '.join(map(str, listed))}"


def by_rank(values: Mapping[int, object]) -> str:
    """Such as "rank 0: 2, rank 1: 6". In a large job, ranks that agree are named together."""
    if len(values) <= 4:
        return ", ".join(f"rank {rank}: {value}" for rank, value in values.items())
    holders = defaultdict(list)
    for rank, value in values.items():
        holders[str(value)].append(rank)
    return "; ".join(f"{name_ranks(ranks)}: {value}" for value, ranks in holders.items())
