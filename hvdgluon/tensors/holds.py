"""Operations in MXNet's engine that last until another thread ends them.

A hold starts once all earlier operators on its arrays are done, and later ones wait for its
release. So a thread can finish a step while the script already queues the next forward pass.

That thread must not wait for a held array, nor call waitall(). It works on aliases. Its operators
never wait behind the script's, because MXNet gives each thread its own temporary space.
"""

import ctypes
import itertools
import os
import threading
import time
from collections.abc import Sequence

import numpy as np
from mxnet.base import _LIB, check_call, register_error
from mxnet.ndarray import NDArray

from hvdgluon.errors import JobError
from hvdgluon.tensors import kernel
from hvdgluon.tensors.arrays import CPU, NetWeights, classic, handles_of

ARE_POSSIBLE = os.environ.get("MXNET_ENGINE_TYPE") != "NaiveEngine"

# The engine has threads of their own for these, so a hold never waits behind a long operator.
_CPU_PRIORITIZED = ctypes.c_int(3)
_Pointer = ctypes.c_void_p
_Complete = ctypes.CFUNCTYPE(None, _Pointer, _Pointer, _Pointer)

REORDER = getattr(_LIB, "_ZN5mxnet7NDArray5Chunk15Reorder2DefaultEv", None)
"""Undoes oneDNN's blocked layout at once. It takes the pointer with which an NDArray begins."""

_SWAP_SPARSE = "_ZNK5mxnet7NDArray17SparseUpdateChunkERKS0_"

register_error(JobError)

_numbers = itertools.count(1)
_queued: dict[int, "Hold"] = {}


class Hold:
    def __init__(self, writes: Sequence[NDArray], reads: Sequence[NDArray] = ()) -> None:
        self.arrays = [*writes, *reads]
        by_variable = {variable_of(array): array for array in writes}  # it may name each once
        self._writes = handles_of(list(by_variable.values()))
        self.started_at = 0.0
        self.has_failed = False
        """An earlier operator has raised, so the engine has skipped the hold."""
        self._started = threading.Event()
        self._lock = threading.Lock()
        self._completion: list[int] = []
        self._is_released = False
        self._error: BaseException | None = None
        number = next(_numbers)
        _queued[number] = self
        callbacks = (_on_start, _Pointer(number), _on_delete, CPU)
        variables = (handles_of(reads), len(reads), self._writes, len(self._writes))
        kind = ctypes.byref(_CPU_PRIORITIZED)
        check_call(_LIB.MXEnginePushAsyncND(*callbacks, *variables, kind, 0, b"hvdgluon", False))

    @property
    def has_started(self) -> bool:
        return self._started.is_set()

    def wait(self) -> bool:
        """Until it starts. False if it has failed."""
        self._started.wait()
        return not self.has_failed

    def release(self, error: BaseException | None = None) -> None:
        """It may come before the start. With `error`, reading the arrays raises a JobError."""
        with self._lock:
            if self._is_released:
                return
            self._is_released, self._error = True, error
            has_started = bool(self._completion)
        if has_started:
            self._complete()

    def to_default_layout(self) -> None:
        """Once it has started. Then the arrays' addresses can be asked for without a wait."""
        _reorder_each(self._writes)

    def start(self, completion: int) -> None:
        self.started_at = time.perf_counter()
        with self._lock:
            # A CallbackOnComplete is a function and its first two arguments.
            self._completion = list((_Pointer * 3).from_address(completion))
            is_released = self._is_released
        if is_released:
            self._complete()
        self._started.set()

    def end(self) -> None:
        if not self._completion:
            self.has_failed, self.started_at = True, time.perf_counter()
            self._started.set()

    def _complete(self) -> None:
        function, engine, operation = self._completion
        _Complete(function)(engine, operation, self._error and _engine_error(self._error))


def watch(arrays: Sequence[NDArray]) -> Hold:
    """Tells when the arrays have been written, and keeps nothing waiting."""
    hold = Hold((), arrays)
    hold.release()
    return hold


def variable_of(array: NDArray) -> int | None:
    """Views of one array share their variable in the engine."""
    return _chunk_of(array).value


def alias(array: NDArray) -> NDArray:
    """The same memory under an engine variable of its own. Hold `array` while using it."""
    if REORDER and array.context.device_type == "cpu":
        REORDER(_chunk_of(array))
    tensor, handle = _Pointer(), _Pointer()
    check_call(_LIB.MXNDArrayToDLPack(array.handle, ctypes.byref(tensor)))
    check_call(_LIB.MXNDArrayFromDLPackEx(tensor, False, ctypes.byref(handle)))
    return NDArray(handle)


def overwrite(held: NDArray, values: NDArray) -> None:
    """Done when it returns. Sparse arrays have no alias, so those two swap their memory."""
    if held.stype == "default":
        classic(values).copyto(target := alias(held))
        target.wait_to_read()
    else:
        values = values.as_in_context(held.context)
        values.wait_to_read()
        _LIB[_SWAP_SPARSE](held.handle, values.handle)


class HeldWeights(NetWeights):
    """For the thread, while a hold has them."""

    def addresses(self) -> ctypes.Array:
        _reorder_each(self._all)
        return self._find_addresses()

    def note_written(self) -> None:
        """The hold has told the engine."""

    def read(self, index: int) -> np.ndarray:
        return alias(self._arrays[index][0]).asnumpy()

    def _copy(self, values: NDArray, weight: NDArray) -> None:
        overwrite(weight, values)


def _reorder_each(handles: ctypes.Array) -> None:
    if library := kernel.library():
        library.reorder_each(REORDER, handles, len(handles))
    elif REORDER:
        for handle in handles:
            REORDER(_Pointer.from_address(handle))


def _chunk_of(array: NDArray) -> _Pointer:
    return _Pointer.from_address(array.handle.value)


@ctypes.CFUNCTYPE(None, _Pointer, _Pointer, _Pointer)
def _on_start(run_context: int, completion: int, number: int) -> None:
    _queued[number].start(completion)


@ctypes.CFUNCTYPE(None, _Pointer)
def _on_delete(number: int) -> None:
    _queued.pop(number).end()


def _engine_error(error: BaseException) -> ctypes.Array:
    """The engine's errors are std::runtime_error. MXNet picks the Python class by the prefix."""
    native = (_Pointer * 2)()
    reason = str(error) if isinstance(error, JobError) else f"step() has failed: {error!r}"
    _LIB["_ZNSt13runtime_errorC1EPKc"](native, f"JobError: {reason}".encode())
    return native
