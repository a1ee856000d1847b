"""Where each parameter's gradient lies in one flat float32 buffer."""

import math
import mmap
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

_PIECE = 1 << 13
_MOST_BUCKETS = 48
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


class Bucket(NamedTuple):
    """Neighbouring whole parameters, which are waited for and updated together."""

    start: int
    stop: int
    param_indices: tuple[int, ...]


class Message(NamedTuple):
    """A range of one bucket that the engine sums in one call."""

    bucket: int
    start: int
    stop: int


class Layout:
    def __init__(
        self, specs: Iterable[TensorSpec], message_size: int | None = None, rows_apart: bool = False
    ) -> None:
        """With `rows_apart`, sparse and float64 gradients get no segment, and travel as rows."""
        self.specs = list(specs)
        self.segments: dict[int, Segment] = {}
        self.sparse: dict[int, TensorSpec] = {}
        self.length = 0
        for spec in self.specs:
            if rows_apart and (spec.sparse or spec.dtype == "float64"):
                self.sparse[spec.param_index] = spec
                continue
            self.segments[spec.param_index] = segment = Segment(
                spec, self.length, self.length + spec.size
            )
            self.length = aligned(segment.end)
        self.spec_by_index = {spec.param_index: spec for spec in self.specs}
        self._message_size = message_size or max(self.length, 1)

    @property
    def is_dense_float32(self) -> bool:
        """Gradients that travel as rows may be sparse."""
        has_row_marks = any(segment.spec.sparse for segment in self.segments.values())
        return all(spec.dtype == "float32" for spec in self.specs) and not has_row_marks

    def holds(self, index: int, parameter: Any) -> bool:
        """Whether the parameter's gradient, as it is now, has its place."""
        return self.spec_by_index.get(index) == spec_of(index, parameter)

    def byte_offsets(self, param_count: int) -> np.ndarray:
        """By parameter index, where its values start."""
        offsets = np.zeros(param_count, np.int64)
        for index, segment in self.segments.items():
            offsets[index] = 4 * segment.start
        return offsets

    @cached_property
    def buckets(self) -> list[Bucket]:
        least = max(self._message_size // 2, self.length // _MOST_BUCKETS)
        buckets: list[Bucket] = []
        for index, segment in self.segments.items():
            start, indices = segment.start, (index,)
            if buckets and buckets[-1].stop - buckets[-1].start < least:
                start, _, earlier = buckets.pop()
                indices = (*earlier, index)  # type: ignore[assignment]
            buckets.append(Bucket(start, aligned(segment.end), indices))
        return buckets

    @cached_property
    def messages(self) -> list[Message]:
        """Each bucket in equal parts, of about the size that was asked for."""
        messages = []
        for number, (start, stop, _) in enumerate(self.buckets):
            count = max(1, round((stop - start) / self._message_size))
            edges = [start + (stop - start) * i // count for i in range(count + 1)]
            messages += [Message(number, *edges[i : i + 2]) for i in range(count)]
        return messages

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
