"""Batch norm's two passes over an array, by channel, in MXNet's operators."""

import math

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from hvdgluon.tensors.arrays import classic


class Channels:
    """For arrays of the shape of `x`. A NumPy argument or result has one value a channel."""

    def __init__(self, x: NDArray, axis: int) -> None:
        shape, axis = x.shape, axis % x.ndim
        outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        self.number = shape[axis]
        self.count = outer * inner
        """The values in one channel."""
        self._shape = (outer, self.number, inner)
        self._ctx = x.context
        self._dtype = np.promote_types(x.dtype, np.float32)

    def moments(self, x: NDArray) -> np.ndarray:
        """The mean and the variance. Sums around a first estimate stay accurate at any mean."""
        x = self._wide(x)
        centre = x.mean(axis=(0, 2)).asnumpy()
        total, squares = self.sums(x, centre, x, centre)
        offset = total / self.count
        return np.array([centre + offset, np.maximum(squares / self.count - offset**2, 0)])

    def sums(self, a: NDArray, a0: np.ndarray, b: NDArray, b0: np.ndarray) -> np.ndarray:
        """Two rows: the sums of `a - a0`, and of `(a - a0) * (b - b0)`."""
        left = self._wide(a) - self._row(a0)
        products = left * (self._wide(b) - self._row(b0))
        sums = mx.nd.stack(left.sum(axis=(0, 2)), products.sum(axis=(0, 2)))
        return sums.asnumpy().astype(np.float64)

    def affine(
        self, out: NDArray, adds: bool, a: NDArray, b: NDArray | None, terms: np.ndarray
    ) -> None:
        """Write or add `(a - a0) * p + b * q + r` to `out`. `terms` has those four rows."""
        a0, p, q, r = map(self._row, terms)
        result = (self._wide(a) - a0) * p + r
        if b is not None:
            result += self._wide(b) * q
        if adds:
            result += self._wide(out)
        result.astype(out.dtype, copy=False).reshape(out.shape).copyto(classic(out))

    def _wide(self, array: NDArray) -> NDArray:
        return classic(array).reshape(self._shape).astype(self._dtype, copy=False)

    def _row(self, values: np.ndarray) -> NDArray:
        return mx.nd.array(values.reshape(1, -1, 1), self._ctx, self._dtype)


def write(vector: NDArray, values: np.ndarray) -> None:
    """Done when it returns."""
    vector._sync_copyfrom(values)
