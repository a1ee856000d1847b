"""What a job records of its data loading. No loader and no trainer acts on it."""

import zlib
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

_COUNT_BITS = 4


class _LoadedSamples(NamedTuple):
    dataset_length: int
    batches: list[Sequence[Any]]


class LoadingLog:
    def __init__(self) -> None:
        self.seconds = 0.0
        """How long this process has waited for batches, for `trainer.stats`."""
        self.orders: set[int] = set()
        """A checksum for each split loop that has begun since the last collective call."""
        self.loops: deque[_LoadedSamples] = deque(maxlen=8)
        """Since the last step. GluonCV's COCO metrics need to know which images a rank saw."""

    def note_loop(self, dataset_length: int) -> list[Sequence[Any]]:
        """Returns a list for the indices of the loop's batches."""
        self.loops.append(_LoadedSamples(dataset_length, []))
        return self.loops[-1].batches

    def indices(self, count: int, dataset_lengths: Collection[int]) -> list[Any] | None:
        """Those of the latest loop that gave `count` samples of such a data set."""
        for length, batches in reversed(self.loops):
            if length in dataset_lengths and sum(map(len, batches)) == count:
                return [index for batch in batches for index in batch]
        return None if count else []

    def take_orders(self) -> int:
        """For a header: their checksum, with their number in its lowest bits."""
        orders, self.orders = sorted(self.orders), set()
        checksum = zlib.crc32(repr(orders).encode()) >> _COUNT_BITS << _COUNT_BITS
        return checksum + min(len(orders), (1 << _COUNT_BITS) - 1)


def orders_differ(checksums: Iterable[int]) -> bool:
    """A rank may run a loop alone, so only ranks that have begun as many loops are compared."""
    distinct = set(checksums)
    return len(distinct) > len({checksum % (1 << _COUNT_BITS) for checksum in distinct})
