"""One view of the two things that update weights: a gluon.Trainer, and a Module."""

from typing import Any, NamedTuple

import mxnet as mx
from mxnet.gluon import Parameter, Trainer
from mxnet.ndarray import NDArray

from hvdgluon.tensors.optimizers import is_distributed
from hvdgluon.tensors.parameters import is_initialized, storage_types

Learner = Any
"""A gluon.Trainer or a Module."""

_STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_var")


class Weight(NamedTuple):
    """Its arrays on each device. A sparsely stored weight has no `values` here."""

    name: str
    shape: tuple[int, ...]
    values: list[NDArray]
    gradients: list[NDArray]
    parameter: Parameter | None = None


def weights_of(learner: Learner) -> list[Weight]:
    """Frozen weights have no gradients. Constants and running statistics are left out."""
    if isinstance(learner, Trainer):
        return gluon_weights(learner._params)
    group = learner._exec_group
    arrays = zip(group.param_names, group.param_arrays, group.grad_arrays, strict=True)
    return [
        Weight(
            name,
            values[0].shape,
            values if values[0].stype == "default" else [],
            [gradient for gradient in gradients if gradient is not None],
        )
        for name, values, gradients in arrays
    ]


def gluon_weights(parameters: list[Parameter]) -> list[Weight]:
    return [
        Weight(
            p.name,
            p.shape,
            p.list_data() if storage_types(p)[0] == "default" else [],
            [] if p.grad_req == "null" else p.list_grad(),
            p,
        )
        for p in parameters
        if is_initialized(p) and p._differentiable and not p.name.endswith(_STATISTICS)
    ]


def devices_of(learner: Learner) -> list[mx.Context]:
    return learner._contexts if isinstance(learner, Trainer) else learner._context


def given_optimizer(learner: Learner) -> mx.optimizer.Optimizer:
    """The Modules of one BucketingModule share it."""
    return learner._optimizer


def optimizer_of(learner: Learner) -> mx.optimizer.Optimizer:
    """The one that updates, which may be inside a DistributedOptimizer."""
    optimizer = learner._optimizer
    return vars(optimizer)["_optimizer"] if is_distributed(optimizer) else optimizer


def distributed_store(learner: Learner) -> Any:
    """The store of a stock learner that has taken a step, if it spans the job."""
    store = learner._kvstore
    return store if store and ("dist" in store.type or store.type == "horovod") else None


def updates_in_store(learner: Learner) -> bool:
    return bool(learner._kvstore and learner._update_on_kvstore)


def is_stock_horovod(learner: Learner) -> bool:
    return hasattr(learner, "_average_in_framework")


def own_scale(learner: Learner) -> float:
    """The script's rescale_grad, without the factor by which Horovod makes a mean of a sum."""
    holder = learner if isinstance(learner, Trainer) else learner._optimizer
    scale = learner._scale if holder is learner else optimizer_of(learner).rescale_grad
    if vars(holder).get("_average_in_framework"):
        return scale * holder._process_set.size() / holder._gradient_predivide_factor
    return scale
