"""Which strategy a trainer gets. All ranks choose together, and alike."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import mxnet as mx
import numpy as np

from hvdgluon.comm.link import link_of
from hvdgluon.optim.device import DeviceOptimizer
from hvdgluon.optim.fused import FusedOptimizer, is_fusable
from hvdgluon.optim.fused_rows import FusedRowsOptimizer
from hvdgluon.optim.settings import updates_rows_apart
from hvdgluon.tensors import kernel
from hvdgluon.tensors.device import DeviceBuffer
from hvdgluon.tensors.gradients import GradientBuffer
from hvdgluon.tensors.holds import alias
from hvdgluon.tensors.layout import Layout, TensorSpec, allocate
from hvdgluon.tensors.parameters import is_on_gpu, storage_types
from hvdgluon.trainers.base import TrainerContext
from hvdgluon.trainers.synchronous.compression import open_transfer
from hvdgluon.trainers.synchronous.on_servers.streaming import StreamingStrategy
from hvdgluon.trainers.synchronous.on_servers.whole_tensors import WholeTensorStrategy
from hvdgluon.trainers.synchronous.on_workers import WorkerStrategy
from hvdgluon.trainers.synchronous.options import Options
from hvdgluon.trainers.synchronous.overlap.schedule import message_size
from hvdgluon.trainers.synchronous.reducers import Alone, EngineReducer, HostReducer, Reducer
from hvdgluon.trainers.synchronous.sparse.on_servers import TableStrategy
from hvdgluon.trainers.synchronous.strategy import UpdateStrategy
from hvdgluon.trainers.synchronous.transfers import Peers, Uncompressed

_STAND_IN_VARIABLE = "HVDGLUON_CPU_AS_DEVICE"
"""For tests. With "pinned" a CPU takes a GPU's path, and with "direct" that of one with NCCL."""
_FAULTY_FLOAT16 = (
    "This Horovod's Gloo loses values when it sums float16, so the gradients travel as float32. "
    "`hvdgluon setup --force` builds one that does not."
)


class _Abilities(NamedTuple):
    """What holds on all ranks."""

    fusable: bool
    on_one_cpu: bool
    on_host: bool
    engine_takes_device: bool
    sums_float16: bool


def choose_strategy(
    context: TrainerContext, options: Options, specs: Sequence[TensorSpec]
) -> UpdateStrategy:
    group = context.group
    group.reclaim_buffers("Trainer")
    whole = Layout(specs, rows_apart=True)
    can = _abilities(context, whole)
    if options.compression == {"type": "fp16"} and not can.sums_float16:
        warnings.warn(_FAULTY_FLOAT16, RuntimeWarning, stacklevel=2)
        options = replace(options, compression=None)
    between_hosts = len(group.hosts.leaders) > 1
    layout = Layout(specs, message_size(whole.length, link_of(group)), rows_apart=True)

    client = group.backend.servers("update_on_kvstore=True") if options.update_on_kvstore else None
    # To notice edits, a worker would have to compare a whole table with the servers' at each step.
    if client is not None and not layout.sparse:
        is_plain = kernel.library() and all(spec.is_plain for spec in specs)
        buffer = (
            GradientBuffer(context.parameters, layout, allocate(layout.length))
            if is_plain
            else DeviceBuffer(context.parameters, layout, _device(context, layout), True)
        )
        if can.fusable and options.clip_norm is None:
            return StreamingStrategy(context, buffer, client)
        return WholeTensorStrategy(context, buffer, client, options.clip_norm)

    if can.engine_takes_device and not options.compression and not options.shared_memory:
        return _on_workers(context, options, _between_devices(context, layout), fused=False)
    fused = can.fusable and can.on_one_cpu and can.on_host
    lengths = FusedOptimizer.buffer_lengths(context.optimizer, layout) if fused else []
    memory, local_size = None, group.hosts.local_size
    if layout.segments and _shares_memory(context, options):
        memory = group.sharing.allocate([layout.length] * local_size + lengths)
    if memory is None:
        reducer = _through_engine(context, options, layout, not fused)
    else:
        if not between_hosts:  # nothing can arrive early
            layout = Layout(specs, rows_apart=True)
        reducer = _on_host(context, options, layout, not fused, memory[:local_size])
    return _on_workers(context, options, reducer, fused, memory and memory[local_size:])


def _abilities(context: TrainerContext, layout: Layout) -> _Abilities:
    group, stand_in = context.group, os.environ.get(_STAND_IN_VARIABLE)
    on_gpu = any(is_on_gpu(context.parameters[spec.param_index]) for spec in layout.specs)
    own = _Abilities(
        is_fusable(context.optimizer, layout),
        all(spec.on_one_cpu for spec in layout.specs),
        not on_gpu and not stand_in,
        group.backend.sums_on_gpus if on_gpu else stand_in == "direct",
        group.backend.sums_float16,
    )
    visible, ctx = os.environ.get("CUDA_VISIBLE_DEVICES"), _device(context, layout)
    device = (group.hosts.local_ranks[0], visible, ctx.device_id) if on_gpu else group.rank
    abilities, devices = zip(*group.allgather((tuple(own), device), "Trainer"), strict=True)
    can = _Abilities(*map(all, zip(*abilities, strict=True)))
    # NCCL refuses ranks that share a GPU.
    is_possible = 1 < len(set(devices)) == group.size and bool(layout.segments)
    return can._replace(engine_takes_device=can.engine_takes_device and is_possible)


