"""Reading what earlier releases and the stock trainers have stored, into the form of today.

Format 1 is that of two releases, of which the second only added fields.
"""

import pickle
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
from mxnet import lr_scheduler

from hvdgluon.errors import UsageError
from hvdgluon.optim import attributes
from hvdgluon.optim.settings import NOT_STATE
from hvdgluon.optim.state import snapshot_from_values
from hvdgluon.optim.stored import Named, to_stored
from hvdgluon.tensors.layout import Layout
from hvdgluon.tensors.optimizers import update_counts
from hvdgluon.tensors.randomness import derive_seed
from hvdgluon.tensors.rows import read_rows

CHECKPOINT_FORMAT = STATES_FORMAT = LOADER_FORMAT = 2

_SCHEDULER_PROGRESS = ("base_lr", "count", "cur_step_ind")
_RESIDUAL_WITH_TABLES = "residual with tables"


def loader_state(state: Any) -> Any:
    if state.get("format") != 1:
        return state
    return {**state, "format": 2, "order_checksum": None}


def optimizer_state(state: dict[str, Any], version: int) -> dict[str, Any]:
    """Format 1 does not tell how the run began, except for the arguments of MXNet's schedulers."""
    if version > 1:
        return state
    scheduler, initial = state["optimizer"]["attributes"].get("lr_scheduler"), []
    if scheduler and hasattr(lr_scheduler, attributes.class_name(scheduler)):
        arguments = {
            k: v for k, v in scheduler["attributes"].items() if k not in _SCHEDULER_PROGRESS
        }
        only_scheduler = {"lr_scheduler": scheduler | {"attributes": arguments}}
        initial = [{"optimizer": state["optimizer"] | {"attributes": only_scheduler}}]
    return {"built_with_momentum": False, **state, "initial": initial}


def checkpoint(state: dict[str, Any], version: int) -> dict[str, Any]:
    if version > 1 or state["trainer"] is None:
        return state
    trainer, generators = dict(state["trainer"]), state["generators"]
    if trainer["batches"]:  # the trainer seeded after its steps, so the saved seeds may be equal
        generators = [
            own | {"mxnet": derive_seed(own["mxnet"], rank)} for rank, own in enumerate(generators)
        ]
    trainer["parameters"] = [
        {"grad_req": "null" if own["frozen"] else None, **own} for own in trainer["parameters"]
    ]
    if window := trainer["window"]:
        gradients = [_gradient(gradient) for gradient in window["gradients"]]
        trainer["window"] = {"left_over": [], **window, "gradients": gradients}
    if "noise" not in trainer and "residual" in trainer["compression"]:
        trainer["compression"][_RESIDUAL_WITH_TABLES] = trainer["compression"].pop("residual")
    optimizer = optimizer_state(state["optimizer"], version)
    return state | {"trainer": trainer, "optimizer": optimizer, "generators": generators}


def compression_memory(memory: dict[str, np.ndarray], layout: Layout) -> dict[str, np.ndarray]:
    """The first release gave sparse gradients a segment too. Only the layout tells where."""
    values, earlier = memory.get(_RESIDUAL_WITH_TABLES), Layout(layout.specs)
    if values is None or len(values) != earlier.length:
        return memory
    residual = np.zeros(layout.length, np.float32)
    for index, segment in layout.segments.items():
        segment.values(residual)[:] = earlier.segments[index].values(values)
    return memory | {"residual": residual}


def _gradient(array: Any) -> dict[str, Any] | None:
    if array is None:
        return None
    ids, values = read_rows(array.as_nd_ndarray())
    return {"rows": None if array.stype == "default" else ids, "values": values}


def stock_states(file: IO[bytes], names: Mapping[int, str]) -> dict[str, Any]:
    """Gluon's file knows parameters only by their position among the sorted names."""
    states, optimizer = pickle.load(file)
    if any(index not in names for index in states):
        raise UsageError(
            "The states file has more parameters than this trainer. Build the same net, and pass "
            "the trainer the same parameters."
        )
    named = [
        Named(index, name, _shape(states.get(index), optimizer)) for index, name in names.items()
    ]
    captured = attributes.capture(optimizer, NOT_STATE)
    return to_stored(
        snapshot_from_values({}, states, update_counts(optimizer), captured, []), named
    )


def _shape(state: Any, optimizer: Any) -> list[int] | None:
    """The weight's shape, as far as the state tells: these optimizers' arrays have that shape."""
    if type(optimizer).__module__ != "mxnet.optimizer.optimizer":
        return None
    if isinstance(state, tuple | list):
        return next(filter(None, (_shape(part, optimizer) for part in state)), None)
    return None if state is None else list(state.shape)
