"""An optimizer's state as files hold it, which knows parameters by name and not by index."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hvdgluon.optim import attributes
from hvdgluon.optim.state import Snapshot


class Named(NamedTuple):
    param_index: int
    name: str
    shape: list[int] | None


def to_stored(state: Snapshot, parameters: Sequence[Named], scaler: Any = None) -> dict[str, Any]:
    counts, states = state["counts"], state["states"]
    return {
        "optimizer": state["optimizer"],
        "loss_scaler": attributes.capture(scaler) if scaler else None,
        "has_arrays": True,
        "built_with_momentum": False,
        "initial": [],
        "parameters": [
            {"name": name, "shape": shape}
            | ({"updates": counts[index]} if index in counts else {})
            | ({"state": states[index]} if index in states else {})
            for index, name, shape in parameters
        ],
    }


def by_index(entries: dict[int, dict[str, Any]], key: str) -> dict[int, Any]:
    """One field of each stored parameter that has it."""
    return {index: entry[key] for index, entry in entries.items() if key in entry}
