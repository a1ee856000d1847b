"""An optimizer's state by parameter index, as it moves between workers, servers and Redis."""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from mxnet.optimizer import Optimizer

from hvdgluon.optim import attributes, settings
from hvdgluon.tensors.optimizers import set_update_counts, update_counts

States = dict[int, Any]
"""By parameter index, what the optimizer's create_state returns: arrays, often in tuples."""


class Snapshot(TypedDict):
    """The dicts and `multipliers` go by parameter index. Redis stores the values in this order."""

    weights: dict[int, np.ndarray]
    """Empty where the net itself has the current weights."""
    states: States
    counts: dict[int, int]
    optimizer: dict[str, Any]
    """The optimizer's other attributes, and its scheduler's."""
    multipliers: list[tuple[float, float]]


def snapshot_of(
    optimizer: Optimizer,
    param_count: int,
    states: States,
    weights: dict[int, np.ndarray] | None = None,
) -> Snapshot:
    return Snapshot(
        weights=weights or {},
        states=states,
        counts=dict(update_counts(optimizer)),
        optimizer=attributes.capture(optimizer, settings.NOT_STATE),
        multipliers=settings.plain_multipliers(optimizer, param_count),
    )


def values_of(state: Snapshot) -> tuple:
    return tuple(state[key] for key in Snapshot.__annotations__)  # type: ignore[literal-required]


def snapshot_from_values(*values: Any) -> Snapshot:
    weights, states, counts, optimizer, multipliers = values
    return Snapshot(
        weights=weights, states=states, counts=counts, optimizer=optimizer, multipliers=multipliers
    )


def num_update_of(state: Snapshot) -> int:
    return int(state["optimizer"]["attributes"]["num_update"])


def configure(optimizer: Optimizer, changes: Mapping[str, Any]) -> None:
    """Set some scalar attributes, and perhaps "multipliers" and "counts"."""
    scalars = dict(changes)
    parameters = optimizer.param_dict.values()
    for parameter, pair in zip(parameters, scalars.pop("multipliers", ()), strict=False):
        parameter.lr_mult, parameter.wd_mult = pair
    if "counts" in scalars:
        set_update_counts(optimizer, dict(scalars.pop("counts")))
    vars(optimizer).update(scalars)


def map_arrays(function: Callable[..., NDArray], *states: Any) -> Any:
    """Over the arrays that lie at the same place in states of one form."""
    if isinstance(states[0], tuple):
        return tuple(map_arrays(function, *items) for items in zip(*states, strict=True))
    return function(*states) if isinstance(states[0], NDArray) else states[0]


def copy_state(state: Any, ctx: mx.Context) -> Any:
    if isinstance(state, NDArray):
        return state.copyto(ctx)
    if isinstance(state, list | tuple):
        items = [copy_state(item, ctx) for item in state]
        return items if isinstance(state, list) else tuple(items)
    if isinstance(state, dict):
        return {key: copy_state(item, ctx) for key, item in state.items()}
    return state.copy() if isinstance(state, np.ndarray) else state
