"""The files of `save_states` and `load_states`."""

import os
import pickle
from pathlib import Path
from typing import IO, Any

from hvdgluon.errors import UsageError
from hvdgluon.internals.optimizers import update_counts
from hvdgluon.state import archive, attributes
from hvdgluon.state.optimizer import OptimizerState
from hvdgluon.updates.settings import NOT_STATE

_KIND = "optimizer state"
_FORMAT = 1
_PICKLE_MARK = b"\x80"


def save(captured: dict[str, Any], path: str | os.PathLike) -> None:
    content = archive.flatten(captured)
    with archive.replacing(Path(path)) as file:
        archive.write(file, _KIND, _FORMAT, content)


def load(state: OptimizerState, path: str | os.PathLike, allow_pickle: bool) -> None:
    with open(path, "rb") as file:
        is_pickle = file.read(1) == _PICKLE_MARK
        file.seek(0)
        if is_pickle and not allow_pickle:
            raise UsageError(
                f"{path} is a stock Gluon states file. That is a pickle, and loading one can run "
                "any code. If you trust it, call load_states(path, allow_pickle=True)."
            )
        saved = (
            _from_stock(state, file) if is_pickle else archive.read(file, _KIND, _FORMAT, str(path))
        )
    state.restore(saved)


def _from_stock(state: OptimizerState, file: IO[bytes]) -> dict[str, Any]:
    """Gluon's file knows parameters only by their position among the sorted names."""
    states, optimizer = pickle.load(file)
    if any(number >= len(state.parameters) for number in states):
        raise UsageError(
            "The states file has more parameters than this trainer. Build the same net, and pass "
            "the trainer the same parameters."
        )
    counts = update_counts(optimizer)
    return {
        "optimizer": attributes.capture(optimizer, NOT_STATE),
        "loss_scaler": None,
        "has_arrays": True,
        "parameters": [
            {"name": state.parameters[number].name, "shape": _shape(states.get(number), optimizer)}
            | ({"updates": counts[number]} if number in counts else {})
            | ({"state": states[number]} if number in states else {})
            for number in state.order
        ],
    }


def _shape(state: Any, optimizer: Any) -> list[int] | None:
    """The weight's shape, as far as the state tells: these optimizers' arrays have that shape."""
    if type(optimizer).__module__ != "mxnet.optimizer.optimizer":
        return None
    if isinstance(state, tuple | list):
        return next(filter(None, (_shape(part, optimizer) for part in state)), None)
    return None if state is None else list(state.shape)
