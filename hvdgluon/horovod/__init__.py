"""The API of `horovod.mxnet`, on any engine: `import hvdgluon.horovod as hvd`.

The arguments and defaults are Horovod's. `priority` and `prefix` change nothing.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from hvdgluon.comm.devices import OwnDevices
from hvdgluon.comm.job import current_group, current_job
from hvdgluon.errors import UsageError
from hvdgluon.horovod.collectives import (
    Average,
    Max,
    Min,
    Product,
    Sum,
    allgather,
    allreduce,
    allreduce_,
    alltoall,
    broadcast,
    broadcast_,
    grouped_allgather,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_reducescatter,
    reducescatter,
)
from hvdgluon.horovod.optimizer import DistributedOptimizer
from hvdgluon.stock import StockCompatibleTrainer
from hvdgluon.storage.codec import Labelled
from hvdgluon.tensors.parameters import AroundDeferredInit
from hvdgluon.trainers.broadcast import copy_parameters
from hvdgluon.trainers.replicas import copy_from_root
from hvdgluon.trainers.synchronous.conventions import (
    HorovodTrainer,
)
from kvstore import commands

__all__ = [
    "Average",
    "Compression",
    "DistributedOptimizer",
    "DistributedTrainer",
    "Max",
    "Min",
    "Product",
    "Sum",
    "allgather",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "alltoall",
    "broadcast",
    "broadcast_",
    "broadcast_object",
    "broadcast_parameters",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_reducescatter",
    "init",
    "is_initialized",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "reducescatter",
    "rocm_built",
    "shutdown",
    "size",
]


_initialized = False


class _LeftOutError(UsageError, AttributeError):
    """Also an AttributeError, so that hasattr() answers."""


def __getattr__(name: str) -> Any:
    if name in ("ProcessSet", "add_process_set", "remove_process_set"):
        raise _LeftOutError(
            f"hvdgluon has no process sets, so no hvd.{name}: its calls span the whole job. "
            "Launch each group of ranks as a job of its own."
        )
    raise _LeftOutError(
        f"hvdgluon does not provide hvd.{name}. Leave it out, or run the script on Horovod "
        f"itself. It provides: {', '.join(__all__)}."
    )


def init(comm: Any = None, process_sets: Any = None) -> None:
    """Join the job that the launcher's environment describes, or make a job of one."""
    global _initialized
    for name, value in (("comm", comm), ("process_sets", process_sets)):
        if value:
            raise UsageError(
                f"hvdgluon's init() takes no {name}: its calls span the whole job. "
                "Launch each group of ranks as a job of its own."
            )
    current_job()
    _initialized = True


def shutdown() -> None:
    """The process leaves the job when it exits, so this only resets `is_initialized`."""
    global _initialized
    _initialized = False


def is_initialized() -> bool:
    return _initialized


def rank() -> int:
    return current_job().rank


def size() -> int:
    return current_job().size


def local_rank() -> int:
    return current_job().local_rank


def local_size() -> int:
    return current_job().local_size


def cross_rank() -> int:
    return current_group().hosts.cross_rank


def cross_size() -> int:
    return current_group().hosts.cross_size


global_process_set = SimpleNamespace(process_set_id=0, rank=rank, size=size, included=lambda: True)


def gloo_built() -> bool:
    return True


def nccl_built() -> int:
    """0, because `allreduce_grads` leaves a sum, as Horovod's does without NCCL."""
    return 0


def mpi_built() -> bool:
    return False


gloo_enabled = gloo_built
mpi_enabled = mpi_threads_supported = ccl_built = cuda_built = ddl_built = rocm_built = mpi_built


def broadcast_object(obj: Any, root_rank: int = 0, name: str | None = None) -> Any:
    """The root's object. In a job without a secret it must be a plain value."""
    group = current_group()
    is_root = group.rank == root_rank
    if group.size == 1 and is_root:
        return obj
    pack, unpack = _object_codec()
    devices = OwnDevices(obj, current_job().ctx)
    message = Labelled(pack(obj), devices.on_device) if is_root else None
    packed, on_device = group.broadcast(message, root_rank, "broadcast_object")
    return obj if is_root else devices.receive(unpack(packed), on_device)


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Every rank's object. In a job without a secret they must be plain values."""
    group = current_group()
    if group.size == 1:
        return [obj]
    pack, unpack = _object_codec()
    devices = OwnDevices(obj, current_job().ctx)
    sent = group.allgather(Labelled(pack(obj), devices.on_device), "allgather_object")
    return [devices.receive(unpack(packed), on_device) for packed, on_device in sent]


def broadcast_parameters(params: Any, root_rank: int = 0, prefix: str | None = None) -> None:
    """Give every rank the root's weights: those with deferred shapes, once they are initialised."""
    for parameter in copy_parameters(params, root_rank, copy_from_root):
        AroundDeferredInit(parameter, partial(_then_broadcast, parameter, root_rank))


class DistributedTrainer(StockCompatibleTrainer, HorovodTrainer):
    """`step()` takes one rank's batch."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        # A subclass's own _allreduce_grads may read these.
        given = inspect.signature(HorovodTrainer).bind(*args, **options).arguments
        self._compression = given.get("compression") or Compression.none
        self._prefix, self._num_groups = given.get("prefix") or "", given.get("num_groups", 0)
        self._process_set = global_process_set


class NoneCompressor:
    @staticmethod
    def compress(tensor: NDArray) -> tuple[NDArray, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: NDArray, ctx: Any) -> NDArray:
        return tensor if ctx is None else tensor.astype(ctx, copy=False)


class FP16Compressor(NoneCompressor):
    @staticmethod
    def compress(tensor: NDArray) -> tuple[NDArray, Any]:
        is_float = np.dtype(tensor.dtype).kind == "f"
        return tensor.astype("float16", copy=False) if is_float else tensor, tensor.dtype


class Compression:
    none = NoneCompressor
    fp16 = FP16Compressor


def _object_codec() -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """A pickle can run code, so it travels only where the job has a secret to sign it with."""
    secret = commands.job_secret()
    if secret is None:
        return (lambda value: value), (lambda value: value)
    return partial(commands.sign, secret), partial(commands.verify, secret)


@contextmanager
def _then_broadcast(parameter: Parameter, root_rank: int) -> Iterator[None]:
    yield
    copy_from_root(current_group(), [parameter], root_rank, "broadcast_parameters")
