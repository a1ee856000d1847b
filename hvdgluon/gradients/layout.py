"""Where each parameter's gradient lies in one flat float32 buffer."""

import itertools
import math
import mmap
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

_PIECE = 1 << 13
_ALIGNMENT = 16  # values in a cache line; oneDNN is faster on aligned arrays


class Spec(NamedTuple):
    number: int
    """The optimizer's index for the parameter."""
    shape: tuple[int, ...]
    dtype: str
    sparse: bool
    on_one_cpu: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_plain(self) -> bool:
        """Its gradient is one array that can be copied byte for byte."""
        return self.on_one_cpu and self.dtype == "float32" and not self.sparse


class Slot(NamedTuple):
    spec: Spec
    start: int
    stop: int

    def values(self, flat: np.ndarray) -> np.ndarray:
        return flat[self.start : self.stop].reshape(self.spec.shape)

    def row_marks(self, flat: np.ndarray) -> np.ndarray:
        """Non-zero for each row that a sparse gradient holds: lazy optimizers skip the others."""
        return flat[self.stop : self.end]

    @property
    def span(self) -> slice:
        """The values and the row marks."""
        return slice(self.start, self.end)

    @property
    def end(self) -> int:
        return self.stop + (self.spec.shape[0] if self.spec.sparse else 0)


class Layout:
    def __init__(self, specs: Iterable[Spec]) -> None:
        self.slots: dict[int, Slot] = {}
        self.length = 0
        for spec in specs:
            self.slots[spec.number] = slot = Slot(spec, self.length, self.length + spec.size)
            self.length = aligned(slot.end)

    @property
    def specs(self) -> list[Spec]:
        return [slot.spec for slot in self.slots.values()]

    @property
    def is_dense_float32(self) -> bool:
        return all(spec.dtype == "float32" and not spec.sparse for spec in self.specs)

    def buckets(self, limit: int) -> list[tuple[int, int]]:
        """Equal ranges of at most `limit` values."""
        count = -(-self.length // limit)
        edges = [self.length * i // count for i in range(count)]
        return list(itertools.pairwise([*edges, self.length]))

    def pieces(self) -> list[tuple[int, int, int]]:
        """Each parameter's values in ranges that fit the CPU's cache: (number, start, stop)."""
        return [
            (number, start, min(start + _PIECE, slot.stop))
            for number, slot in self.slots.items()
            for start in range(slot.start, slot.stop, _PIECE)
        ]

    def runs(self, numbers: Collection[int]) -> list[tuple[int, int]]:
        """The fewest ranges that cover these parameters' values, and otherwise only padding."""
        runs: list[tuple[int, int]] = []
        follows = False
        for number, slot in self.slots.items():
            if number in numbers:
                runs.append((runs.pop()[0] if follows else slot.start, slot.stop))
            follows = number in numbers and not slot.spec.sparse
        return runs


def aligned(length: int) -> int:
    return -(-length // _ALIGNMENT) * _ALIGNMENT


def allocate(length: int) -> np.ndarray:
    """Zeros that start on a page, and take memory only once they are written."""
    memory = mmap.mmap(-1, 4 * max(length, 1), flags=mmap.MAP_PRIVATE)
    return np.frombuffer(memory, np.float32)[:length]
