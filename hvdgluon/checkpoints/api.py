"""`save_checkpoint` and `load_checkpoint`."""

import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import mxnet as mx
from mxnet.gluon import Block

from hvdgluon.asynchronous.base import IndependentTrainer, SharedProgress
from hvdgluon.checkpoints import background as writer
from hvdgluon.checkpoints import files, generators, independent, nets
from hvdgluon.checkpoints.folder import Folder
from hvdgluon.errors import UsageError
from hvdgluon.group.group import Group
from hvdgluon.job import current_group, current_job
from hvdgluon.state import archive
from hvdgluon.state.statistics import average_statistics
from hvdgluon.trainers.progress import Progress
from hvdgluon.trainers.trainer import progress_of

if TYPE_CHECKING:
    from hvdgluon.checkpoints.in_redis import RedisCheckpoints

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

    With an AsyncTrainer or an ElasticTrainer, one worker calls it alone, for the shared model.

    Args:
        target: a folder or a Redis URL. Each save adds a checkpoint to it, whole or not at all.
        net, trainer, loader: what to save. The net's batch-norm statistics are first averaged.
        extra: rank 0's own values: JSON-like ones, tuples, bytes and arrays.
        keep: how many checkpoints stay there.
        background: return once the state is copied. If the write then fails, the next
            checkpoint call raises, or the process exits with an error.
    """
    call = "save_checkpoint"
    _check_arguments(target, net, loader)
    if not isinstance(keep, Integral) or keep < 1:
        raise UsageError(f"keep must be a whole number from 1, not {keep!r}.")
    store = open_target(target)

    def save(capture: Callable[[], tuple[bytes, dict[str, Any]]]) -> None:
        writer.finish()
        nets.check_initialized(net)
        weights, state = capture()
        flattened = archive.flatten(state | {"extra": extra})

        def write() -> None:
            store.write(files.pack(weights, flattened), keep)

        if background:
            writer.start(write)
        else:
            write()

    progress = _progress_of(trainer)
    if progress:
        nets.check_holds(net, progress.optimizer.parameters)
    position = None if loader is None else loader.state_dict()
    if isinstance(progress, SharedProgress):
        save(partial(independent.capture, net, progress, position))
        return
    group = current_group()
    average_statistics(group, list(net.collect_params().values()), call)
    loaders = group.allgather(position, call)
    state = {
        "ranks": group.size,
        "loader": loaders[:1] if loaders.count(loaders[0]) == group.size else loaders,
        "generators": group.allgather(generators.capture(), call),
        "trainer": progress and progress.capture(call),
    }

    def capture() -> tuple[bytes, dict[str, Any]]:
        optimizer = progress.optimizer.capture() if progress else None
        return files.weights_of(net), state | {"optimizer": optimizer}

    group.on_root(partial(save, capture), call)


def load_checkpoint(target: Target, net: Block, trainer: Any = None, loader: Any = None) -> Any:
    """Resume from the newest checkpoint, and return its `extra`. All ranks call it together.

    The job may have another size and engine than the one that saved. Only rank 0 reads `target`.
    Every rank raises FileNotFoundError if there is no checkpoint yet, and ValueError, with nothing
    changed, if it is damaged, of another model or of a newer format.
    """
    call = "load_checkpoint"
    _check_arguments(target, net, loader)
    progress, store = _progress_of(trainer), open_target(target)
    group = progress.group if isinstance(progress, SharedProgress) else current_group()

    def read() -> tuple[str, dict[str, bytes]]:
        writer.finish()
        label, found = store.read()
        return label, files.verify(label, found)

    weights, state = _unpack(*(group.on_root(read, call) if group else read()))
    restores: list[Callable[[], None]] = []
    with ExitStack() as undo:
        problem = None
        try:
            restores.append(nets.prepare(net, weights, current_job().ctx))
            if progress:
                restores.append(progress.optimizer.prepare(_saved(state["optimizer"], "trainer")))
            if isinstance(progress, SharedProgress):
                restores.append(independent.prepare(progress, state["trainer"]))
            elif progress:
                restores.append(progress.prepare(state["trainer"]))
            if loader is not None:
                undo.callback(loader.load_state_dict, loader.state_dict())
                loader.load_state_dict(_own_position(state["loader"], current_group()))
        except UsageError as error:
            problem = str(error)
        for found in filter(None, group.allgather(problem, call) if group else [problem]):
            raise UsageError(found)
        undo.pop_all()
    for restore in restores:
        restore()
    # Loading weights alone is no resume.
    if group and state["generators"] and (progress or loader is not None):
        generators.restore(state["generators"], group.rank)
    if isinstance(progress, Progress):
        progress.dropout.reseed()
    return state["extra"]


def _unpack(label: str, found: dict[str, bytes]) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        return files.unpack(label, found)
    except mx.MXNetError:
        if not mx.util.is_np_shape():
            raise
    # A Redis primary never runs in NumPy mode, and MXNet reads a file only in the mode it wrote it.
    with mx.util.np_array(False), mx.util.np_shape(False):
        return files.unpack(label, found)


def _progress_of(trainer: Any) -> Progress | SharedProgress | None:
    if isinstance(trainer, IndependentTrainer):
        return SharedProgress(trainer)
    return None if trainer is None else progress_of(trainer)


def open_target(target: Target) -> "Folder | RedisCheckpoints":
    if "://" not in str(target):
        return Folder(target)
    from hvdgluon.checkpoints.in_redis import RedisCheckpoints  # only now is redis-py needed

    return RedisCheckpoints(str(target))


def _check_arguments(target: Any, net: Any, loader: Any) -> None:
    if not isinstance(target, str | os.PathLike) or not os.fspath(target):
        raise UsageError("The checkpoint's target must be the path of a folder, or a Redis URL.")
    if isinstance(target, os.PathLike) and re.match(r"rediss?:/", str(target)):
        raise UsageError("A Path breaks a Redis URL. Pass the URL as a string.")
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
