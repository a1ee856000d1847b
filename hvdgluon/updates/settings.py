"""What an optimizer's next update depends on, apart from its arrays."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from mxnet.optimizer import Optimizer

from hvdgluon.gradients.layout import Spec
from hvdgluon.internals.optimizers import COUNT_ATTRIBUTES
from kvstore.placement import balance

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


def server_homes(optimizer: Optimizer, specs: Sequence[Spec], servers: int) -> list[int]:
    """A server for each whole tensor."""
    # Such an optimizer may relate one tensor to another, which needs them in one place.
    together = not is_built_in(optimizer) or type(optimizer).__name__ == "LBSGD"
    return balance([spec.size for spec in specs], 1 if together else servers)


def current_rate(optimizer: Optimizer) -> float | None:
    """None where the scheduler has no value, as an inverse square root has none at update 0."""
    try:
        return float(optimizer.learning_rate)
    except (ArithmeticError, ValueError):
        if optimizer.num_update > 0:
            raise
        return None


def multipliers(optimizer: Optimizer) -> list[tuple[float, float]]:
    return list(map(_MULTIPLIERS, optimizer.param_dict.values()))


def hyperparameters(optimizer: Optimizer) -> dict[str, Any]:
    """The scalar attributes, such as wd and momentum, that a user may change between steps."""
    return {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in vars(optimizer).items()
        if isinstance(value, _SCALARS) and name not in PER_STEP
    }
