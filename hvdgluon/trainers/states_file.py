"""The files of `save_states` and `load_states`."""

import os
from pathlib import Path
from typing import Any

from hvdgluon import migrations
from hvdgluon.errors import UsageError
from hvdgluon.storage import archive
from hvdgluon.storage.atomic import replacing
from hvdgluon.trainers.optimizer_state import OptimizerState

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
            return migrations.stock_states(file, {i: state.parameters[i].name for i in state.order})
        return migrations.optimizer_state(
            *archive.read(file, _KIND, migrations.STATES_FORMAT, str(path))
        )
