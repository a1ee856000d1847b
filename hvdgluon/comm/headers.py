"""The header: a small message of fixed size, with which every collective call begins.

Each rank learns which call all the others have entered, so a disagreement is an error and not a
hang. A step's header also carries the sample count and the flags that the ranks decide from.
"""

import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from hvdgluon.comm.backends.base import Backend
from hvdgluon.tensors.holds import watch

_FORMAT = struct.Struct("<28sIIIdQII")
HEADER_BYTES = _FORMAT.size
_MOST_VALUES = 1 << 14  # every later header is that long, and more costs more than a round trip


class Flag:
    """Plain integers: the operators of enum.IntFlag are slow, and a step uses dozens."""

    NONE = 0
    JOINED = 1 << 0
    """The rank has run out of data inside join(), and follows the others' trainer calls."""
    FOLLOWABLE = 1 << 1
    """A trainer call that joined ranks can follow."""
    SENT = 1 << 2
    """The gradients, or the values of a batch norm, are on their way already."""
    SUMMED = 1 << 3
    """The gradients are the global sum already, after allreduce_grads()."""
    HAS_OLD_SUMS = 1 << 4
    """Some gradients still hold the result of an earlier allreduce_grads()."""
    EMPTY = 1 << 5
    """There has been no batch since the last update."""
    LAST_WINDOW = 1 << 6
    """flush() inside join(): this rank may have had fewer batches than the others."""
    NEW_LAYOUT = 1 << 7
    """The parameters no longer fit the flat buffer, or have not been compared yet."""
    IGNORE_STALE = 1 << 8
    NOT_FINITE = 1 << 9
    EDITED_WEIGHTS = 1 << 10
    """The weights differ from those that the servers hold."""
    STOP = 1 << 11
    """The rank has been sent SIGTERM."""
    QUEUED = 1 << 12
    """The rank has not waited for backward, and wants to finish the step in the background."""
    WANTS_OVERLAP = 1 << 13
    """By its recent times, the rank would gain if the next step were queued."""
    SENT_STATISTICS = 1 << 14
    """The running statistics of batch norm are on their way already."""
    IN_FLIGHT = SENT | SENT_STATISTICS
    COMPARE_WEIGHTS = 1 << 15
    """The script has written to a weight, perhaps on this rank alone."""
    FAILED = 1 << 16
    """What follows is an error's message, in place of a value."""
    FLOAT64 = 1 << 17
    """The type of the values that follow."""
    KEEPS_SUM = 1 << 18
    """The script reads the gradients after the step."""
    STOCK = 1 << 19
    """On a step: that of a stock script. On any other call: the rank could follow such a step."""


class Header(NamedTuple):
    call: str
    subject: int = 0
    """Which trainer, or which root."""
    flags: int = Flag.NONE
    fingerprint: int = 0
    """A checksum of the optimizer's settings."""
    sample_count: float = 0.0
    detail: int = 0
    """A checksum that says which gradients are new, or the length of what follows."""
    row_count: int = 0
    """The rows in its sparse gradients."""
    data_order: int = 0
    """A checksum of the loops that its loaders have begun since the last call."""

    def pack(self) -> bytes:
        return _FORMAT.pack(self.call.encode(), *self[1:])


def unpack(rows: bytes) -> list[Header]:
    return [Header(call.rstrip(b"\0").decode(), *rest) for call, *rest in _FORMAT.iter_unpack(rows)]


class HeaderExchange(Protocol):
    room: int
    """The float32 values that can travel with a header."""

    def exchange(self, header: Header, values: np.ndarray | None = None) -> list[Header]:
        """Every rank's header, in rank order."""

    def read_sum(self, ranks: Sequence[int], values: np.ndarray) -> None:
        """Into `values`: the sum of what these ranks have sent with the last headers."""

    def make_room(self, length: int) -> None:
        """For that many values, if it is worth it. All ranks call it together."""


class EngineExchange:
    """An allgather made of a sum: each rank fills its own row, 16 bits to a float32."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._open(0)

    def exchange(self, header: Header, values: np.ndarray | None = None) -> list[Header]:
        self._channel.values[:] = 0
        self._rows[self._backend.rank] = np.frombuffer(header.pack(), np.uint16)
        if values is not None:
            self._values[: len(values)] = values
        self._channel.start()
        if header.flags & Flag.QUEUED:  # MXNet's own wait would queue behind the forward pass
            watch(self._channel.arrays).wait()
        self._channel.wait()
        return unpack(self._rows.astype(np.uint16).tobytes())

    def read_sum(self, ranks: Sequence[int], values: np.ndarray) -> None:
        values[:] = self._values[: len(values)]

    def make_room(self, length: int) -> None:
        if self.room < length <= _MOST_VALUES:
            self._open(length)

    def _open(self, room: int) -> None:
        size = self._backend.size
        message = np.zeros(room + size * HEADER_BYTES // 2, np.float32)
        self._channel = self._backend.open_small(message)
        self.room, self._values, self._rows = room, message[:room], message[room:].reshape(size, -1)


class SoloExchange:
    room = 0

    def exchange(self, header: Header, values: np.ndarray | None = None) -> list[Header]:
        return [header]

    def read_sum(self, ranks: Sequence[int], values: np.ndarray) -> None:
        """They are the sum."""

    def make_room(self, length: int) -> None:
        """Nothing travels."""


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
