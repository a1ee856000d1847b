"""Many arrays at once, through MXNet's C API: a step cannot afford its Python wrappers."""

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from mxnet.base import _LIB, check_call
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray, waitall


class _Context(ctypes.Structure):
    _fields_ = (("device_type", ctypes.c_int), ("device_id", ctypes.c_int))


_CPU = _Context(1, 0)


class Weights:
    """The arrays that some parameters have now. Make a new one when Gluon replaces them."""

    def __init__(self, parameters: Sequence[Parameter], numbers: Sequence[int]) -> None:
        self._arrays = {number: list(parameters[number]._data) for number in numbers}
        self._numbers = [n for n, arrays in self._arrays.items() for _ in arrays]
        handles = [array.handle for arrays in self._arrays.values() for array in arrays]
        self._fresh = (ctypes.c_int * len(handles))()
        self._flags = [(h, ctypes.byref(self._fresh, 4 * i)) for i, h in enumerate(handles)]
        self._addresses = (ctypes.c_void_p * len(parameters))()
        self._firsts = {
            number: (arrays[0].handle, ctypes.byref(self._addresses, 8 * number))
            for number, arrays in self._arrays.items()
        }
        self._handles = (ctypes.c_void_p * len(handles))(*(handle.value for handle in handles))

    def stale(self) -> list[int]:
        """The parameters whose gradient backward has written on no context since `mark_used`."""
        read = _LIB.MXNDArrayGetGradState
        for handle, flag in self._flags:
            read(handle, flag)
        if all(self._fresh[:]):
            return []
        fresh = {number for number, flag in zip(self._numbers, self._fresh, strict=True) if flag}
        return [number for number in self._arrays if number not in fresh]

    def mark_used(self) -> None:
        write = _LIB.MXNDArraySetGradState
        for handle, _ in self._flags:
            write(handle, 0)

    def addresses(self) -> ctypes.Array:
        """By parameter number, the values on the first context. Good until the next forward pass.

        An inference pass leaves weights in oneDNN's blocked layout. This call undoes that.
        """
        read = _LIB.MXNDArrayGetData
        for handle, address in self._firsts.values():
            if read(handle, address):
                check_call(-1)
        return self._addresses

    def note_written(self, do_nothing: Any) -> None:
        """Operators that cache weights, such as oneDNN's RNN, watch the engine's write counts."""
        arguments = (None, 0, self._handles, len(self._handles), None, 0, b"hvdgluon")
        check_call(_LIB.MXEnginePushSyncND(do_nothing, None, None, ctypes.byref(_CPU), *arguments))


class Gradients:
    """Dense CPU arrays, each with the place that it is copied to."""

    def __init__(self, pairs: Mapping[int, tuple[NDArray, np.ndarray]]) -> None:
        self._pairs = pairs
        self._routes = {
            number: (array.handle, place.ctypes.data, place.nbytes)
            for number, (array, place) in pairs.items()
        }
        self._address = ctypes.c_void_p()

    def copy_out(self, numbers: Iterable[int]) -> None:
        wait, find, copy = _LIB.MXNDArrayWaitToRead, _LIB.MXNDArrayGetData, ctypes.memmove
        address, reference = self._address, ctypes.byref(self._address)
        for number in numbers:
            handle, place, size = self._routes[number]
            if wait(handle) or find(handle, reference):
                check_call(-1)
            copy(place, address, size)

    def zero(self, numbers: Iterable[int]) -> None:
        waitall()
        for number in numbers:
            handle, _, size = self._routes[number]
            check_call(_LIB.MXNDArrayGetData(handle, ctypes.byref(self._address)))
            ctypes.memset(self._address, 0, size)
