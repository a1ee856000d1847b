"""The workers' side of both ways to update on the servers: push gradients, and pull weights."""

import copy
import time
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from mxnet.optimizer import Optimizer

from hvdgluon.comm.headers import Flag
from hvdgluon.errors import JobError
from hvdgluon.optim import settings
from hvdgluon.optim.rules import can_fuse
from hvdgluon.optim.state import Snapshot, States, snapshot_of
from hvdgluon.tensors.gradients import GradientBuffer
from hvdgluon.tensors.optimizers import count_update, update_counts
from hvdgluon.tensors.parameters import read_weight
from hvdgluon.trainers import servers
from hvdgluon.trainers.base import TrainerContext
from hvdgluon.trainers.synchronous.on_servers.commands import Action, ServerCommand
from hvdgluon.trainers.synchronous.reducers import EngineReducer
from hvdgluon.trainers.synchronous.strategy import Update, UpdateStrategy
from hvdgluon.trainers.synchronous.transfers import Peers, Uncompressed
from kvstore import trace
from kvstore.client import Client, ServerError
from kvstore.server import Service


class ServerStrategy(UpdateStrategy):
    """Keeps the servers' optimizer and weights in step with what the user does between steps."""

    name = "kvstore-servers"

    def __init__(self, context: TrainerContext, buffer: GradientBuffer, client: Client) -> None:
        self.buffer = buffer
        self._context = context
        self._client = client
        self._told: dict[str, Any] = {}
        self._servers_have_weights = False

    @abstractmethod
    def _service(self, optimizer: Optimizer, states: States) -> Callable[[int], Service]: ...

    @abstractmethod
    def _assemble(self, parts: list[Any]) -> tuple[States, dict[str, Any]]:
        """The optimizer's arrays and attributes, from what each server exported."""

    @abstractmethod
    def _holds(self, index: int, weight: np.ndarray) -> bool:
        """Whether the servers' weight, as last pulled, equals `weight`."""

    @abstractmethod
    def _load_weights(self, weights: dict[int, np.ndarray] | None) -> None:
        """The leader passes the weights, and the other ranks None."""

    @abstractmethod
    def _update(self, update: Update) -> bool: ...

    def begin(self, param_indices: Collection[int], may_send: bool) -> int:
        self.buffer.wait()
        return Flag.EDITED_WEIGHTS if self._weights_are_edited() else Flag.NONE

    def discard(self) -> None:
        """Nothing is sent before the headers, because a server's update cannot be undone."""

    def reduce(self, param_indices: Collection[int], row_counts: Sequence[int]) -> None:
        self._reducer.finish(param_indices)

    def apply(self, update: Update) -> bool:
        started = time.perf_counter()
        leads = self._context.group.rank == update.leader
        self._configure(sorted(update.param_indices), leads)
        if update.flags & Flag.EDITED_WEIGHTS or not self._servers_have_weights:
            self._load_weights(dict(self._weights()) if leads else None)
            self._servers_have_weights = True
        applied = self._update(update)
        self._told["counts"] = dict(update_counts(self._context.optimizer))
        self._context.stats.communicate_seconds += time.perf_counter() - started
        trace.add("exchange", "update on the servers", started, time.perf_counter())
        return applied

    def snapshot(self) -> Snapshot:
        context = self._context
        try:
            parts = [part for part in self._client.ask(context.trainer_id, "export") if part]
        except ServerError as error:
            raise JobError(f"Could not read the optimizer state: {error}.") from None
        states, theirs = self._assemble(parts)
        state, changed_here = (
            snapshot_of(context.optimizer, len(context.parameters), states),
            self._changes(),
        )
        state["optimizer"]["attributes"].update(
            {n: v for n, v in theirs.items() if n not in changed_here}
        )
        return state

    def import_states(self, states: States) -> None:
        context = self._context

        def build() -> Callable[[int], Service]:
            optimizer = copy.copy(context.optimizer)
            optimizer.lr_scheduler = None
            return self._service(optimizer, states)

        servers.install(context.group, self._client, context.trainer_id, build)
        counts = dict(update_counts(context.optimizer))
        self._told = settings.hyperparameters(context.optimizer) | {"counts": counts}
        self._choice: tuple[list[int], bool] | None = None
        self._servers_have_weights = False

    @cached_property
    def _reducer(self) -> EngineReducer:
        group, buffer = self._context.group, self.buffer
        peers = Peers(group.backend, range(group.size), self._context.stats)
        return EngineReducer(self.name, buffer, Uncompressed(peers, buffer.layout, buffer.flat))

    def _weights_are_edited(self) -> bool:
        return not all(self._holds(index, weight) for index, weight in self._weights())

    def _weights(self) -> Iterator[tuple[int, np.ndarray]]:
        for index in self.buffer.layout.segments:
            parameter = self._context.parameters[index]
            if parameter.grad_req != "null":
                yield index, read_weight(parameter)

    def _changes(self) -> dict[str, Any]:
        """What the servers have not been told. Another trainer may have changed the counts."""
        optimizer, count = self._context.optimizer, len(self._context.parameters)
        current = settings.hyperparameters(optimizer)
        current.update(multipliers=settings.multipliers(optimizer, count))
        current.update(counts=update_counts(optimizer))
        return {name: v for name, v in current.items() if (name, v) not in self._told.items()}

    def _configure(self, param_indices: list[int], leads: bool) -> None:
        optimizer, changes = self._context.optimizer, self._changes()
        if "counts" in changes and not can_fuse(optimizer):
            raise servers.shared_optimizer_error(optimizer)
        servers.note_update_on_servers(optimizer)
        choice = param_indices, optimizer.lr_scheduler is not None
        if changes or choice != self._choice:
            # No round can complete before the leader's push, so the servers have this in time.
            if leads:
                self._client.tell(self._context.trainer_id, "configure", *choice, changes)
            self._choice = choice
            self._told.update(changes)

    def _count(self, update: Update, scale: float) -> ServerCommand:
        """Advance this rank's optimizer as the servers' is about to."""
        optimizer = self._context.optimizer
        num_update, before = optimizer.num_update, settings.current_rate(optimizer)
        count_update(optimizer, update.param_indices)
        after = float(optimizer.learning_rate)
        optimizer.rescale_grad = scale
        before = after if before is None else before
        return ServerCommand(Action.UPDATE, num_update, scale, before, after)
