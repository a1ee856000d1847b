"""`save_checkpoint` and `load_checkpoint`."""

import os
import re
from contextlib import ExitStack, suppress
from typing import IO, TYPE_CHECKING, Any, Protocol

from mxnet.gluon import Block

from hvdgluon.checkpoints import background as writer
from hvdgluon.checkpoints import files, weights
from hvdgluon.checkpoints.copies import Copies, announce_copy, give_to_launcher, take_from_launcher
from hvdgluon.checkpoints.folder import STATE, WEIGHTS, Folder, Newest
from hvdgluon.checkpoints.from_root import shared_file
from hvdgluon.checkpoints.generators import Generators
from hvdgluon.checkpoints.position import Position
from hvdgluon.comm.group import Group
from hvdgluon.comm.job import current_group, current_job, solo_group
from hvdgluon.data.batching import whole_number
from hvdgluon.errors import UsageError
from hvdgluon.launch import spare
from hvdgluon.storage import archive
from hvdgluon.trainers.base import require_own_trainer
from hvdgluon.trainers.statistics import average_statistics
from kvstore.heap import release_freed_memory

if TYPE_CHECKING:
    from hvdgluon.checkpoints.in_redis import RedisCheckpoints

Target = str | os.PathLike


class Stateful(Protocol):
    """A part of a run. It finds its own keys in the checkpoint's state."""

    def check_state_dict(self, state: dict[str, Any]) -> None:
        """Raise `UsageError` unless loading would succeed. All ranks check before any loads."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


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
    """Save all that a run needs to go on. All ranks call it together.

    Rank 0 writes it, and each host that does not see rank 0's folder keeps a copy.
    With an AsyncTrainer or an ElasticTrainer, one worker calls it alone, for the shared model.

    Args:
        target: a folder or a Redis URL. Each save adds a checkpoint to it, whole or not at all.
        net, trainer, loader: what to save. A batch whose gradient is not saved will be repeated.
        extra: rank 0's own values: JSON-like ones, tuples, bytes and arrays.
        keep: how many checkpoints stay there.
        background: return once the state is copied. If the write then fails, the next
            checkpoint call raises, or the process exits with an error. A save that needs copies
            on other hosts still waits for them.
    """
    call = "save_checkpoint"
    group = _checked_group(target, net, trainer, is_saving=True)
    whole_number("keep", keep, 1)
    position = None if loader is None else Position(loader, trainer, group)
    if trainer is not None:
        weights.check_holds(net, trainer.parameters)
    state: dict[str, Any] = {"ranks": group.size, "loader": [None], "generators": []}
    state |= {"optimizer": None, "trainer": None, "extra": extra}
    if position:
        state |= position.state_dict()
    if trainer is not None:
        state |= trainer.state_dict(position.until if position else None)
    stand_ins = state.pop("weights", {})
    average_statistics(
        group, [p for p in net.collect_params().values() if p not in stand_ins], call
    )
    # One asynchronous worker's generators would make all the others draw its numbers.
    if group is current_group():
        state |= Generators(group, current_job().ctx).state_dict()

    copies = _copies_of(target, group, call)
    keepers = copies.find_keepers() if copies else []
    latest = copies.latest if copies else Newest(0, 0)
    background = background and not keepers
    is_shared = copies is not None and not keepers

    def save() -> None:
        store = open_target(target)
        writer.finish()
        weights.check_initialized(net)
        is_folder = _is_folder(target)
        own_time = Folder(target).newest_time() if is_folder else 0
        packed = files.pack(
            files.weights_of(net, stand_ins, background),
            archive.flatten(state, background),
            after=max(latest.time or 0, own_time),
        )

        def write() -> None:
            store.write(packed, keep, latest.number + 1)
            if spare.is_kept() and is_folder and not is_shared:
                give_to_launcher(target)
            release_freed_memory()

        if background:
            writer.start(write)
        else:
            write()

    group.on_root(save, call)
    if copies and keepers:
        copies.spread(keepers, keep)


def load_checkpoint(target: Target, net: Block, trainer: Any = None, loader: Any = None) -> Any:
    """Resume from the newest checkpoint, and return its `extra`. All ranks call it together.

    The job may have another size and engine than the one that saved. Any host may hold it.
    Every rank raises FileNotFoundError if there is no checkpoint yet, and ValueError, with nothing
    changed, if it is damaged, of another model or of a newer format.
    """
    call = "load_checkpoint"
    group = _checked_group(target, net, trainer, is_saving=False)
    parts: list[Stateful] = [weights.SavedWeights(net, current_job().ctx)]
    if loader is not None:
        parts.append(Position(loader, trainer, current_group()))
    if trainer is not None:
        parts.append(trainer)
    if len(parts) > 1 and group is current_group():  # weights alone leave the generators alone
        parts.append(Generators(group, current_job().ctx))
    state = read_checkpoint(target, group)[1]
    problem = None
    try:
        for part in parts:
            part.check_state_dict(state)
    except UsageError as error:
        problem = str(error)
    for found in filter(None, group.allgather(problem, call)):
        raise UsageError(found)
    for part in parts:
        part.load_state_dict(state)
    del state["weights"]
    release_freed_memory()
    return state["extra"]


def load_extra(target: Target) -> Any:
    """The `extra` of the newest checkpoint, for a program that needs it to build the net.

    It needs no job, reads this host's folder, and raises as `load_checkpoint` does.
    """
    _check_target(target)
    return read_checkpoint(target, solo_group())[1]["extra"]


def read_checkpoint(target: Target, group: Group) -> tuple[str, dict[str, Any]]:
    """The newest one's name and state. One rank reads it: the first whose copy is whole."""
    call = "load_checkpoint"

    def restore() -> None:
        writer.finish()
        if _is_folder(target):
            take_from_launcher(target)

    if spare.is_kept():
        group.on_root(restore, call)
    copies = _copies_of(target, group, call)
    first, *others = copies.holders() if copies else [0]
    try:
        return _read_on(first, target, group)
    except UsageError:
        for holder in others:
            with suppress(UsageError):
                return _read_on(holder, target, group)
        raise


