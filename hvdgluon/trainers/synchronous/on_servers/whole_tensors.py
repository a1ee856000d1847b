"""An update on the servers that needs whole tensors, or the global norm. Any optimizer works.

It takes four rounds: the workers push their chunks, ask for the norm, command the update, and pull.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from mxnet.optimizer import Optimizer

from hvdgluon.optim import attributes
from hvdgluon.optim.flat import checked_scale
from hvdgluon.optim.settings import NOT_STATE, PER_STEP
from hvdgluon.optim.state import States
from hvdgluon.tensors.arrays import NetWeights
from hvdgluon.tensors.gradients import GradientBuffer
from hvdgluon.tensors.layout import Layout, allocate
from hvdgluon.trainers.base import TrainerContext
from hvdgluon.trainers.servers import Shards, model_of_server, shard_by_tensor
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
from kvstore.placement import Chunk, equal_chunks
from kvstore.server import Service


class ShardKeys(NamedTuple):
    ranges: dict[int, slice]
    """By key, a range of the shard's own layout."""
    command_key: int


class WholeTensorStrategy(ServerStrategy):
    def __init__(
        self,
        context: TrainerContext,
        buffer: GradientBuffer,
        client: Client,
        clip_norm: float | None,
    ) -> None:
        super().__init__(context, buffer, client, clip_norm)
        self._shards = shard_by_tensor(context.optimizer, buffer.layout, client.servers)
        self._keys: dict[int, ShardKeys] = {}
        self._arrays, self._commands = [], []
        self._wire: dict[int, np.ndarray] = {}
        for server, specs in self._shards.items():
            layout = Layout(specs)
            chunks = equal_chunks(layout.length, [server], client.chunk_size)
            array = client.array(allocate(layout.length), chunks)
            commands = client.array(allocate(COMMAND_VALUES), [Chunk(server, 0, COMMAND_VALUES)])
            ranges = {key: slice(*c[1:]) for key, c in zip(array.keys, chunks, strict=True)}
            self._keys[server] = ShardKeys(ranges, commands.keys[0])
            self._arrays.append(array)
            self._commands.append(commands)
            self._wire |= {i: array.values[segment.span] for i, segment in layout.segments.items()}

    def _service(self, optimizer: Optimizer, states: States) -> Callable[[int], Service]:
        names = self.context.names
        return partial(WholeTensorService, optimizer, names, self._shards, self._keys, states)

    def _assemble(self, parts: list[Any]) -> tuple[States, dict[str, Any]]:
        states = {index: state for own, _ in parts for index, state in own.items()}
        return states, parts[0][1] if parts else {}

    def _holds(self, index: int, weight: np.ndarray) -> bool:
        return np.array_equal(self._wire[index][: weight.size], weight.ravel())

    def _load_weights(self, weights: dict[int, np.ndarray] | None) -> None:
        if weights is None:
            self._clear_wire()
        for index, weight in (weights or {}).items():
            self._wire[index][: weight.size] = weight.ravel()
        self._push()
        self._give(ServerCommand(Action.LOAD_WEIGHTS), leads=weights is not None)

    def _update(self, plan: Plan, weights: NetWeights, count: Count) -> bool:
        context, segments = self.context, self.buffer.layout.segments
        leads = context.group.rank == plan.leader
        if plan.already_summed and not leads:
            self._clear_wire()
        else:
            for index, segment in segments.items():
                self._wire[index][:] = self.buffer.flat[segment.span]
        self._push()
        squared_norm = sum(self._give(ServerCommand(Action.MEASURE), leads))
        scale = checked_scale(plan.scale, squared_norm, self.clip_norm)
        if scale is not None:
            # A user's optimizer need not count its updates, so the server's count holds.
            context.optimizer.num_update = int(self._give(count()._replace(scale=scale), leads)[0])
        self._pull()
        for index in () if scale is None else plan.param_indices:
            spec = segments[index].spec
            weights.write(index, self._wire[index][: spec.size].reshape(spec.shape))
        return scale is not None

    def _clear_wire(self) -> None:
        for array in self._arrays:
            array.values[:] = 0

    def _push(self) -> None:
        for array in self._arrays:
            array.push()
        for array in self._arrays:
            array.wait()
            self.context.stats.count_bytes(sent=array.values.nbytes)

    def _pull(self) -> None:
        for array in self._arrays:
            array.pull()
        for array in self._arrays:
            array.wait()
            self.context.stats.count_bytes(received=array.values.nbytes)

    def _give(self, command: ServerCommand, leads: bool) -> list[float]:
        """Returns each server's answer."""
        for array in self._commands:
            array.values[:] = 0
            if leads:
                command.write(array.values)
            array.push_and_pull()
        for array in self._commands:
            array.wait()
        return [float(array.values.view(np.float64)[0]) for array in self._commands]


class WholeTensorService(OptimizerService):
    """Runs on a server."""

    def __init__(
        self,
        optimizer: Optimizer,
        names: Sequence[str],
        shards: Shards,
        keys: dict[int, ShardKeys],
        states: States,
        server: int,
    ) -> None:
        super().__init__(optimizer)
        self._model = model = model_of_server(optimizer, names, shards, server)
        self._keys = keys.get(server, ShardKeys({}, command_key=-1))
        self._stored: dict[int, np.ndarray] = {}
        own_states = {i: state for i, state in states.items() if i in model.layout.segments}
        model.flat_optimizer.import_states(own_states)

    def served_keys(self) -> Iterable[int]:
        return [*self._keys.ranges, self._keys.command_key]

    def export(self) -> tuple[States, dict[str, Any]] | None:
        if not self._keys.ranges:
            return None
        own = attributes.capture(self.optimizer, (*NOT_STATE, *PER_STEP))["attributes"]
        return self._model.flat_optimizer.export_states(), own

    def receive(self, key: int, pushed: np.ndarray, stored: np.ndarray) -> None:
        model, received = self._model, self._model.flat_optimizer.gradient
        if key != self._keys.command_key:
            received[self._keys.ranges[key]] = pushed
            self._stored[key] = stored
            return
        command, reply = ServerCommand.read(pushed), stored.view(np.float64)
        if command.action == Action.MEASURE:
            reply[0] = model.flat_optimizer.measure([received], self.param_indices)
            return
        if command.action == Action.LOAD_WEIGHTS:
            model.weights[:] = received
        else:
            command.set_rate(self.optimizer, self.scheduled)
            model.update(received, self.param_indices, command.scale)
            reply[0] = self.optimizer.num_update
        for chunk_key, pulled in self._stored.items():
            pulled[:] = model.weights[self._keys.ranges[chunk_key]]
