"""The API of `horovod.mxnet`, on any engine: `import hvdgluon.horovod as hvd`.

The arguments and defaults are Horovod's. Horovod matches calls by name, and we match them by
order, so `name`, `priority` and `prefix` change nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from types import SimpleNamespace
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from hvdgluon.comm.devices import OwnDevices
from hvdgluon.comm.headers import by_rank
from hvdgluon.comm.job import array_like, current_group, current_job
from hvdgluon.errors import JobError, UsageError
from hvdgluon.storage.codec import Labelled, read
from hvdgluon.tensors.parameters import AroundDeferredInit
from hvdgluon.trainers.broadcast import copy_parameters
from hvdgluon.trainers.replicas import copy_from_root
from hvdgluon.trainers.synchronous.conventions import (
    HorovodTrainer,
    StockCompatibleTrainer,
    check_whole_job,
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
    "broadcast",
    "broadcast_",
    "broadcast_object",
    "broadcast_parameters",
    "cross_rank",
    "cross_size",
    "global_process_set",
    "grouped_allreduce",
    "grouped_allreduce_",
    "init",
    "is_initialized",
    "local_rank",
    "local_size",
    "rank",
    "shutdown",
    "size",
]


class _Op(IntEnum):
    """With Horovod's numbers, of which 2 is Adasum."""

    AVERAGE = 0
    SUM = 1
    MIN = 3
    MAX = 4
    PRODUCT = 5


Average, Sum, Min, Max, Product = _Op
_FOLDS: dict[int, np.ufunc] = {Min: np.minimum, Max: np.maximum, Product: np.multiply}
_initialized = False


class _LeftOutError(UsageError, AttributeError):
    """Also an AttributeError, so that hasattr() answers."""


def __getattr__(name: str) -> Any:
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


def allreduce(
    tensor: NDArray,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: Any = global_process_set,
    op: int | None = None,
) -> NDArray:
    """The mean of all ranks' tensors, or what `op` names, as a new array."""
    op, group = _choose_op(average, op), current_group()
    values = _values(tensor, "allreduce", process_set)
    scaled = values if prescale_factor == 1 else (values * prescale_factor).astype(values.dtype)
    if op in _FOLDS:
        total = _FOLDS[op].reduce(group.allgather(scaled, "allreduce"))
    else:  # the mean of float16 values may be finite where their sum is not
        total = group.allreduce(scaled.astype("float32") if scaled.dtype == "float16" else scaled)
    divisor = group.size if op == Average else 1
    if postscale_factor != divisor:
        total = total * postscale_factor / divisor
    return array_like(tensor, np.asarray(total, values.dtype))


def allreduce_(tensor: NDArray, *args: Any, **options: Any) -> NDArray:
    """`allreduce`, in place."""
    return _overwrite(tensor, allreduce(tensor, *args, **options))


def grouped_allreduce(tensors: Sequence[NDArray], *args: Any, **options: Any) -> list[NDArray]:
    return [allreduce(tensor, *args, **options) for tensor in tensors]


def grouped_allreduce_(tensors: Sequence[NDArray], *args: Any, **options: Any) -> list[NDArray]:
    return [allreduce_(tensor, *args, **options) for tensor in tensors]


def allgather(
    tensor: NDArray,
    name: str | None = None,
    priority: int = 0,
    process_set: Any = global_process_set,
) -> NDArray:
    """All ranks' tensors, joined on the first axis, whose length may differ."""
    parts = current_group().allgather(np.atleast_1d(_values(tensor, "allgather", process_set)))
    forms = {rank: f"{part.dtype} {part.shape}" for rank, part in enumerate(parts)}
    if len({(part.dtype, part.shape[1:]) for part in parts}) > 1:
        raise JobError(
            "allgather() needs tensors that differ in the first axis at most, but got "
            f"{by_rank(forms)}. Use allgather_object() for these."
        )
    return array_like(tensor, np.concatenate(parts))


def broadcast(
    tensor: NDArray,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: Any = global_process_set,
) -> NDArray:
    """The root's tensor, as a new array."""
    own = _values(tensor, "broadcast", process_set)
    values = current_group().broadcast(own, root_rank)
    if (values.dtype, values.shape) != (own.dtype, own.shape):
        raise JobError(
            f"broadcast() got {own.dtype} {own.shape} here and {values.dtype} {values.shape} on "
            "the root. Use broadcast_object() where the ranks do not know the shape."
        )
    return array_like(tensor, values)


def broadcast_(tensor: NDArray, root_rank: int, *args: Any, **options: Any) -> NDArray:
    """`broadcast`, in place."""
    return _overwrite(tensor, broadcast(tensor, root_rank, *args, **options))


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


class DistributedOptimizer(mx.optimizer.Optimizer):
    """Averages each gradient over the ranks, and hands it to `optimizer`. For Module scripts."""

    def __init__(
        self,
        optimizer: mx.optimizer.Optimizer,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        process_set: Any = global_process_set,
    ) -> None:
        check_whole_job(process_set)
        self._optimizer = optimizer

    def __getattr__(self, name: str) -> Any:
        if name == "_optimizer":  # asked for while a copy is being built
            raise AttributeError(name)
        return getattr(self._optimizer, name)

    def create_state(self, index: int, weight: NDArray) -> Any:
        return self._optimizer.create_state(index, weight)

    def create_state_multi_precision(self, index: int, weight: NDArray) -> Any:
        return self._optimizer.create_state_multi_precision(index, weight)

    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        grouped_allreduce_(grad if isinstance(grad, list | tuple) else [grad])
        self._optimizer.update(index, weight, grad, state)

    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        grouped_allreduce_(grad if isinstance(grad, list | tuple) else [grad])
        self._optimizer.update_multi_precision(index, weight, grad, state)

    def set_learning_rate(self, lr: float) -> None:
        self._optimizer.set_learning_rate(lr)

    def set_lr_mult(self, args_lr_mult: dict[Any, float]) -> None:
        self._optimizer.set_lr_mult(args_lr_mult)

    def set_wd_mult(self, args_wd_mult: dict[Any, float]) -> None:
        self._optimizer.set_wd_mult(args_wd_mult)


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


def _choose_op(average: bool | None, op: int | None) -> int:
    if op is None:
        return Average if average is None or average else Sum
    if average is not None:
        raise UsageError("Pass op or average, not both.")
    if op not in list(_Op):
        raise UsageError(
            f"hvdgluon does not provide op={op!r} (Adasum is 2). "
            "Use hvd.Average, Sum, Min, Max or Product."
        )
    return op


def _values(tensor: Any, call: str, process_set: Any) -> np.ndarray:
    check_whole_job(process_set)
    if not isinstance(tensor, NDArray):
        raise UsageError(
            f"{call}() takes an NDArray, not a {type(tensor).__name__}. Wrap it in mx.nd.array(), "
            "or use allgather_object()."
        )
    return read(tensor)


def _overwrite(tensor: NDArray, values: NDArray) -> NDArray:
    with mx.autograd.pause():
        values.as_nd_ndarray().copyto(tensor.as_nd_ndarray())
    return tensor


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
