"""Where each parameter's gradient lies in one flat float32 buffer."""

import itertools
import math
import mmap
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

_PIECE = 1 << 13
_ALIGNMENT = 16  # values in a cache line; oneDNN is faster on aligned arrays


class TensorSpec(NamedTuple):
    param_index: int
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


def spec_of(index: int, parameter: Any) -> TensorSpec:
    gradient, *others = parameter.list_grad()
    on_one_cpu = not others and gradient.context.device_type == "cpu"
    dtype = np.dtype(gradient.dtype).name
    return TensorSpec(index, tuple(gradient.shape), dtype, gradient.stype != "default", on_one_cpu)


class Segment(NamedTuple):
    """One parameter's part of the buffer."""

    spec: TensorSpec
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
    def __init__(self, specs: Iterable[TensorSpec]) -> None:
        self.segments: dict[int, Segment] = {}
        self.length = 0
        for spec in specs:
            self.segments[spec.param_index] = segment = Segment(
                spec, self.length, self.length + spec.size
            )
            self.length = aligned(segment.end)

    @property
    def specs(self) -> list[TensorSpec]:
        return [segment.spec for segment in self.segments.values()]

    @property
    def is_dense_float32(self) -> bool:
        return all(spec.dtype == "float32" and not spec.sparse for spec in self.specs)

    def holds(self, index: int, parameter: Any) -> bool:
        """Whether the parameter's gradient, as it is now, has a segment."""
        return index in self.segments and self.segments[index].spec == spec_of(index, parameter)

    def byte_offsets(self, param_count: int) -> np.ndarray:
        """By parameter index, where its values start."""
        offsets = np.zeros(param_count, np.int64)
        for index, segment in self.segments.items():
            offsets[index] = 4 * segment.start
        return offsets

    def buckets(self, limit: int) -> list[tuple[int, int]]:
        """Equal ranges of at most `limit` values."""
        count = -(-self.length // limit)
        edges = [self.length * i // count for i in range(count)]
        return list(itertools.pairwise([*edges, self.length]))

    def pieces(self) -> list[tuple[int, int, int]]:
        """Each parameter's values in ranges that fit the CPU's cache: (index, start, stop)."""
        return [
            (index, start, min(start + _PIECE, segment.stop))
            for index, segment in self.segments.items()
            for start in range(segment.start, segment.stop, _PIECE)
        ]

    def runs(self, param_indices: Collection[int]) -> list[tuple[int, int]]:
        """The fewest ranges that cover these parameters' values, and otherwise only padding."""
        runs: list[tuple[int, int]] = []
        follows = False
        for index, segment in self.segments.items():
            if index in param_indices:
                runs.append((runs.pop()[0] if follows else segment.start, segment.stop))
            follows = index in param_indices and not segment.spec.sparse
        return runs


def aligned(length: int) -> int:
    return -(-length // _ALIGNMENT) * _ALIGNMENT


def allocate(length: int) -> np.ndarray:
    """Zeros that start on a page, and take memory only once they are written."""
    memory = mmap.mmap(-1, 4 * max(length, 1), flags=mmap.MAP_PRIVATE)
    return np.frombuffer(memory, np.float32)[:length]
