"""`save_checkpoint` and `load_checkpoint`."""

import os
import re
from numbers import Integral
from typing import TYPE_CHECKING, Any

import mxnet as mx
from mxnet.gluon import Block

from hvdgluon.checkpoints import background as writer
from hvdgluon.checkpoints import files, generators, nets
from hvdgluon.checkpoints.folder import Folder
from hvdgluon.comm.group import Group
from hvdgluon.comm.job import current_group, current_job
from hvdgluon.errors import UsageError
from hvdgluon.storage import archive
from hvdgluon.trainers.base import state_of_trainer
from hvdgluon.trainers.statistics import average_statistics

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
    trainer_state = None if trainer is None else state_of_trainer(trainer)
    group = trainer_state.save_group if trainer_state else current_group()
    if trainer_state:
        nets.check_holds(net, trainer_state.optimizer.parameters)
    average_statistics(group, list(net.collect_params().values()), call)
    positions = group.allgather(None if loader is None else loader.state_dict(), call)
    # One asynchronous worker's generators would make all the others draw its numbers.
    is_whole_job = group is current_group()
    state: dict[str, Any] = {
        "ranks": group.size,
        "loader": positions[:1] if positions.count(positions[0]) == group.size else positions,
        "generators": group.allgather(generators.capture(), call) if is_whole_job else [],
        **(trainer_state.state_dict() if trainer_state else {"optimizer": None, "trainer": None}),
        "extra": extra,
    }

    def save() -> None:
        store = open_target(target)
        writer.finish()
        nets.check_initialized(net)
        weights = files.weights_of(net, state.pop("weights", {}))
        flattened = archive.flatten(state)

        def write() -> None:
            store.write(files.pack(weights, flattened), keep)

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
    trainer_state = None if trainer is None else state_of_trainer(trainer)
    group = trainer_state.load_group if trainer_state else current_group()
    weights, state = _unpack(*group.on_root(lambda: _read(target), call))
    problem = None
    try:
        nets.check_weights(net, weights)
        if trainer_state:
            trainer_state.check_state_dict(state)
        if loader is not None:
            position = _own_position(state["loader"], current_group())
            _check_position(loader, position)
    except UsageError as error:
        problem = str(error)
    for found in filter(None, group.allgather(problem, call)):
        raise UsageError(found)

    if loader is not None:
        loader.load_state_dict(position)
    nets.load_weights(net, weights, current_job().ctx)
    # A script that loads only the weights keeps its own generators.
    if state["generators"] and (trainer_state or loader is not None) and group is current_group():
        generators.restore(state["generators"], group.rank)
    if trainer_state:
        trainer_state.load_state_dict(state)
    return state["extra"]


def load_extra(target: Target) -> Any:
    """The `extra` of the newest checkpoint, for a program that needs it to build the net.

    It needs no job, and raises as `load_checkpoint` does.
    """
    _check_target(target)
    return _unpack(*_read(target))[1]["extra"]


def _read(target: Target) -> tuple[str, dict[str, bytes]]:
    writer.finish()
    label, found = open_target(target).read()
    return label, files.verify(label, found)


def _unpack(label: str, found: dict[str, bytes]) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        return files.unpack(label, found)
    except mx.MXNetError:
        if not mx.util.is_np_shape():
            raise
    # A Redis primary never runs in NumPy mode, and MXNet reads a file only in the mode it wrote it.
    with mx.util.np_array(False), mx.util.np_shape(False):
        return files.unpack(label, found)


def open_target(target: Target) -> "Folder | RedisCheckpoints":
    if "://" not in str(target):
        return Folder(target)
    from hvdgluon.checkpoints.in_redis import RedisCheckpoints  # only now is redis-py needed

    return RedisCheckpoints(str(target))


def _check_target(target: Any) -> None:
    if not isinstance(target, str | os.PathLike) or not os.fspath(target):
        raise UsageError("The checkpoint's target must be the path of a folder, or a Redis URL.")
    if isinstance(target, os.PathLike) and re.match(r"rediss?:/", str(target)):
        raise UsageError("A Path breaks a Redis URL. Pass the URL as a string.")


def _check_arguments(target: Any, net: Any, loader: Any) -> None:
    _check_target(target)
    nets.check_net(net)
    if loader is not None and not hasattr(loader, "load_state_dict"):
        raise UsageError(
            f"A {type(loader).__name__} cannot tell its position. Use hvdgluon.DataLoader, or "
            "leave the loader out and keep the epoch in `extra`."
        )


def _check_position(loader: Any, position: Any) -> None:
    """A user's own loader has no check, so it loads the position and is then put back."""
    if hasattr(loader, "check_state_dict"):
        loader.check_state_dict(position)
        return
    before = loader.state_dict()
    try:
        loader.load_state_dict(position)
    finally:
        loader.load_state_dict(before)


def _own_position(positions: list[Any], group: Group) -> Any:
    if len(positions) not in (1, group.size):
        raise UsageError(
            f"Each of the {len(positions)} ranks that saved had data of its own, so {group.size} "
            "cannot take over their positions. Resume at that size, or leave the loader out."
        )
    if (position := positions[group.rank % len(positions)]) is None:
        raise UsageError("The checkpoint was saved without a loader. Load it without one.")
    return position
