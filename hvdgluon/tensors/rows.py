"""Gradients outside the flat float32 buffer, kept as their rows: sparse ones, and float64 ones.

Nothing here costs more for a larger sparse table.
"""

import math
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from hvdgluon.tensors import parameters as internals
from hvdgluon.tensors.arrays import classic
from hvdgluon.tensors.holds import watch
from hvdgluon.tensors.layout import TensorSpec
from kvstore.native import allocate_rows, as_numpy, row_sparse


class Rows(NamedTuple):
    ids: np.ndarray
    """Ascending and distinct."""
    values: np.ndarray


def read_rows(array: NDArray) -> Rows:
    if array.stype == "default":
        return Rows(np.arange(len(array)), array.asnumpy())
    ids = array.indices.asnumpy()
    shape = (len(ids), *array.shape[1:])
    if not len(ids):
        return Rows(ids, np.zeros(shape, array.dtype))
    if array.context.device_type != "cpu":
        return Rows(ids, array.data.asnumpy())
    return Rows(ids, as_numpy(array, math.prod(shape)).reshape(shape).copy())


def add_rows(parts: Sequence[Rows]) -> Rows:
    """A row whose gradient is zero stays, because a lazy optimizer still decays it."""
    ids, places = np.unique(np.concatenate([part.ids for part in parts]), return_inverse=True)
    values = np.zeros((len(ids), *parts[0].values.shape[1:]), parts[0].values.dtype)
    np.add.at(values, places, np.concatenate([part.values for part in parts]))
    return Rows(ids, values)


class SparseGradients:
    """The part of a gradient buffer that has no segments: first this rank's own, then the sums.

    Each stays on its device until something asks for its `rows`.
    """

    def __init__(self, parameters: Sequence[Parameter], specs: Mapping[int, TensorSpec]) -> None:
        self.specs = specs
        self._parameters = parameters
        self._held: dict[int, NDArray | Rows] = {}

    def stage(self, summed: Collection[int]) -> None:
        for index in self.specs:
            parameter = self._parameters[index]
            if not internals.gradient_arrays(parameter):
                self.zero(index)
            elif index in summed:
                self._held[index] = classic(parameter.list_grad()[0])
            else:
                first, *others = map(classic, internals.written_gradients(parameter))
                self._held[index] = sum((g.as_in_context(first.context) for g in others), first)

    def queue_copy(self, summed: Collection[int]) -> "SparseGradients":
        """Staged, for a thread that reads it while the script goes on."""
        copy = SparseGradients(self._parameters, self.specs)
        copy.stage(summed)
        for index, held in copy._held.items():
            copy._held[index] = held if isinstance(held, Rows) else held.copyto(mx.cpu())
        return copy

    def wait_for_copy(self) -> bool:
        """False, with zeros in its place, if an operator has failed. The script gets that error."""
        arrays = [held for held in self._held.values() if not isinstance(held, Rows)]
        if not arrays or watch(arrays).wait():
            return True
        for index in self.specs:
            self.zero(index)
        return False

    def reserve(self, param_indices: Collection[int]) -> dict[int, NDArray]:
        """Arrays that operators may be queued on, and that a thread will overwrite first."""
        places = {
            index: allocate_rows(1, spec.shape, spec.dtype)
            if spec.sparse
            else mx.nd.empty(spec.shape, mx.cpu(), spec.dtype)
            for index, spec in self.specs.items()
            if index in param_indices
        }
        self._held |= places
        return places

    def is_of_table(self, index: int) -> bool:
        """Whether the weight is sparse too."""
        return (
            index in self.specs and internals.storage_types(self._parameters[index])[0] != "default"
        )

    def rows(self, index: int) -> Rows:
        if not isinstance(held := self._held[index], Rows):
            self._held[index] = held = read_rows(held)
        return held

    def array(self, index: int, ctx: mx.Context, factor: float = 1) -> NDArray:
        """A new one, which an optimizer may overwrite."""
        if factor == 1 and not isinstance(held := self._held[index], Rows):
            return held.copyto(ctx)
        spec, (ids, values) = self.specs[index], self.rows(index)
        with np.errstate(all="ignore"):
            values = values * values.dtype.type(factor)
        if spec.sparse:
            return row_sparse(ids, values, spec.shape).as_in_context(ctx)
        whole = np.zeros(spec.shape, spec.dtype)
        whole[ids] = values
        return mx.nd.array(whole, ctx, spec.dtype)

    def put(self, index: int, rows: Rows) -> None:
        with np.errstate(over="ignore"):  # too large for float16: the step reports it
            values = rows.values.astype(self.specs[index].dtype, copy=False)
        self._held[index] = Rows(rows.ids, values)

    def zero(self, index: int) -> None:
        self.put(index, Rows(np.zeros(0, np.int64), np.zeros((0, *self.specs[index].shape[1:]))))

    def squared_norm(self, param_indices: Collection[int]) -> float:
        total = 0.0
        for index in (index for index in self.specs if index in param_indices):
            held = self._held[index]
            if isinstance(held, Rows) or held.context.device_type == "cpu":
                total += float(np.square(self.rows(index).values, dtype=np.float64).sum())
            else:
                total += mx.nd.norm(held.astype("float32", copy=False)).asnumpy().item() ** 2
        return total

    def checksum(self, so_far: int) -> int:
        for part in (part for index in self.specs for part in self.rows(index)):
            so_far = zlib.crc32(part.tobytes(), so_far)
        return so_far
