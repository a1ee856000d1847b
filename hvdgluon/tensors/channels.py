"""Batch norm's two passes over an array, by channel: in the kernel, or in MXNet's operators."""

import ctypes
import math
from abc import ABC, abstractmethod

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from hvdgluon.tensors import kernel
from hvdgluon.tensors.arrays import address_of, classic


class Channels(ABC):
    """For arrays of the shape of `x`. A NumPy argument or result has one value a channel.

    With more than `ndim` axes, `x` is in blocks, and its last axis is a part of axis 1.
    """

    def __init__(self, x: NDArray, axis: int, ndim: int) -> None:
        shape = x.shape
        axis %= ndim
        block = shape[-1] if len(shape) > ndim and axis == 1 else 1
        outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :]) // block
        self._shape = (outer, shape[axis], inner, block)
        self.number = shape[axis] * block
        self.count = outer * inner
        """The values in one channel."""

    @staticmethod
    def of(x: NDArray, axis: int, ndim: int) -> "Channels":
        is_compiled = x.dtype == np.float32 and x.context.device_type == "cpu"
        return (_Compiled if is_compiled and kernel.library() else _Plain)(x, axis, ndim)

    def moments(self, x: NDArray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance. Sums around a value of `x` stay accurate at any mean."""
        first = self.first(x)
        total, squares = self.sums(x, first, x, first)
        offset = total / self.count
        return first + offset, np.maximum(squares / self.count - offset**2, 0)

    @abstractmethod
    def first(self, x: NDArray) -> np.ndarray:
        """Each channel's first value."""

    @abstractmethod
    def sums(self, a: NDArray, a0: np.ndarray, b: NDArray, b0: np.ndarray) -> np.ndarray:
        """Two rows: the sums of `a - a0`, and of `(a - a0) * (b - b0)`."""

    @abstractmethod
    def affine(
        self, out: NDArray, adds: bool, a: NDArray, b: NDArray | None, terms: np.ndarray
    ) -> None:
        """Write or add `(a - a0) * p + b * q + r` to `out`. `terms` has those four rows."""

    @abstractmethod
    def read(self, vector: NDArray) -> np.ndarray: ...

    @abstractmethod
    def write(self, vector: NDArray, values: np.ndarray) -> None:
        """Done when it returns."""


class _Plain(Channels):
    """It never gets blocks."""

    def __init__(self, x: NDArray, axis: int, ndim: int) -> None:
        super().__init__(x, axis, ndim)
        self._ctx = x.context
        self._dtype = np.promote_types(x.dtype, np.float32)

    def first(self, x: NDArray) -> np.ndarray:
        return self._wide(x)[0, :, 0].asnumpy().reshape(-1)

    def sums(self, a: NDArray, a0: np.ndarray, b: NDArray, b0: np.ndarray) -> np.ndarray:
        left = self._wide(a) - self._row(a0)
        products = left * (self._wide(b) - self._row(b0))
        sums = mx.nd.stack(left.sum(axis=(0, 2)), products.sum(axis=(0, 2)))
        return sums.asnumpy().astype(np.float64)

    def affine(
        self, out: NDArray, adds: bool, a: NDArray, b: NDArray | None, terms: np.ndarray
    ) -> None:
        a0, p, q, r = map(self._row, terms)
        result = (self._wide(a) - a0) * p + r
        if b is not None:
            result += self._wide(b) * q
        if adds:
            result += self._wide(out)
        result.astype(out.dtype, copy=False).reshape(out.shape).copyto(classic(out))

    def read(self, vector: NDArray) -> np.ndarray:
        return vector.asnumpy()

    def write(self, vector: NDArray, values: np.ndarray) -> None:
        vector._sync_copyfrom(values)

    def _wide(self, array: NDArray) -> NDArray:
        return classic(array).reshape(self._shape[:3]).astype(self._dtype, copy=False)

    def _row(self, values: np.ndarray) -> NDArray:
        return mx.nd.array(values.reshape(1, -1, 1), self._ctx, self._dtype)


class _Compiled(Channels):
    """It works in the arrays' memory, so no operator may be queued on them."""

    def first(self, x: NDArray) -> np.ndarray:
        sample = self._shape[1:]
        return _floats(x, math.prod(sample)).reshape(sample)[:, 0].flatten()

    def sums(self, a: NDArray, a0: np.ndarray, b: NDArray, b0: np.ndarray) -> np.ndarray:
        shifts, sums = np.array([a0, b0], np.float32), np.zeros((2, self.number))
        places = (address_of(a), address_of(b), shifts.ctypes.data, sums.ctypes.data)
        kernel.required().channel_sums(*places, *self._shape)
        return sums

    def affine(
        self, out: NDArray, adds: bool, a: NDArray, b: NDArray | None, terms: np.ndarray
    ) -> None:
        terms = terms.astype(np.float32)
        places = (address_of(out), address_of(a), None if b is None else address_of(b))
        kernel.required().channel_affine(*places, terms.ctypes.data, *self._shape, adds)

    def read(self, vector: NDArray) -> np.ndarray:
        return _floats(vector, self.number).copy()

    def write(self, vector: NDArray, values: np.ndarray) -> None:
        _floats(vector, self.number)[:] = values


def _floats(array: NDArray, count: int) -> np.ndarray:
    memory = (ctypes.c_float * count).from_address(address_of(array))
    return np.frombuffer(memoryview(memory), np.float32)
