"""The fused update on the servers: equal chunks, each updated and sent back as it arrives.

Every chunk ends with the command, so all servers take the same step without conferring. A
queued step sends its chunks while backward runs. The servers then keep their old state, in case a
later gradient is not finite or the script has edited the weights.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from mxnet.optimizer import Optimizer

from hvdgluon.comm.headers import Flag
from hvdgluon.optim.flat import stays_finite
from hvdgluon.optim.fused import FusedOptimizer
from hvdgluon.optim.model import detached
from hvdgluon.optim.rules import flatten_states, unflatten_states
from hvdgluon.optim.state import States
from hvdgluon.tensors import kernel
from hvdgluon.tensors.arrays import NetWeights
from hvdgluon.tensors.gradients import GradientBuffer
from hvdgluon.tensors.kernel import Pieces
from hvdgluon.tensors.layout import Layout, TensorSpec, allocate
from hvdgluon.tensors.optimizers import set_update_counts, update_counts
from hvdgluon.trainers.base import TrainerContext
from hvdgluon.trainers.synchronous.on_servers.commands import (
    COMMAND_VALUES,
    Action,
    OptimizerService,
    ServerCommand,
)
from hvdgluon.trainers.synchronous.on_servers.strategy import ServerStrategy
from hvdgluon.trainers.synchronous.on_servers.work import Count
from hvdgluon.trainers.synchronous.work.base import Plan
from kvstore.client import Client
from kvstore.placement import Chunk
from kvstore.server import Service


class StreamingStrategy(ServerStrategy):
    name = "kvstore-servers+fused"

    def __init__(self, context: TrainerContext, buffer: GradientBuffer, client: Client) -> None:
        super().__init__(context, buffer, client)
        self._layout = layout = buffer.layout
        chunks = client.spread(layout.length)
        edges = [0, *itertools.accumulate(c.stop - c.start + COMMAND_VALUES for c in chunks)]
        messages = [Chunk(c.server, *edges[i : i + 2]) for i, c in enumerate(chunks)]
        self._wire = client.array(allocate(edges[-1]), messages)
        self._messages = [self._wire.values[start:stop] for _, start, stop in messages]
        self._chunks = dict(zip(self._wire.keys, chunks, strict=True))
        self._pulled = allocate(layout.length)
        self._is_direct = all(spec.is_plain for spec in layout.specs)
        self._pieces = Pieces.of(layout)
        self._updated: set[int] = set()
        self._sent = 0
        """The chunks of this round that have left."""

    def send_early(self, plan: Plan, stop: int, command: ServerCommand) -> None:
        on_trial = command._replace(action=Action.UPDATE_ON_TRIAL)
        self._send(self.buffer.flat, on_trial, self.context.group.rank == plan.leader, stop)

    def take_back(self, plan: Plan) -> None:
        self._wire.wait()
        self._sent, self._servers_have_weights, self.sends_early = 0, False, False
        if self.context.group.rank == plan.leader:
            self._client.tell(self.context.trainer_id, "take_back")

    def inspect(self, param_indices: Collection[int], weights: NetWeights) -> int:
        flags = super().inspect(param_indices, weights)
        # No server sees the whole sum, so each rank vouches that its part cannot overflow it.
        parts = (
            self.buffer.flat[start:stop] for start, stop in self._layout.runs(set(param_indices))
        )
        finite = all(stays_finite(part, self.context.group.size) for part in parts)
        return flags if finite else flags | Flag.NOT_FINITE

    def import_states(self, states: States) -> None:
        super().import_states(states)
        self._updated, self.sends_early = set(states), False

    def _service(self, optimizer: Optimizer, states: States) -> Callable[[int], Service]:
        buffers = flatten_states(optimizer, self._layout, states)
        specs, names = self._layout.specs, self.context.names
        return partial(StreamingService, optimizer, names, specs, self._chunks, buffers)

    def _assemble(self, parts: list[Any]) -> tuple[States, dict[str, Any]]:
        by_key = {key: arrays for part in parts for key, arrays in part.items()}
        in_order = (by_key[key] for key in self._chunks)
        buffers = [np.concatenate(chunks) for chunks in zip(*in_order, strict=True)]
        return unflatten_states(self.context.optimizer, self._layout, buffers, self._updated), {}

    def _holds(self, index: int, weight: np.ndarray) -> bool:
        return np.array_equal(self._layout.segments[index].values(self._pulled), weight)

    def _load_weights(self, weights: dict[int, np.ndarray] | None) -> None:
        for index, weight in (weights or {}).items():
            self._layout.segments[index].values(self._pulled)[:] = weight
        leads = weights is not None
        self._exchange(self._pulled if leads else None, ServerCommand(Action.LOAD_WEIGHTS), leads)

    def _update(self, plan: Plan, weights: NetWeights, count: Count) -> bool:
        leads = self.context.group.rank == plan.leader
        gradient = self.buffer.flat if leads or not plan.already_summed else None
        self._exchange(gradient, count(), leads)
        self._updated.update(plan.param_indices)
        self.sends_early = not plan.flags & Flag.EDITED_WEIGHTS
        if self._is_direct:
            self._with_weights(kernel.required().collect, weights, plan.param_indices)
            weights.note_written()
            return True
        for index in plan.param_indices:
            weights.write(index, self._layout.segments[index].values(self._pulled))
        return True

    def _are_edited(self, weights: NetWeights) -> bool:
        if not self._is_direct:
            return super()._are_edited(weights)
        return any(self._with_weights(kernel.required().differs, weights, weights.param_indices))

    def _with_weights(
        self, function: Any, weights: NetWeights, param_indices: Collection[int]
    ) -> list[int]:
        places = (self._pulled.ctypes.data, weights.addresses())
        return self._pieces.only(param_indices).run(function, *places)

    def _send(
        self, flat: np.ndarray | None, command: ServerCommand, leads: bool, stop: int
    ) -> None:
        first = self._sent
        for chunk, message in zip(
            [*self._chunks.values()][first:], self._messages[first:], strict=True
        ):
            if chunk.stop > stop:
                break
            message[:-COMMAND_VALUES] = 0 if flat is None else flat[chunk.start : chunk.stop]
            message[-COMMAND_VALUES:] = 0
            if leads:
                command.write(message[-COMMAND_VALUES:])
            self._sent += 1
        if self._sent > first:
            self._wire.push_and_pull(slice(first, self._sent))

    def _exchange(self, flat: np.ndarray | None, command: ServerCommand, leads: bool) -> None:
        self._send(flat, command, leads, self._layout.length)
        self._wire.wait()
        self._sent = 0
        for chunk, message in zip(self._chunks.values(), self._messages, strict=True):
            self._pulled[chunk.start : chunk.stop] = message[:-COMMAND_VALUES]
        size = self._wire.values.nbytes
        self.context.stats.count_bytes(sent=size, received=size)


class StreamingService(OptimizerService):
    """Runs on a server. A chunk's weights are the array that pulls read."""

    def __init__(
        self,
        optimizer: Optimizer,
        names: Sequence[str],
        specs: Sequence[TensorSpec],
        chunks: dict[int, Chunk],
        state_buffers: Sequence[np.ndarray],
        server: int,
    ) -> None:
        super().__init__(detached(optimizer, names))
        self._ranges = {key: slice(*c[1:]) for key, c in chunks.items() if c.server == server}
        self._fused = FusedOptimizer(optimizer, Layout(specs), allocate(0), len(names))
        self._fused.import_buffers(state_buffers, list(self._ranges.values()))
        self._due: set[int] = set()
        self._old_counts: dict[int, int] = {}
        self._old_states: dict[int, list[np.ndarray]] = {}

    def served_keys(self) -> Iterable[int]:
        return self._ranges

    def export(self) -> dict[int, list[np.ndarray]]:
        buffers = self._fused.state_buffers
        return {key: [buffer[part] for buffer in buffers] for key, part in self._ranges.items()}

    def take_back(self) -> None:
        """The last update, which was on trial. The workers then send their weights."""
        set_update_counts(self.optimizer, self._old_counts)
        for key, old in self._old_states.items():
            for buffer, values in zip(self._fused.state_buffers, old, strict=True):
                buffer[self._ranges[key]] = values

    def receive(self, key: int, pushed: np.ndarray, stored: np.ndarray) -> None:
        command = ServerCommand.read(pushed[-COMMAND_VALUES:])
        if command.action == Action.LOAD_WEIGHTS:
            stored[:] = pushed
            return
        if not self._due:
            self._due, self._old_counts = set(self._ranges), dict(update_counts(self.optimizer))
            command.set_rate(self.optimizer, self.scheduled)
            self._fused.begin_update(self.param_indices, command.scale)
        self._due.remove(key)
        if command.action == Action.UPDATE_ON_TRIAL:
            self._old_states[key] = [b[self._ranges[key]].copy() for b in self._fused.state_buffers]
        self._fused.update_range(self._ranges[key].start, self._ranges[key].stop, pushed, stored)
