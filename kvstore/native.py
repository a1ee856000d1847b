"""The parts of MXNet's C API and private kvstore interface that the runtime needs."""

import atexit
import ctypes
import functools
import gc
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import mxnet as mx
import numpy as np

# The Python API has no zero-copy route from an NDArray to NumPy, and no server of our own.
from mxnet.base import _LIB, check_call
from mxnet.ndarray.ndarray import DLContext, DLDataType, DLTensor
from mxnet.ndarray.sparse import _new_alloc_handle

_DISTRIBUTED_NAMES = ("dist", "dist_sync", "dist_device_sync", "dist_sync_device", "dist_async")
_CONTROLLER_COMMAND = 0  # the only command id that reaches Python
_DLPACK_CPU = 1


class _ManagedTensor(ctypes.Structure):
    _fields_ = (("tensor", DLTensor), ("context", ctypes.c_void_p), ("deleter", ctypes.c_void_p))


_store_lock = threading.RLock()
_lent: dict[int, tuple[_ManagedTensor, np.ndarray]] = {}


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _take_back(address: int) -> None:
    del _lent[address]


@atexit.register
def _stop_taking_back() -> None:
    # MXNet frees some arrays after the interpreter is gone, when a callback would crash.
    for managed, _ in list(_lent.values()):
        managed.deleter = None


def as_ndarray(array: np.ndarray, device_id: int = 0) -> mx.nd.NDArray:
    """An NDArray over the memory of a contiguous array, with an engine variable of its own."""
    managed = _ManagedTensor()
    managed.tensor.data = array.ctypes.data
    managed.tensor.ctx = DLContext(_DLPACK_CPU, device_id)
    managed.tensor.ndim = array.ndim
    managed.tensor.dtype = DLDataType.TYPE_MAP[str(array.dtype)]
    managed.tensor.shape = array.ctypes.shape_as(ctypes.c_int64)
    managed.deleter = ctypes.cast(_take_back, ctypes.c_void_p)
    _lent[ctypes.addressof(managed)] = (managed, array)
    handle = ctypes.c_void_p()
    check_call(_LIB.MXNDArrayFromDLPackEx(ctypes.byref(managed), False, ctypes.byref(handle)))
    return mx.nd.NDArray(handle)


def as_numpy(array: mx.nd.NDArray, length: int | None = None) -> np.ndarray:
    """A flat view of a CPU array, once its writers are done. It keeps the array alive.

    For a sparse array that lacks rows, give the `length` of the values that it has.
    """
    array.wait_to_read()
    address = ctypes.c_void_p()
    check_call(_LIB.MXNDArrayGetData(array.handle, ctypes.byref(address)))
    dtype = np.dtype(array.dtype)
    size = (math.prod(array.shape) if length is None else length) * dtype.itemsize
    memory = (ctypes.c_char * size).from_address(address.value or 0)
    memory.owner = array  # type: ignore[attr-defined]
    return np.frombuffer(memoryview(memory), dtype)


def allocate_rows(count: int, shape: Sequence[int], dtype: Any) -> mx.nd.NDArray:
    """A row_sparse array on the CPU. Neither its rows nor their numbers are set."""
    form = (shape, mx.cpu(), False, np.dtype(dtype), [np.int64], [(count,)])
    return mx.nd.sparse.RowSparseNDArray(_new_alloc_handle("row_sparse", *form))


def row_sparse(ids: np.ndarray, values: np.ndarray, shape: Sequence[int]) -> mx.nd.NDArray:
    """On the CPU, of the type of `values`. row_sparse_array would wait for the engine six times."""
    if not len(ids):
        return mx.nd.sparse.zeros("row_sparse", tuple(shape), mx.cpu(), values.dtype)
    array = allocate_rows(len(ids), shape, values.dtype)
    as_numpy(array, values.size)[:] = values.reshape(-1)
    indices = as_ndarray(np.ascontiguousarray(ids, np.int64))
    check_call(_LIB.MXNDArraySyncCopyFromNDArray(array.handle, indices.handle, 0))
    return array


def wait_to_write(array: mx.nd.NDArray) -> None:
    """Wait for an array's readers too, such as a push that is still on its way."""
    check_call(_LIB.MXNDArrayWaitToWrite(array.handle))


def open_store(mode: str) -> mx.kv.KVStore:
    """The process's one distributed store. Creating a second would hang, so share the first."""
    existing = (item for item in gc.get_objects() if type(item) is mx.kv.KVStore)
    store = next((item for item in existing if "dist" in item.type), None)
    store = store or mx.kv.base.create(mode)  # a drop-in runner may have replaced mx.kv.create
    for name in _DISTRIBUTED_NAMES:
        mx.kv.KVStoreBase.kv_registry[name] = lambda: store
    # Both settings hold for every key, so they would corrupt ours.
    store.set_optimizer = store.set_gradient_compression = _refuse_store_wide_setting
    for name in ("init", "push", "pull", "pushpull", "row_sparse_pull"):
        setattr(store, name, functools.partial(_in_turn, getattr(store, name)))
    return store


def _in_turn(call: Callable[..., None], *args: Any, **options: Any) -> None:
    """The store keeps its keys in maps that have no lock, and two threads may use it."""
    with _store_lock:
        call(*args, **options)


def local_store_handle() -> ctypes.c_void_p:
    """For a subclass of KVStore, which MXNet's `create` cannot make."""
    handle = ctypes.c_void_p()
    check_call(_LIB.MXKVStoreCreate(b"local", ctypes.byref(handle)))
    return handle


def _refuse_store_wide_setting(*_: Any) -> NoReturn:
    raise RuntimeError(
        "This kvstore is shared, so it cannot take a store-wide optimizer or compression. "
        "Replace gluon.Trainer with KVStoreTrainer."
    )


def close_store(store: mx.kv.KVStore) -> None:
    """Meet the other nodes at the final barrier now, whoever else still holds the store."""
    handle, store.handle = store.handle, ctypes.c_void_p()
    check_call(_LIB.MXKVStoreFree(handle))


def barrier(store: mx.kv.KVStore) -> None:
    store._barrier()


def send_command(store: mx.kv.KVStore, body: str) -> None:
    """Returns once every server has acted on `body`."""
    store._send_command_to_servers(_CONTROLLER_COMMAND, body)


def on_push(
    store: mx.kv.KVStore, receive: Callable[[int, mx.nd.NDArray, mx.nd.NDArray], None]
) -> None:
    """Have a server call `receive(key, pushed, stored)` in place of storing the sum."""
    store._set_updater(receive)


def run_server(store: mx.kv.KVStore, on_command: Callable[[bytes], None]) -> None:
    """Serve until the workers leave. KVStoreServer.run would unpickle anyone's commands."""
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)
    controller = prototype(lambda _id, body, _context: on_command(body))
    check_call(_LIB.MXKVStoreRunServer(store.handle, controller, None))
