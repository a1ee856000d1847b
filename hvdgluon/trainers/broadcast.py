"""Making the ranks' weights, optimizer state or batch-norm statistics equal."""

from collections.abc import Callable
from typing import Any

import mxnet as mx
from mxnet.gluon import Block, Parameter

from hvdgluon.comm.group import Group
from hvdgluon.comm.job import current_group
from hvdgluon.errors import UsageError
from hvdgluon.trainers.base import require_own_trainer
from hvdgluon.trainers.replicas import equalize, in_common_order, named
from hvdgluon.trainers.statistics import average_statistics


def broadcast_parameters(params: Any, root_rank: int = 0, prefix: str | None = None) -> None:
    """Give every rank the root's weights. All ranks call it together.

    Args:
        params: a dict or list of Parameters or NDArrays. Parameters whose shapes are deferred on
            every rank will initialise to equal values.
        root_rank: the rank to copy from.
        prefix: accepted for Horovod's sake. Calls need no distinct names here.
    """
    copy_parameters(params, root_rank, equalize)


def copy_parameters(
    params: Any, root_rank: int, copy: Callable[[Group, list[Parameter], int, str], list[int]]
) -> list[Parameter]:
    """`copy` handles the Parameters among `params`. Returns those that have no value yet."""
    call = "broadcast_parameters"
    group = current_group()
    group.check_root(root_rank)
    pairs = in_common_order(group, named(params, (Parameter, mx.nd.NDArray)), call)
    parameters = [item for _, item in pairs if isinstance(item, Parameter)]
    deferred = copy(group, parameters, root_rank, call)
    arrays = {name: item for name, item in pairs if not isinstance(item, Parameter)}
    if arrays:
        for name, values in group.broadcast(arrays, root_rank, call).items():
            if values.shape != arrays[name].shape:
                raise UsageError(
                    f"{name} has shape {arrays[name].shape} here and {values.shape} on the root. "
                    "Build the same model on every rank."
                )
            values.copyto(arrays[name].as_nd_ndarray())
    return [parameters[index] for index in deferred]


def broadcast_optimizer_state(trainer: Any, root_rank: int = 0) -> None:
    """Give every rank the root's optimizer state. All ranks call it together.

    That is its arrays, update counts, learning rate, scheduler position, other attributes and
    loss scale, whether or not the other ranks have any state yet.
    """
    require_own_trainer(trainer)
    trainer.broadcast_optimizer_state(root_rank, "broadcast_optimizer_state")


def average_batch_norm(net: Any) -> None:
    """Give every rank the mean of all ranks' running statistics. All ranks call it together.

    It takes a net or parameters. `Trainer` does this for its own at each update.
    """
    params = net.collect_params() if isinstance(net, Block) else net
    average_statistics(current_group(), [item for _, item in named(params)], "average_batch_norm")
