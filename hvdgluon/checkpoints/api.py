"""`save_checkpoint` and `load_checkpoint`."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from numbers import Integral
from typing import Any

from mxnet.gluon import Block

from hvdgluon.checkpoints import background as writer
from hvdgluon.checkpoints import files, generators, nets
from hvdgluon.checkpoints.folder import Folder
from hvdgluon.errors import UsageError
from hvdgluon.group.group import Group
from hvdgluon.job import current_group, current_job
from hvdgluon.state import archive
from hvdgluon.state.statistics import average_statistics
from hvdgluon.trainers.trainer import progress_of

Target = str | os.PathLike


def save_checkpoint(
    target: Target,
    net: Block,
    trainer: Any = None,
    loader: Any = None,
    extra: Any = None,
    *,
    keep: int = 3,
    background: bool = False,
) -> None:
    """Save all that a run needs to go on. All ranks call it together, and rank 0 writes.

    Args:
        target: a folder. Each save adds a numbered checkpoint to it, whole or not at all.
        net, trainer, loader: what to save. The net's batch-norm statistics are first averaged.
        extra: rank 0's own values: JSON-like ones, tuples, bytes and arrays.
        keep: how many checkpoints stay in the folder.
        background: return once the state is copied. If the write then fails, the next
            checkpoint call raises, or the process exits with an error.
    """
    call = "save_checkpoint"
    _check_arguments(target, net, loader)
    if not isinstance(keep, Integral) or keep < 1:
        raise UsageError(f"keep must be a whole number from 1, not {keep!r}.")
    progress = None if trainer is None else progress_of(trainer)
    if progress:
        nets.check_holds(net, progress.optimizer.parameters)
    group = current_group()
    average_statistics(group, list(net.collect_params().values()), call)
    loaders = group.allgather(None if loader is None else loader.state_dict(), call)
    state = {
        "ranks": group.size,
        "loader": loaders[:1] if loaders.count(loaders[0]) == group.size else loaders,
        "generators": group.allgather(generators.capture(), call),
        "trainer": progress and progress.capture(call),
        "extra": extra,
    }

    def save() -> None:
        writer.finish()
        nets.check_initialized(net)
        state["optimizer"] = progress and progress.optimizer.capture()
        copies = (files.weights_of(net), archive.flatten(state))
        folder = Folder(target)

        def write() -> None:
            folder.write(files.pack(*copies), keep)

        if background:
            writer.start(write)
        else:
            write()

    group.on_root(save, call)


def load_checkpoint(target: Target, net: Block, trainer: Any = None, loader: Any = None) -> Any:
    """Resume from the newest checkpoint, and return its `extra`. All ranks call it together.

    The job may have another size and engine than the one that saved. Only rank 0 reads `target`.
    Every rank raises FileNotFoundError if there is no checkpoint yet, and ValueError, with nothing
    changed, if it is damaged, of another model or of a newer format.
    """
    call = "load_checkpoint"
    _check_arguments(target, net, loader)
    progress = None if trainer is None else progress_of(trainer)
    group = current_group()

    def read() -> tuple[str, dict[str, bytes]]:
        writer.finish()
        label, found = Folder(target).read()
        return label, files.verify(label, found)

    weights, state = files.unpack(*group.on_root(read, call))
    restores: list[Callable[[], None]] = []
    with ExitStack() as undo:
        problem = None
        try:
            restores.append(nets.prepare(net, weights, current_job().ctx))
            if progress:
                restores.append(progress.optimizer.prepare(_saved(state["optimizer"], "trainer")))
                restores.append(progress.prepare(state["trainer"]))
            if loader is not None:
                undo.callback(loader.load_state_dict, loader.state_dict())
                loader.load_state_dict(_own_position(state["loader"], group))
        except UsageError as error:
            problem = str(error)
        for found in filter(None, group.allgather(problem, call)):
            raise UsageError(found)
        undo.pop_all()
    for restore in restores:
        restore()
    if progress or loader is not None:  # loading weights alone is no resume
        generators.restore(state["generators"], group.rank)
    if progress:
        progress.dropout.reseed()
    return state["extra"]


def _check_arguments(target: Any, net: Any, loader: Any) -> None:
    if not isinstance(target, str | os.PathLike) or not os.fspath(target) or "://" in str(target):
        raise UsageError("The checkpoint's target must be the path of a folder.")
    nets.check_net(net)
    if loader is not None and not hasattr(loader, "load_state_dict"):
        raise UsageError(
            f"A {type(loader).__name__} cannot tell its position. Use hvdgluon.DataLoader, or "
            "leave the loader out and keep the epoch in `extra`."
        )


def _saved(part: Any, name: str) -> Any:
    if part is None:
        raise UsageError(f"The checkpoint was saved without a {name}. Load it without one.")
    return part


def _own_position(positions: list[Any], group: Group) -> Any:
    if len(positions) not in (1, group.size):
        raise UsageError(
            f"Each of the {len(positions)} ranks that saved had data of its own, so {group.size} "
            "cannot take over their positions. Resume at that size, or leave the loader out."
        )
    return _saved(positions[group.rank % len(positions)], "loader")
