"""Horovod's collective calls on arrays. `process_set` must be the whole job's."""

import inspect
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from hvdgluon.comm.group import Group
from hvdgluon.comm.job import array_like, current_group
from hvdgluon.data.batching import share
from hvdgluon.errors import JobError, UsageError
from hvdgluon.horovod.matching import matcher
from hvdgluon.trainers.synchronous.conventions import check_whole_job


class _Op(IntEnum):
    """With Horovod's numbers, of which 2 is Adasum."""

    AVERAGE = 0
    SUM = 1
    MIN = 3
    MAX = 4
    PRODUCT = 5


Average, Sum, Min, Max, Product = _Op
_FOLDS: dict[int, np.ufunc] = {Min: np.minimum, Max: np.maximum, Product: np.multiply}


def allreduce(
    tensor: NDArray,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: Any = None,
    op: int | None = None,
) -> NDArray:
    """The mean of all ranks' tensors, or what `op` names, as a new array."""
    op, values = _choose_op(average, op), _values(tensor, "allreduce", process_set)
    reduce = _reduction(values, op, prescale_factor, postscale_factor)
    output = array_like(tensor, values)
    matcher().fill(output, name, f"allreduce {op} of {values.dtype} {values.shape}", reduce)
    return output


def allreduce_(tensor: NDArray, *args: Any, **options: Any) -> NDArray:
    """`allreduce`, in place."""
    return _overwrite(tensor, allreduce(tensor, *args, **options))


def broadcast(
    tensor: NDArray,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: Any = None,
) -> NDArray:
    """The root's tensor, as a new array."""
    values = _values(tensor, "broadcast", process_set)
    current_group().check_root(root_rank)
    output, form = array_like(tensor, values), f"{values.dtype} {values.shape} from {root_rank}"
    matcher().fill(output, name, f"broadcast of {form}", lambda g: g.broadcast(values, root_rank))
    return output


def broadcast_(tensor: NDArray, root_rank: int, *args: Any, **options: Any) -> NDArray:
    """`broadcast`, in place."""
    return _overwrite(tensor, broadcast(tensor, root_rank, *args, **options))


def allgather(
    tensor: NDArray, name: str | None = None, priority: int = 0, process_set: Any = None
) -> NDArray:
    """All ranks' tensors, joined on the first axis, whose length may differ."""
    values = np.atleast_1d(_values(tensor, "allgather", process_set))
    form = f"allgather of {values.dtype} rows {values.shape[1:]}"
    return array_like(
        tensor, np.concatenate(matcher().get(name, form, lambda g: g.allgather(values)))
    )


def alltoall(
    tensor: NDArray,
    splits: Any = None,
    name: str | None = None,
    priority: int = 0,
    process_set: Any = None,
) -> NDArray | tuple[NDArray, NDArray]:
    """Send each rank its run of rows. With `splits`, it also returns the lengths received."""
    values, group = _values(tensor, "alltoall", process_set), current_group()
    if isinstance(splits, NDArray) and splits.dtype != np.int32:
        raise UsageError(f"alltoall() takes splits as int32, not {np.dtype(splits.dtype)}.")
    given = splits.asnumpy() if isinstance(splits, NDArray) else splits
    lengths = [len(values) // group.size] * group.size if given is None else list(map(int, given))
    if (
        len(lengths) != group.size
        or sum(lengths) > len(values)
        or (given is None and len(values) % group.size)
    ):
        raise _SplitError(
            f"alltoall() cannot split {len(values)} rows into {lengths} for {group.size} ranks. "
            "Pass splits with one length for each rank."
        )
    parts = np.split(values, np.cumsum(lengths))[:-1]
    form = f"alltoall of {values.dtype} rows {values.shape[1:]}"
    own = [sent[group.rank] for sent in matcher().get(name, form, lambda g: g.allgather(parts))]
    output = array_like(tensor, np.concatenate(own))
    return output if splits is None else (output, mx.nd.array(list(map(len, own)), dtype="int32"))


def reducescatter(
    tensor: NDArray,
    op: int = Average,
    name: str | None = None,
    priority: int = 0,
    process_set: Any = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> NDArray:
    """This rank's run of the rows of `allreduce`."""
    values, group = _values(tensor, "reducescatter", process_set), current_group()
    if not tensor.ndim:
        raise UsageError("reducescatter() splits rows, so it takes no scalar. Use allreduce().")
    reduce = _reduction(values, _choose_op(None, op), prescale_factor, postscale_factor)
    total = matcher().get(name, f"reducescatter {op} of {values.dtype} {values.shape}", reduce)
    return array_like(tensor, total[share(0, len(total), group.rank, group.size)])


def _grouped(call: Callable[..., Any]) -> Callable[..., list[NDArray]]:
    def grouped(tensors: Sequence[NDArray], *args: Any, **options: Any) -> list[NDArray]:
        given = signature.bind(None, *args, **options).arguments
        name = given.pop("name", None)
        return [
            call(**given | {"tensor": tensor, "name": name and f"{name}_{number}"})
            for number, tensor in enumerate(tensors)
        ]

    signature = inspect.signature(allreduce if call is allreduce_ else call)
    return grouped


grouped_allreduce, grouped_allreduce_ = _grouped(allreduce), _grouped(allreduce_)
grouped_allgather, grouped_reducescatter = _grouped(allgather), _grouped(reducescatter)


class _SplitError(UsageError, JobError):
    """Scripts catch Horovod's as a ValueError or as a RuntimeError."""


def _reduction(
    values: np.ndarray, op: int, prescale: float, postscale: float
) -> Callable[[Group], np.ndarray]:
    def reduce(group: Group) -> np.ndarray:
        # The mean of float16 values may be finite where their sum is not.
        wide = values.astype("float32") if values.dtype == "float16" else values
        if prescale != 1:
            wide = (wide * prescale).astype(values.dtype).astype(wide.dtype)
        with np.errstate(all="ignore"):
            if op in _FOLDS:
                total = _FOLDS[op].reduce(group.allgather(wide, "allreduce"))
            else:
                total = group.total(wide, "allreduce")
            divisor = group.size if op == Average else 1
            scaled = total if postscale == divisor else total * postscale / divisor
            return np.asarray(scaled, values.dtype)

    return reduce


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
    return matcher().read(tensor)


def _overwrite(tensor: NDArray, values: NDArray) -> NDArray:
    with mx.autograd.pause():
        values.as_nd_ndarray().copyto(tensor.as_nd_ndarray())
    return tensor
