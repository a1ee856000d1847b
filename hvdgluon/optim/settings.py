"""What an optimizer's next update depends on, apart from its arrays."""

import operator
from typing import Any

import numpy as np
from mxnet.lr_scheduler import CosineScheduler, PolyScheduler
from mxnet.optimizer import Optimizer

from hvdgluon.tensors.optimizers import COUNT_ATTRIBUTES

NOT_STATE = ("param_dict", "sym_info", "allow_np_array", *COUNT_ATTRIBUTES)
"""Attributes that belong to this process's net, or that are kept per parameter."""
PER_STEP = ("lr", "lr_scheduler", "num_update", "rescale_grad")

_MULTIPLIERS = operator.attrgetter("lr_mult", "wd_mult")
_SCALARS = (type(None), bool, int, float, str, np.generic)


def is_built_in(optimizer: Optimizer) -> bool:
    """A user's subclass may do anything, so only the exact class counts."""
    return type(optimizer).__module__.startswith("mxnet.")


def may_draw_random_numbers(optimizer: Optimizer) -> bool:
    return not is_built_in(optimizer) or type(optimizer).__name__ == "SGLD"


def updates_rows_apart(optimizer: Optimizer) -> bool:
    """Whether it has an update for sparse gradients, which a table's shards can run alone."""
    return is_built_in(optimizer) and type(optimizer).__name__ in ("SGD", "Adam", "AdaGrad", "Ftrl")


def relates_tensors(optimizer: Optimizer) -> bool:
    """Whether one tensor's update may depend on another's, so that they need to be in one place."""
    return not is_built_in(optimizer) or type(optimizer).__name__ == "LBSGD"


def current_rate(optimizer: Optimizer) -> float | None:
    """None where the scheduler has no value, as an inverse square root has none at update 0."""
    try:
        return float(optimizer.learning_rate)
    except (ArithmeticError, ValueError):
        if optimizer.num_update > 0:
            raise
        return None


def catch_up_scheduler(optimizer: Optimizer) -> None:
    """Past their end, MXNet's cosine and polynomial schedules repeat the rate last asked for."""
    scheduler = optimizer.lr_scheduler
    if isinstance(scheduler, CosineScheduler | PolyScheduler) and (
        optimizer.num_update >= scheduler.max_update
    ):
        scheduler(scheduler.max_update)


def multipliers(optimizer: Optimizer, count: int) -> list[tuple[float, float]]:
    """lr_mult and wd_mult of the first `count` indices, as the optimizer itself would find them.

    An optimizer that trainers share knows only the parameters of the trainer that was built last.
    """
    found = list(map(_MULTIPLIERS, optimizer.param_dict.values()))
    for index in range(len(found), count):
        name = optimizer.idx2name.get(index)
        lr, wd = optimizer.lr_mult, optimizer.wd_mult
        found.append((lr.get(index, lr.get(name, 1.0)), wd.get(index, wd.get(name, 1.0))))
    return found[:count]


def plain_multipliers(optimizer: Optimizer, count: int) -> list[tuple[float, float]]:
    return [(float(lr), float(wd)) for lr, wd in multipliers(optimizer, count)]


def hyperparameters(optimizer: Optimizer) -> dict[str, Any]:
    """The scalar attributes, such as wd and momentum, that a user may change between steps."""
    return {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in vars(optimizer).items()
        if isinstance(value, _SCALARS) and name not in PER_STEP
    }
