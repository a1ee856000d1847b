"""Sparse gradients, kept as their rows. Nothing here costs more for a larger table."""

import functools
import operator
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from hvdgluon.tensors import parameters as internals
from hvdgluon.tensors.layout import TensorSpec


class Rows(NamedTuple):
    ids: np.ndarray
    """Ascending and distinct."""
    values: np.ndarray


def read_rows(array: NDArray) -> Rows:
    ids = array.indices.asnumpy()
    values = array.data.asnumpy() if len(ids) else np.zeros((0, *array.shape[1:]), array.dtype)
    return Rows(ids, values)


def sparse_array(rows: Rows, shape: Sequence[int], dtype: str, ctx: mx.Context) -> NDArray:
    if not len(rows.ids):
        return mx.nd.sparse.zeros("row_sparse", tuple(shape), ctx, dtype)
    with np.errstate(over="ignore"):  # too large for float16: the step reports it
        values = rows.values.astype(dtype, copy=False)
    return mx.nd.sparse.row_sparse_array((values, rows.ids), tuple(shape), ctx, dtype)


def squared_norm_of_rows(arrays: Mapping[int, NDArray], param_indices: Collection[int]) -> float:
    chosen = [array for index, array in arrays.items() if index in param_indices]
    norms = [mx.nd.norm(array.astype("float32", copy=False)) for array in chosen]
    return sum(norm.asnumpy().item() ** 2 for norm in norms)


class SparseGradients:
    """The part of a gradient buffer that has no segments."""

    def __init__(self, parameters: Sequence[Parameter], specs: Mapping[int, TensorSpec]) -> None:
        self.specs = specs
        self.arrays: dict[int, NDArray] = {}
        """This rank's gradients after `stage`, and later the sums."""
        self._parameters = parameters

    def stage(self, summed: Collection[int]) -> None:
        for index in self.specs:
            parameter = self._parameters[index]
            if not internals.gradient_arrays(parameter):
                self.zero(index)
                continue
            first, *others = (
                parameter.list_grad()[:1]
                if index in summed
                else internals.written_gradients(parameter)
            )
            parts = [first.copy(), *(other.as_in_context(first.context) for other in others)]
            self.arrays[index] = functools.reduce(operator.add, parts)

    def zero(self, index: int) -> None:
        self.put(index, Rows(np.zeros(0, np.int64), np.zeros(0)))

    def put(self, index: int, rows: Rows) -> None:
        spec, ctx = self.specs[index], self._parameters[index].list_ctx()[0]
        self.arrays[index] = sparse_array(rows, spec.shape, spec.dtype, ctx)

    def checksum(self, start: int) -> int:
        parts = (part for index in self.specs for part in read_rows(self.arrays[index]))
        return functools.reduce(
            lambda so_far, part: zlib.crc32(part.tobytes(), so_far), parts, start
        )
