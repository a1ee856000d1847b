"""Where the batch lies in a call's inputs and outputs."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from mxnet.ndarray import NDArray

from hvdgluon.tensors.arrays import classic


class Place(NamedTuple):
    """The output's `axis` holds the samples, perhaps flattened with something else."""

    axis: int
    order: Literal["alone", "first", "last"]
    """A time-major output that is flattened has its samples last."""

    def fold(self, shape: Sequence[int], rows: int) -> tuple[int, int, int] | None:
        """The shape with the samples in the middle. None if it does not fit."""
        if self.axis >= len(shape) or not math.prod(shape):
            return None
        each, rest = divmod(shape[self.axis], rows)
        if rest or (each > 1 and self.order == "alone"):
            return None
        outer = math.prod(shape[: self.axis]) * (each if self.order == "last" else 1)
        return outer, rows, math.prod(shape) // (outer * rows)


class Plan(NamedTuple):
    axes: tuple[int | None, ...]
    """By input array. None is one that all samples share."""
    places: tuple[Place | None, ...]
    """By output array. None is one that does not depend on the samples."""
    least_rows: int
    """2 for a net that squeezes the axis of a single sample away."""


class Nest:
    """The arrays in nested lists, tuples and dicts, and all the rest."""

    def __init__(self, value: Any) -> None:
        self.arrays: list[NDArray] = []
        self._skeleton = _map(value, self._take)

    @property
    def form(self) -> str:
        """Equal for values that differ only in their arrays."""
        return repr(_map(self._skeleton, _describe))

    def with_arrays(self, arrays: Sequence[NDArray]) -> Any:
        rest: Iterator[NDArray] = iter(arrays)
        return _map(self._skeleton, lambda leaf: next(rest) if leaf is NDArray else leaf)

    def _take(self, leaf: Any) -> Any:
        if not isinstance(leaf, NDArray):
            return leaf
        self.arrays.append(leaf)
        return NDArray


def cut(array: NDArray, axis: int | None, rows: slice) -> NDArray:
    if axis is None:
        return array
    return like(array, classic(array).slice_axis(axis, rows.start, rows.stop))


def like(model: NDArray, array: NDArray) -> NDArray:
    """`array` as one of `mx.np`, if the model is."""
    return array if type(model) == NDArray else array.as_np_ndarray()  # noqa: E721 (see edits.py)


def _map(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {key: _map(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map(item, change) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(_map(item, change) for item in value)
    return change(value)


def _describe(leaf: Any) -> Any:
    return leaf if leaf is None or isinstance(leaf, int | float | str) else type(leaf).__name__
