"""The compiled kernel's functions, over tables of pieces."""

import ctypes
import functools
import itertools
import os
import warnings
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from hvdgluon.cores import usable_cores
from hvdgluon.errors import HvdgluonError
from hvdgluon.tensors.kernel_build import load_kernel
from hvdgluon.tensors.layout import Layout

_ID, _PARAM_INDEX, _START, _OFFSET, _LENGTH = range(5)
_VALUES_WORTH_A_THREAD = 1 << 19


class Rule(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_int32),
        *(
            (name, ctypes.c_float)
            for name in ("scale", "clip", "decay1", "decay2", "epsilon", "clip_weights")
        ),
    )


@functools.cache
def library() -> ctypes.CDLL | None:
    """None, after one warning, where it cannot be built. HVDGLUON_FUSED=0 turns it off."""
    if os.environ.get("HVDGLUON_FUSED") == "0":
        return None
    try:
        kernel = load_kernel()
    except HvdgluonError as error:
        warnings.warn(f"Updates take the slower plain path. {error}", RuntimeWarning, stacklevel=2)
        return None
    address, count = ctypes.c_void_p, ctypes.c_int64
    kernel.add_up.argtypes = [address, count, address, count, address, address]
    kernel.update.argtypes = [address, count, ctypes.POINTER(Rule), *[address] * 5, count]
    rule, real = ctypes.POINTER(Rule), ctypes.c_float
    kernel.update_rows.argtypes = [address, count, count, rule, real, real, *[address] * 3]
    kernel.collect.argtypes = [address, count, address, address]
    kernel.differs.argtypes = kernel.collect.argtypes
    kernel.call_each.argtypes = [address, address, count, address, count]
    kernel.reorder_each.argtypes = [address, address, count]
    kernel.copy_arrays.argtypes = [address, address, address, count]
    return kernel


def required() -> ctypes.CDLL:
    """For code that runs only where the ranks have found the kernel."""
    if (kernel := library()) is None:
        raise HvdgluonError("The fused update is not available here. Install g++ on every host.")
    return kernel


def addresses(arrays: Sequence[np.ndarray], length: int = 0) -> ctypes.Array:
    return (ctypes.c_void_p * max(length, len(arrays)))(*(array.ctypes.data for array in arrays))


class Pieces:
    """Some of a layout's pieces, ready for the kernel. Their `id` is their place among all."""

    def __init__(self, table: np.ndarray) -> None:
        self.table = np.ascontiguousarray(table, np.int64).reshape(-1, 5)
        threads = min(_threads(), int(self.table[:, _LENGTH].sum()) // _VALUES_WORTH_A_THREAD)
        parts = _split(self.table, max(threads, 1))
        self._parts = [(part.ctypes.data, len(part)) for part in parts]

    @classmethod
    def of(cls, layout: Layout) -> "Pieces":
        rows = [
            (piece_id, index, start, start - layout.segments[index].start, stop - start)
            for piece_id, (index, start, stop) in enumerate(layout.pieces())
        ]
        return cls(np.array(rows))

    def within(self, start: int, stop: int) -> "Pieces":
        """What lies in this range of the layout."""
        table = self.table.copy()
        ends = np.minimum(table[:, _START] + table[:, _LENGTH], stop)
        cut = np.maximum(start - table[:, _START], 0)
        table[:, _START] += cut
        table[:, _OFFSET] += cut
        table[:, _LENGTH] = ends - table[:, _START]
        return Pieces(table[table[:, _LENGTH] > 0])

    def only(self, param_indices: Collection[int]) -> "Pieces":
        return Pieces(self.table[np.isin(self.table[:, _PARAM_INDEX], list(param_indices))])

    def shard(self, rank: int, size: int) -> tuple["Pieces", "Pieces"]:
        """One rank's share, and the rest."""
        parts = _split(self.table, size)
        rest = [self.table[:0], *parts[:rank], *parts[rank + 1 :]]
        return Pieces(parts[rank]), Pieces(np.concatenate(rest))

    @property
    def ids(self) -> np.ndarray:
        return self.table[:, _ID]

    def run(self, function: Any, *arguments: Any) -> list[int]:
        if len(self._parts) == 1:
            return [function(*self._parts[0], *arguments)]
        futures = []
        with suppress(RuntimeError):  # the pool takes no more work once the script has ended
            for part in self._parts[1:]:
                futures.append(_pool().submit(function, *part, *arguments))
        own = [self._parts[0], *self._parts[1 + len(futures) :]]
        return [function(*part, *arguments) for part in own] + [f.result() for f in futures]


def _split(table: np.ndarray, count: int) -> list[np.ndarray]:
    """Consecutive parts with about equal numbers of values."""
    lengths = table[:, _LENGTH]
    middles = np.cumsum(lengths) - lengths / 2
    edges = np.searchsorted(middles, lengths.sum() * np.arange(count + 1) / count)
    return [table[start:stop] for start, stop in itertools.pairwise(edges)]


@functools.cache
def _threads() -> int:
    """As many as MXNet's own update would use."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() else max(1, usable_cores() // 2)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_threads(), thread_name_prefix="hvdgluon-update")
