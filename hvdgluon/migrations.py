"""Reading what earlier releases have stored. Each function returns today's form.

Format 1 is that of two releases, of which the second only added fields.
"""

from typing import Any

import numpy as np
from mxnet import lr_scheduler

from hvdgluon.optim import attributes
from hvdgluon.tensors.layout import Layout
from hvdgluon.tensors.randomness import derive_seed
from hvdgluon.tensors.rows import read_rows

CHECKPOINT_FORMAT = STATES_FORMAT = LOADER_FORMAT = 2

_SCHEDULER_PROGRESS = ("base_lr", "count", "cur_step_ind")
_RESIDUAL_WITH_TABLES = "residual with tables"


def loader_state(state: Any) -> Any:
    if state.get("format") != 1:
        return state
    return {**state, "format": 2, "order_checksum": None, "is_in_loop": False}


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
