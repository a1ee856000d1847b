"""The model and its optimizer as JSON, which the first worker leaves in Redis."""

import json
from collections.abc import Sequence
from typing import Any

import mxnet as mx
from mxnet.gluon import Parameter
from mxnet.optimizer import Optimizer

from hvdgluon.errors import UsageError
from hvdgluon.optim import attributes, settings
from hvdgluon.storage import archive, codec
from hvdgluon.tensors.layout import Layout, TensorSpec

FORMAT = 1
Description = dict[str, Any]


def of_optimizer(optimizer: Optimizer, param_count: int) -> Description:
    for kind, module in (
        (type(optimizer), mx.optimizer),
        (type(optimizer.lr_scheduler), mx.lr_scheduler),
    ):
        if getattr(module, kind.__name__, kind) is not kind:
            raise UsageError(
                f"Through Redis only a class's name travels, so the primary would take MXNet's "
                f"{kind.__name__} for yours. Give yours another name."
            )
    arrays: dict[str, Any] = {}
    captured = attributes.capture(optimizer, settings.NOT_STATE)
    if attributes.leaves_out_code(captured):
        raise UsageError(
            "Through Redis the optimizer travels as JSON, so it cannot hold functions. Make its "
            "scheduler a subclass of LRScheduler, and pass that module to `serve --import`."
        )
    return _as_json(
        format=FORMAT,
        optimizer=codec.flatten(captured, arrays),
        arrays={name: array.tolist() for name, array in arrays.items()},
        multipliers=settings.plain_multipliers(optimizer, param_count),
    )


def of_model(
    parameters: Sequence[Parameter], places: Sequence[str], order: Sequence[int], layout: Layout
) -> Description:
    """The lists go by parameter index. `places` are the names for a weights file."""
    return _as_json(
        names=[parameter.name for parameter in parameters],
        places=places,
        order=order,
        shapes=[parameter.shape for parameter in parameters],
        trained=[(spec.param_index, spec.sparse) for spec in layout.specs],
    )


def _as_json(**parts: Any) -> Description:
    return json.loads(json.dumps(parts))


def check_same(own: Description, registered: Description, label: str) -> None:
    """Names may differ, because Gluon numbers layers as it creates them."""
    archive.check_version(registered["format"], FORMAT, label)
    for part in ("shapes", "order", "trained", "optimizer", "arrays", "multipliers"):
        if difference := _first_difference(own[part], registered[part], part):
            raise UsageError(
                f"{label} holds another model or optimizer: {difference}. Build them as the first "
                "worker did, or use a new name (#name at the end of the URL)."
            )


def _first_difference(own: Any, theirs: Any, place: str) -> str | None:
    if own == theirs:
        return None
    if isinstance(own, dict) and isinstance(theirs, dict):
        parts = [(own.get(key), theirs.get(key), f"{place}.{key}") for key in own | theirs]
    elif place in ("shapes", "multipliers") and len(own) == len(theirs):
        parts = [(*pair, f"{place}[{i}]") for i, pair in enumerate(zip(own, theirs, strict=True))]
    elif place == "shapes":
        return f"the number of parameters is {len(own)} here and {len(theirs)} there"
    else:
        parts = []
    found = next(filter(None, (_first_difference(*part) for part in parts)), None)
    name = place.replace(".attributes", "").replace(".$object", "")
    return found or f"{name} is {own} here and {theirs} there"


def specs_of(described: Description) -> list[TensorSpec]:
    shapes = described["shapes"]
    return [
        TensorSpec(n, tuple(shapes[n]), "float32", sparse) for n, sparse in described["trained"]
    ]


def build_optimizer(captured: dict[str, Any]) -> Optimizer:
    """Only from a class that this process has loaded: Redis must not choose code."""
    name = attributes.class_name(captured)
    kinds = (kind for kind in attributes.subclasses(Optimizer) if kind.__name__ == name)
    if (kind := next(kinds, None)) is None:
        raise UsageError(f"The workers use the optimizer {name}. Pass its module with --import.")
    optimizer: Optimizer = object.__new__(kind)
    Optimizer.__init__(optimizer)
    try:
        attributes.assign(attributes.prepare(optimizer, captured))
    except UsageError:
        raise UsageError(
            "The workers use a scheduler of their own, or their optimizer holds another object. "
            "Pass a scheduler's module with --import. Keep other state in containers and arrays."
        ) from None
    return optimizer
