"""Which way a trainer's gradients go. All ranks choose together, and alike."""

import numpy as np

from hvdgluon.fused import kernel
from hvdgluon.fused.optimizers import can_fuse
from hvdgluon.gradients.compression import open_transfer
from hvdgluon.gradients.layout import Layout, allocate
from hvdgluon.gradients.local import LocalGradients
from hvdgluon.gradients.reducers import Alone, EngineReducer, HostReducer, Reducer
from hvdgluon.gradients.transfers import Link
from hvdgluon.trainers.options import Options
from hvdgluon.updates.fused_on_servers import StreamingPath
from hvdgluon.updates.fused_on_workers import FusedPath
from hvdgluon.updates.on_servers import WholeTensorPath
from hvdgluon.updates.on_workers import PlainPath
from hvdgluon.updates.path import Path, Training


def open_path(training: Training, options: Options, layout: Layout) -> Path:
    group = training.group
    fusable = can_fuse(training.optimizer) and layout.is_dense_float32 and bool(layout.slots)
    fusable = fusable and kernel.library() is not None
    direct = all(spec.on_one_cpu for spec in layout.specs)
    on_cpu = all(ctx.device_type != "gpu" for ctx in training.parameters[0].list_ctx())
    fusable, direct, on_cpu = map(
        all, zip(*group.allgather((fusable, direct, on_cpu), "Trainer"), strict=True)
    )
    client = group.backend.servers("update_on_kvstore=True") if options.update_on_kvstore else None
    if client is not None:
        local = LocalGradients(training.parameters, layout, allocate(layout.length))
        streams = fusable and training.clip_norm is None
        return (StreamingPath if streams else WholeTensorPath)(training, local, client)

    fused = fusable and direct
    lengths = FusedPath.buffer_lengths(training, layout) if fused else []
    shared = _shares_memory(training, options, on_cpu)
    local, reducer, memory = (shared and _on_host(training, options, layout, lengths)) or _apart(
        training, options, layout, lengths
    )
    return (
        FusedPath(training, local, reducer, memory)
        if fused
        else PlainPath(training, local, reducer)
    )


Parts = tuple[LocalGradients, Reducer, list[np.ndarray]]


def _shares_memory(training: Training, options: Options, on_cpu: bool) -> bool:
    group = training.group
    one_host = len(group.hosts.leaders) == 1
    if group.sharing.team is None or not (one_host or group.backend.sums_among_some):
        return False
    if options.shared_memory is not None:
        return options.shared_memory
    # On one host there would be nothing to compress, and a trial run would mislead.
    return on_cpu and not (one_host and options.compression)


def _on_host(
    training: Training, options: Options, layout: Layout, lengths: list[int]
) -> Parts | None:
    group, team = training.group, training.group.sharing.team
    assert team is not None
    memory = group.sharing.allocate([layout.length] * team.size + lengths)
    if memory is None:
        return None
    gradients, rest = memory[: team.size], memory[team.size :]
    name, transfer = "shared-memory", None
    if len(group.hosts.leaders) > 1:
        name += f"+{_engine_name(training, options)}"
        link = Link(group.backend, group.hosts.leaders, training.stats)
        transfer = open_transfer(options.compression, link, layout, gradients[0])
    local = LocalGradients(training.parameters, layout, gradients[team.rank])
    return local, HostReducer(name, local, team, gradients, transfer), rest


def _apart(training: Training, options: Options, layout: Layout, lengths: list[int]) -> Parts:
    group = training.group
    local = LocalGradients(training.parameters, layout, allocate(layout.length))
    memory = list(map(allocate, lengths))
    if group.size == 1 or not layout.slots:
        return local, Alone(local), memory
    link = Link(group.backend, range(group.size), training.stats)
    transfer = open_transfer(options.compression, link, layout, local.flat)
    return local, EngineReducer(_engine_name(training, options), local, transfer), memory


def _engine_name(training: Training, options: Options) -> str:
    engine = training.group.backend.name
    return f"{engine}+{options.compression['type']}" if options.compression else engine
