"""Running a trainer's optimizer on the parameter servers: sharding, and sending it there."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mxnet.optimizer import Optimizer

from hvdgluon.comm.group import Group
from hvdgluon.errors import UsageError
from hvdgluon.optim import settings
from hvdgluon.optim.model import FlatModel, detached
from hvdgluon.optim.rules import can_fuse
from hvdgluon.tensors.layout import Layout, TensorSpec
from kvstore.client import Client, ServerError
from kvstore.placement import balance
from kvstore.server import Service

Shards = Mapping[int, Sequence[TensorSpec]]
"""By server, the whole tensors that it holds."""

_CHANGED_ON_SERVERS: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def shard_by_tensor(optimizer: Optimizer, layout: Layout, servers: int) -> Shards:
    sizes = [spec.size for spec in layout.specs]
    homes = balance(sizes, 1 if settings.relates_tensors(optimizer) else servers)
    pairs = list(zip(layout.specs, homes, strict=True))
    return {server: [s for s, home in pairs if home == server] for server in sorted(set(homes))}


def model_of_server(
    optimizer: Optimizer, names: Sequence[str], shards: Shards, server: int
) -> FlatModel:
    elsewhere = [spec for other, specs in shards.items() if other != server for spec in specs]
    return FlatModel(detached(optimizer, names), len(names), shards.get(server, []), elsewhere)


def install(
    group: Group, client: Client, service_id: int, build: Callable[[], Callable[[int], Service]]
) -> None:
    """All ranks call it. Rank 0 calls `build`, and each server calls its result with its number."""

    def send() -> None:
        try:
            client.install(service_id, build())
        except (ServerError, TypeError) as error:
            raise UsageError(
                f"The optimizer could not be sent to the servers: {error}. It and its "
                "scheduler must be picklable, and their modules importable there. Updates on the "
                "workers have no such needs."
            ) from None

    group.on_root(send, "Trainer")


def note_update_on_servers(optimizer: Optimizer) -> None:
    """Any but the fused optimizers may change its own attributes, and then only on the servers."""
    if not can_fuse(optimizer):
        _CHANGED_ON_SERVERS.add(optimizer)


def refuse_optimizer_of_servers(optimizer: Any) -> None:
    if isinstance(optimizer, Optimizer) and optimizer in _CHANGED_ON_SERVERS:
        raise shared_optimizer_error(optimizer)


def shared_optimizer_error(optimizer: Optimizer) -> UsageError:
    return UsageError(
        f"Trainers cannot share one {type(optimizer).__name__} object if one of them has "
        "update_on_kvstore=True, because the servers run a copy. Give each its own optimizer."
    )
