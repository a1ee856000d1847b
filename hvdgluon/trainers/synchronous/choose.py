"""Which strategy a trainer gets. All ranks choose together, and alike."""

from collections.abc import Sequence

import numpy as np

from hvdgluon.optim.flat import FlatOptimizer
from hvdgluon.optim.fused import FusedOptimizer, is_fusable
from hvdgluon.optim.plain import PlainOptimizer
from hvdgluon.tensors.gradients import GradientBuffer
from hvdgluon.tensors.layout import Layout, allocate
from hvdgluon.trainers.base import TrainerContext
from hvdgluon.trainers.synchronous.compression import open_transfer
from hvdgluon.trainers.synchronous.on_servers.streaming import StreamingStrategy
from hvdgluon.trainers.synchronous.on_servers.whole_tensors import WholeTensorStrategy
from hvdgluon.trainers.synchronous.on_workers import WorkerStrategy
from hvdgluon.trainers.synchronous.options import Options
from hvdgluon.trainers.synchronous.reducers import Alone, EngineReducer, HostReducer, Reducer
from hvdgluon.trainers.synchronous.strategy import UpdateStrategy
from hvdgluon.trainers.synchronous.transfers import Peers


def choose_strategy(context: TrainerContext, options: Options, layout: Layout) -> UpdateStrategy:
    group = context.group
    group.reclaim_buffers("Trainer")
    own = (
        is_fusable(context.optimizer, layout),
        all(spec.on_one_cpu for spec in layout.specs),
        all(ctx.device_type != "gpu" for ctx in context.parameters[0].list_ctx()),
    )
    fusable, direct, on_cpu = map(all, zip(*group.allgather(own, "Trainer"), strict=True))
    client = group.backend.servers("update_on_kvstore=True") if options.update_on_kvstore else None
    if client is not None:
        buffer = GradientBuffer(context.parameters, layout, allocate(layout.length))
        if fusable and options.clip_norm is None:
            return StreamingStrategy(context, buffer, client)
        return WholeTensorStrategy(context, buffer, client, options.clip_norm)

    fused = fusable and direct
    lengths = FusedOptimizer.buffer_lengths(context.optimizer, layout) if fused else []
    memory = None
    if _shares_memory(context, options, on_cpu):
        memory = group.sharing.allocate([layout.length] * group.hosts.local_size + lengths)
    if memory is None:
        reducer = _through_engine(context, options, layout)
    else:
        reducer = _on_host(context, options, layout, memory[: group.hosts.local_size])
        memory = memory[group.hosts.local_size :]
    count = len(context.parameters)
    optimizer: FlatOptimizer = (
        FusedOptimizer(context.optimizer, layout, reducer.work, count, reducer.host_group, memory)
        if fused
        else PlainOptimizer(context.optimizer, layout, reducer.buffer.flat)
    )
    return WorkerStrategy(context, reducer, optimizer, options.clip_norm)


def _shares_memory(context: TrainerContext, options: Options, on_cpu: bool) -> bool:
    group = context.group
    one_host = len(group.hosts.leaders) == 1
    if group.sharing.host_group is None or not (one_host or group.backend.sums_among_some):
        return False
    if options.shared_memory is not None:
        return options.shared_memory
    # On one host there would be nothing to compress, and a trial run would mislead.
    return on_cpu and not (one_host and options.compression)


def _on_host(
    context: TrainerContext, options: Options, layout: Layout, gradients: Sequence[np.ndarray]
) -> Reducer:
    group, host_group = context.group, context.group.sharing.host_group
    assert host_group is not None
    name, transfer = "shared-memory", None
    if len(group.hosts.leaders) > 1:
        name += f"+{_engine_name(context, options)}"
        peers = Peers(group.backend, group.hosts.leaders, context.stats)
        transfer = open_transfer(options.compression, peers, layout, gradients[0])
    buffer = GradientBuffer(context.parameters, layout, gradients[host_group.rank])
    return HostReducer(name, buffer, host_group, gradients, transfer)


def _through_engine(context: TrainerContext, options: Options, layout: Layout) -> Reducer:
    group = context.group
    buffer = GradientBuffer(context.parameters, layout, allocate(layout.length))
    if group.size == 1 or not layout.segments:
        return Alone(buffer)
    peers = Peers(group.backend, range(group.size), context.stats)
    transfer = open_transfer(options.compression, peers, layout, buffer.flat)
    return EngineReducer(_engine_name(context, options), buffer, transfer)


def _engine_name(context: TrainerContext, options: Options) -> str:
    engine = context.group.backend.name
    return f"{engine}+{options.compression['type']}" if options.compression else engine
