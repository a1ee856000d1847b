"""Many arrays at once, through MXNet's C API: a step cannot afford its Python wrappers.

The loops run in the kernel where there is one.
"""

import bisect
import ctypes
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, check_call
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray, waitall

from hvdgluon.storage.codec import read
from hvdgluon.tensors import kernel
from hvdgluon.tensors.tables import Table

CPU = (ctypes.c_int * 2)(1, 0)  # a Context: device type and number


def arrays_in(value: Any) -> Iterator[NDArray]:
    if isinstance(value, NDArray):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from arrays_in(item)


def classic(array: NDArray) -> NDArray:
    """The same array for the `mx.nd` operators, should the net use `mx.np`."""
    return array.as_nd_ndarray()


def is_plain(array: NDArray) -> bool:
    """Dense float32 in the host's memory."""
    is_dense = not isinstance(array, mx.nd.sparse.BaseSparseNDArray)
    return is_dense and array.dtype == np.float32 and array.context.device_type != "gpu"


def handles_of(arrays: Sequence[NDArray | None]) -> ctypes.Array:
    return (ctypes.c_void_p * len(arrays))(*(None if a is None else a.handle for a in arrays))


def _call_each(function: Any, handles: ctypes.Array, results: ctypes.Array | None = None) -> None:
    """`function(handle, &result)` for each handle that is not null, or `function(handle, 0)`."""
    stride = ctypes.sizeof(results) // len(results) if results else 0
    if library := kernel.library():
        check_call(library.call_each(function, handles, len(handles), results, stride))
        return
    for i, handle in enumerate(handles):
        if handle:
            result = ctypes.byref(results, i * stride) if results else 0
            check_call(function(ctypes.c_void_p(handle), result))


def addresses_of(held: Sequence[NDArray]) -> list[int]:
    """Of the values of CPU arrays in the default layout, without a wait."""
    addresses = (ctypes.c_void_p * len(held))()
    _call_each(_LIB.MXNDArrayGetData, handles_of(held), addresses)
    return list(addresses)


class NetWeights:
    """The arrays that some parameters have now. Make a new one when Gluon replaces them."""

    def __init__(self, parameters: Sequence[Parameter], param_indices: Sequence[int]) -> None:
        self.param_indices = param_indices
        self._arrays = {index: list(parameters[index]._data) for index in param_indices}
        self._tables = {i: t for i in param_indices if (t := Table.of(parameters[i]))}
        self._owners = [n for n, arrays in self._arrays.items() for _ in arrays]
        self._all = handles_of([array for arrays in self._arrays.values() for array in arrays])
        firsts = {i: arrays[0] for i, arrays in self._arrays.items() if i not in self._tables}
        self._firsts = handles_of([firsts.get(index) for index in range(len(parameters))])
        self._fresh = (ctypes.c_int * len(self._all))()
        self._all_fresh = bytes(np.ones(len(self._all), np.intc))
        self._addresses = (ctypes.c_void_p * len(parameters))()

    def stale(self) -> list[int]:
        """The parameters whose gradient backward has written on no context since `mark_used`."""
        _call_each(_LIB.MXNDArrayGetGradState, self._all, self._fresh)
        if bytes(self._fresh) == self._all_fresh:
            return []
        fresh = {index for index, flag in zip(self._owners, self._fresh, strict=True) if flag}
        return [index for index in self._arrays if index not in fresh]

    def mark_used(self) -> None:
        _call_each(_LIB.MXNDArraySetGradState, self._all)

    def addresses(self) -> ctypes.Array:
        """By parameter index, the values on the first context. Good until the next forward pass.

        An inference pass leaves weights in oneDNN's blocked layout. This call undoes that.
        """
        waitall()  # a forward pass may still be reading the weights
        return self._find_addresses()

    def note_written(self) -> None:
        """Operators that cache weights, such as oneDNN's RNN, watch the engine's write counts."""
        operation = (kernel.required().do_nothing, None, None, CPU)
        variables = (None, 0, self._all, len(self._all))
        check_call(_LIB.MXEnginePushSyncND(*operation, *variables, None, 0, b"hvdgluon"))

    def arrays(self, param_indices: Collection[int]) -> dict[int, NDArray]:
        """On the first context, for the `mx.nd` operators even if the net uses `mx.np`."""
        tables = self._tables
        return {
            index: tables[index].bring_here()
            if index in tables
            else classic(self._arrays[index][0])
            for index in param_indices
        }

    def on_all_contexts(self, param_indices: Collection[int]) -> list[NDArray]:
        tables = self.arrays(self._tables.keys() & param_indices)
        dense = (index for index in param_indices if index not in tables)
        return [*tables.values(), *(array for index in dense for array in self._arrays[index])]

    def read(self, index: int) -> np.ndarray:
        return read(self._arrays[index][0])

    def write(self, index: int, values: np.ndarray) -> None:
        source = mx.nd.array(values, mx.cpu(), self._arrays[index][0].dtype)
        for weight in self._arrays[index]:
            self._copy(source, weight)

    def write_back(self, arrays: Mapping[int, NDArray]) -> None:
        for index, first in arrays.items():
            for other in () if index in self._tables else self._arrays[index][1:]:
                first.copyto(classic(other))

    def _copy(self, values: NDArray, weight: NDArray) -> None:
        with mx.autograd.pause():
            values.copyto(classic(weight))

    def _find_addresses(self) -> ctypes.Array:
        _call_each(_LIB.MXNDArrayGetData, self._firsts, self._addresses)
        return self._addresses


class DenseArrays:
    """Dense float32 CPU arrays, each with its index and its start in `flat`, in that order."""

    def __init__(self, items: Sequence[tuple[int, int, NDArray]], flat: np.ndarray) -> None:
        self._items = items
        self._starts = [start for _, start, _ in items]
        self._routes = np.array(
            [(a.handle.value, flat[start:].ctypes.data, 4 * a.size) for _, start, a in items],
            np.uintp,
        ).reshape(-1, 3)

    def copy_out(self, start: int, stop: int, are_held: bool = False) -> None:
        """Those that begin in this range, once backward has written them."""
        first, last = (bisect.bisect_left(self._starts, edge) for edge in (start, stop))
        routes = self._routes[first:last]
        if library := kernel.library():
            functions = (None if are_held else _LIB.MXNDArrayWaitToRead, _LIB.MXNDArrayGetData)
            check_call(library.copy_arrays(*functions, routes.ctypes.data, len(routes)))
            return
        for handle, place, size in routes.tolist():
            check_call(_LIB.MXNDArrayWaitToRead(ctypes.c_void_p(handle)))
            ctypes.memmove(place, _address(handle), size)

    def copy_in(self, start: int, stop: int, flat: np.ndarray, indices: Collection[int]) -> None:
        """From a buffer like the own one, into those of `indices` that begin in this range."""
        first, last = (bisect.bisect_left(self._starts, edge) for edge in (start, stop))
        routes, origin = self._routes[first:last].tolist(), flat.ctypes.data
        for (index, at, _), (handle, _, size) in zip(self._items[first:last], routes, strict=True):
            if index in indices:
                ctypes.memmove(_address(handle), origin + 4 * at, size)

    def zero(self, param_indices: Collection[int]) -> None:
        waitall()
        for (index, _, _), (handle, _, size) in zip(
            self._items, self._routes.tolist(), strict=True
        ):
            if index in param_indices:
                ctypes.memset(_address(handle), 0, size)


def _address(handle: int) -> ctypes.c_void_p:
    address = ctypes.c_void_p()
    check_call(_LIB.MXNDArrayGetData(ctypes.c_void_p(handle), ctypes.byref(address)))
    return address