def _read_on(root: int, target: Target, group: Group) -> tuple[str, dict[str, Any]]:
    call = "load_checkpoint"
    found: dict[str, IO[bytes]] = {}

    def open_newest() -> str:
        writer.finish()
        label, opened = open_target(target).read(stack)
        files.verify(label, opened)
        found.update(opened)
        if root:
            announce_copy(group, label)
        return label

    with ExitStack() as stack:
        label = group.on_root(open_newest, call, root)
        shared = {
            name: shared_file(group, found.get(name), call, root) for name in (WEIGHTS, STATE)
        }
        return label, files.unpack(label, shared)


def _copies_of(target: Target, group: Group, call: str) -> Copies | None:
    if len(group.hosts.leaders) == 1:
        return None

    def is_a_folder() -> bool:
        writer.finish()
        return _is_folder(target)

    return Copies(group, Folder(target), call) if group.on_root(is_a_folder, call) else None


def _is_folder(target: Target) -> bool:
    return "://" not in str(target)


def open_target(target: Target) -> "Folder | RedisCheckpoints":
    if _is_folder(target):
        return Folder(target)
    from hvdgluon.checkpoints.in_redis import RedisCheckpoints  # only now is redis-py needed

    return RedisCheckpoints(str(target))


def _check_target(target: Any) -> None:
    if not isinstance(target, str | os.PathLike) or not os.fspath(target):
        raise UsageError("The checkpoint's target must be the path of a folder, or a Redis URL.")
    if isinstance(target, os.PathLike) and re.match(r"rediss?:/", str(target)):
        raise UsageError("A Path breaks a Redis URL. Pass the URL as a string.")


def _checked_group(target: Any, net: Any, trainer: Any, is_saving: bool) -> Group:
    _check_target(target)
    weights.check_net(net)
    if trainer is None:
        return current_group()
    require_own_trainer(trainer)
    return trainer.checkpoint_group(is_saving)
