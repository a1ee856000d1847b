"""Moving batches, outputs and gradients between the ranks, and noticing ranks that have parted."""

import itertools
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from hvdgluon.comm.group import Group
from hvdgluon.errors import JobError, UsageError
from hvdgluon.storage import codec
from hvdgluon.tensors.arrays import classic
from hvdgluon.users_code import users_frame
from kvstore.native import as_ndarray

_LARGE = 1024  # values of an array that travels as floats, at half the cost of its bytes
_PROBES = 251  # a prime, so that the probed values do not all lie in one column
_ROUNDING = 1e-5  # hosts may round differently


class Packed(NamedTuple):
    tree: str
    arrays: dict[str, np.ndarray]


def pack(value: Any) -> Packed:
    arrays: dict[str, np.ndarray] = {}
    return Packed(json.dumps(codec.flatten(value, arrays)), arrays)


def probe(arrays: Sequence[NDArray]) -> list[NDArray]:
    """A few values of each array, for `gather` to compare."""
    with mx.autograd.pause():
        flat = [classic(a).reshape(-1) for a in arrays if a.stype == "default" and a.size]
        return [a.slice((0,), (a.size,), ((a.size // _PROBES) | 1,)) for a in flat]


class Exchange:
    def __init__(self, group: Group) -> None:
        self.group, self.rank, self.size = group, group.rank, group.size
        self._is_shared = group.is_in_shared_memory
        self._memory = np.zeros(0, np.float32)
        self._views: dict[tuple[int, tuple[int, ...]], NDArray] = {}
        group.operator_sums.is_used = group.operator_sums.keeps_contexts_apart = True

    def gather(self, own: Packed, what: str, equal: Sequence[Any] = ()) -> list[Any]:
        """Every rank's value. The arrays in `equal` must be the same on all, as must the line."""
        large = {n: a for n, a in own.arrays.items() if a.dtype == np.float32 and a.size >= _LARGE}
        small = {name: array for name, array in own.arrays.items() if name not in large}
        told = self._meet((own.tree, small, {n: a.shape for n, a in large.items()}), what, equal)
        shapes = [(r, name, shape) for r, one in enumerate(told) for name, shape in one[2].items()]
        ends = [0, *itertools.accumulate(math.prod(shape) for _, _, shape in shapes)]
        flat = self._buffer(ends[-1], what)
        for (rank, name, shape), span in zip(shapes, itertools.pairwise(ends), strict=True):
            place = told[rank][1][name] = flat[slice(*span)].reshape(shape)
            if rank == self.rank or not self._is_shared:
                place[...] = large[name] if rank == self.rank else 0
        if shapes:
            self._barrier(what) if self._is_shared else self.group.sum_in_place(flat, what)
        return [codec.unflatten(json.loads(tree), arrays) for tree, arrays, _ in told]

    def average(self, arrays: Sequence[NDArray], what: str, equal: Sequence[Any]) -> None:
        """Replace dense arrays with their means, which are summed in float32."""
        ends = [0, *itertools.accumulate(array.size for array in arrays)]
        length = ends[-1]
        self._meet(None, what, [*equal, np.array(divmod(length, 1000))])
        flat = self._buffer(length * self.size if self._is_shared else length, what)
        start = self.rank * length if self._is_shared else 0
        for array, at in zip(arrays, ends, strict=False):
            array.astype("float32", copy=False).copyto(self._view(start + at, array.shape))
        mx.nd.waitall()
        with np.errstate(all="ignore"):
            if self._is_shared:
                self._barrier(what)
                shard = slice(*(length * r // self.size for r in (self.rank, self.rank + 1)))
                total, *others = flat.reshape(self.size, length)[:, shard]
                for other in others:
                    total += other
                total /= self.size
                self._barrier(what)
            else:
                self.group.sum_in_place(flat[:length], what)
                flat[:length] /= self.size
        for array, at in zip(arrays, ends, strict=False):
            self._view(at, array.shape).astype(array.dtype, copy=False).copyto(array)
        mx.nd.waitall()

    def _meet(self, value: Any, what: str, equal: Sequence[Any]) -> list[Any]:
        frame = users_frame()
        line = frame.f_lineno if frame else 0
        probes = [np.asarray(a.asnumpy() if isinstance(a, NDArray) else a) for a in equal]
        self.group.finish_queued_work()
        try:
            lines, all_probes, values = zip(
                *self.group.allgather((line, probes, value), what), strict=True
            )
        except JobError as error:
            if "different collective calls" not in str(error):
                raise
            raise _parted("have taken different branches") from error
        if len(set(lines)) > 1:
            raise _parted(f"are at different lines ({', '.join(map(str, lines))})")
        if not all(_are_close(all_probes[0], others) for others in all_probes[1:]):
            raise _parted(f"hold different values for {what}")
        return list(values)

    def _buffer(self, length: int, what: str) -> np.ndarray:
        """All ranks have read it by now, since they have met again."""
        if length > len(self._memory):
            shared = self.group.sharing.allocate([length]) if self._is_shared else None
            self._is_shared = shared is not None
            self._memory, self._views = shared[0] if shared else np.zeros(length, np.float32), {}
        return self._memory[:length]

    def _view(self, start: int, shape: tuple[int, ...]) -> NDArray:
        if (start, shape) not in self._views:
            values = self._memory[start : start + math.prod(shape)]
            self._views[start, shape] = as_ndarray(values.reshape(shape))
        return self._views[start, shape]

    def _barrier(self, what: str) -> None:
        assert self.group.sharing.host_group
        with self.group.watchdog.during(what):
            self.group.sharing.host_group.barrier()


def _are_close(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> bool:
    if [a.shape for a in first] != [b.shape for b in second]:
        return False
    for a, b in zip(first, second, strict=True):
        if not np.array_equal(a, b):
            largest = np.abs(a[np.isfinite(a)]).max(initial=0)
            if a.dtype.kind != "f" or not np.allclose(a, b, 0, _ROUNDING * largest, True):
                return False
    return True


def _parted(how: str) -> UsageError:
    return UsageError(
        f"The ranks {how}. Each runs the whole script, so nothing up to this line may depend on "
        "the clock, the process id, os.urandom or files that differ between the hosts. Use fixed "
        "seeds, and count steps instead of seconds."
    )