def _device(context: TrainerContext, layout: Layout) -> mx.Context:
    contexts = [context.parameters[spec.param_index].list_ctx()[0] for spec in layout.specs]
    return max(contexts, key=lambda ctx: ctx.device_type == "gpu", default=mx.cpu())


def _on_workers(
    context: TrainerContext,
    options: Options,
    reducer: Reducer,
    fused: bool,
    shared_state: Sequence[np.ndarray] | None = None,
) -> WorkerStrategy:
    buffer, client = reducer.buffer, context.group.backend.own_servers
    layout, count = buffer.layout, len(context.parameters)
    tables = [spec for spec in layout.sparse.values() if client and _suits_servers(context, spec)]
    optimizer: FusedOptimizer | DeviceOptimizer
    if fused:
        parts = (context.optimizer, layout, reducer.work, count, reducer.host_group, shared_state)
        optimizer = FusedRowsOptimizer(tables, *parts) if layout.sparse else FusedOptimizer(*parts)
    else:
        optimizer = DeviceOptimizer(context.optimizer, cast(DeviceBuffer, buffer), tables)
    common = (context, reducer, optimizer, options.clip_norm)
    if client and tables:
        return TableStrategy(client, [spec.param_index for spec in tables], *common)
    return WorkerStrategy(*common)


def _suits_servers(context: TrainerContext, spec: TensorSpec) -> bool:
    return (
        storage_types(context.parameters[spec.param_index])[0] == "row_sparse"
        and spec.dtype == "float32"
        and updates_rows_apart(context.optimizer)
    )


def _shares_memory(context: TrainerContext, options: Options) -> bool:
    group = context.group
    one_host = len(group.hosts.leaders) == 1
    if group.sharing.host_group is None or not (one_host or group.backend.sums_among_some):
        return False
    if options.shared_memory is not None:
        return options.shared_memory
    # On one host there would be nothing to compress, and a trial run would mislead.
    return not (one_host and options.compression)


def _buffer(
    context: TrainerContext, layout: Layout, on_device: bool, shared: np.ndarray | None = None
) -> GradientBuffer:
    if on_device:
        ctx, travels = _device(context, layout), context.group.size > 1
        return DeviceBuffer(context.parameters, layout, ctx, travels, shared)
    flat = allocate(layout.length) if shared is None else shared
    return GradientBuffer(context.parameters, layout, flat)


def _on_host(
    context: TrainerContext,
    options: Options,
    layout: Layout,
    on_device: bool,
    gradients: Sequence[np.ndarray],
) -> Reducer:
    group, host_group = context.group, context.group.sharing.host_group
    assert host_group is not None
    name, transfer = "shared-memory", None
    if len(group.hosts.leaders) > 1:
        name += f"+{_engine_name(context, options)}"
        peers = Peers(group.backend, group.hosts.leaders, context.stats)
        transfer = open_transfer(options.compression, peers, layout, gradients[0])
    buffer = _buffer(context, layout, on_device, gradients[host_group.rank])
    return HostReducer(name, buffer, host_group, gradients, transfer)


def _through_engine(
    context: TrainerContext, options: Options, layout: Layout, on_device: bool
) -> Reducer:
    group, buffer = context.group, _buffer(context, layout, on_device)
    if group.size == 1 or not layout.specs:
        return Alone("local", buffer)
    if not layout.segments:  # only rows travel
        return Alone("shared-memory" if group.is_in_shared_memory else group.backend.name, buffer)
    peers = Peers(group.backend, range(group.size), context.stats)
    transfer = open_transfer(options.compression, peers, layout, buffer.flat)
    return EngineReducer(_engine_name(context, options), buffer, transfer)


def _between_devices(context: TrainerContext, layout: Layout) -> Reducer:
    group = context.group
    buffer = DeviceBuffer(context.parameters, layout, _device(context, layout), through_host=False)
    mx.nd.waitall()  # the aliases need the buckets' memory
    peers = Peers(group.backend, range(group.size), context.stats)
    parts = []
    for number, start, stop in layout.messages:
        first = layout.buckets[number].start
        parts.append(alias(buffer.buckets[number][start - first : stop - first]))
    transfer = Uncompressed(peers, layout, buffer.flat, parts)
    return EngineReducer(f"{group.backend.name}+direct", buffer, transfer)


def _engine_name(context: TrainerContext, options: Options) -> str:
    engine = context.group.backend.name
    return f"{engine}+{options.compression['type']}" if options.compression else engine
