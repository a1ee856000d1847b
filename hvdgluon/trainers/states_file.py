"""The files of `save_states` and `load_states`."""

import os
import pickle
from pathlib import Path
from typing import IO, Any

from hvdgluon import migrations
from hvdgluon.errors import UsageError
from hvdgluon.optim.attributes import capture
from hvdgluon.optim.settings import NOT_STATE
from hvdgluon.optim.state import snapshot_from_values
from hvdgluon.storage import archive
from hvdgluon.storage.atomic import replacing
from hvdgluon.tensors.optimizers import update_counts
from hvdgluon.trainers.optimizer_state import Named, OptimizerState, to_stored

_KIND = "optimizer state"
_PICKLE_MARK = b"\x80"


def save(captured: dict[str, Any], path: str | os.PathLike) -> None:
    content = archive.flatten(captured)
    with replacing(Path(path)) as temporary, open(temporary, "wb") as file:
        archive.write(file, _KIND, migrations.STATES_FORMAT, content)


def read(state: OptimizerState, path: str | os.PathLike, allow_pickle: bool) -> dict[str, Any]:
    with open(path, "rb") as file:
        is_pickle = file.read(1) == _PICKLE_MARK
        file.seek(0)
        if is_pickle and not allow_pickle:
            raise UsageError(
                f"{path} is a stock Gluon states file. That is a pickle, and loading one can run "
                "any code. If you trust it, call load_states(path, allow_pickle=True)."
            )
        if is_pickle:
            return _from_stock(state, file)
        return migrations.optimizer_state(
            *archive.read(file, _KIND, migrations.STATES_FORMAT, str(path))
        )


def _from_stock(state: OptimizerState, file: IO[bytes]) -> dict[str, Any]:
    """Gluon's file knows parameters only by their position among the sorted names."""
    states, optimizer = pickle.load(file)
    if any(index >= len(state.parameters) for index in states):
        raise UsageError(
            "The states file has more parameters than this trainer. Build the same net, and pass "
            "the trainer the same parameters."
        )
    named = [
        Named(index, state.parameters[index].name, _shape(states.get(index), optimizer))
        for index in state.order
    ]
    attributes = capture(optimizer, NOT_STATE)
    return to_stored(
        snapshot_from_values({}, states, update_counts(optimizer), attributes, []), named
    )


def _shape(state: Any, optimizer: Any) -> list[int] | None:
    """The weight's shape, as far as the state tells: these optimizers' arrays have that shape."""
    if type(optimizer).__module__ != "mxnet.optimizer.optimizer":
        return None
    if isinstance(state, tuple | list):
        return next(filter(None, (_shape(part, optimizer) for part in state)), None)
    return None if state is None else list(state.shape)
