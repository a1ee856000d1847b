"""The workers' side of both ways to update on the servers: push gradients, and pull weights."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from mxnet.optimizer import Optimizer

from hvdgluon.comm import background
from hvdgluon.comm.headers import Flag
from hvdgluon.errors import JobError
from hvdgluon.optim import settings
from hvdgluon.optim.rules import can_fuse
from hvdgluon.optim.state import Snapshot, States, snapshot_of
from hvdgluon.tensors.arrays import NetWeights
from hvdgluon.tensors.gradients import GradientBuffer
from hvdgluon.tensors.optimizers import update_counts
from hvdgluon.trainers import servers
from hvdgluon.trainers.base import TrainerContext
from hvdgluon.trainers.synchronous.on_servers.commands import ServerCommand
from hvdgluon.trainers.synchronous.on_servers.work import Count, ServerUpdate
from hvdgluon.trainers.synchronous.overlap.stream import Stream, open_stream
from hvdgluon.trainers.synchronous.reducers import EngineReducer, Reducer
from hvdgluon.trainers.synchronous.strategy import UpdateStrategy
from hvdgluon.trainers.synchronous.transfers import Peers, Uncompressed
from hvdgluon.trainers.synchronous.work.base import Plan, Work
from kvstore import trace
from kvstore.client import Client, ServerError
from kvstore.server import Service


class ServerStrategy(UpdateStrategy):
    """Keeps the servers' optimizer and weights in step with what the user does between steps."""

    name = "kvstore-servers"
    sends_early = False
    """Whether the servers should update while backward runs, and be ready to take that back."""

    def __init__(
        self,
        context: TrainerContext,
        buffer: GradientBuffer,
        client: Client,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(context, buffer, clip_norm)
        self._client = client
        self._summing: tuple[Reducer, Stream | None] | None = None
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
    def _update(self, plan: Plan, weights: NetWeights, count: Count) -> bool: ...

    def summing(self) -> tuple[Reducer, Stream | None]:
        """Only allreduce_grads() needs these keys."""
        if self._summing is None:
            background.finish()  # all ranks must open their channels in one order
            group, buffer = self.context.group, self.buffer
            peers = Peers(group.backend, range(group.size), self.context.stats)
            transfer = Uncompressed(peers, buffer.layout, buffer.flat)
            reducer = EngineReducer(self.name, buffer, transfer)
            self._summing = reducer, open_stream(group, reducer)
        return self._summing

    def begin(
        self, param_indices: Collection[int], updates: bool, may_send: bool
    ) -> tuple[int, int]:
        self.buffer.wait()
        return self.inspect(param_indices, self.buffer.weights), 0

    def discard(self) -> None:
        """Nothing is sent before the headers."""

    def update(self, plan: Plan) -> Work:
        self._configure(sorted(plan.param_indices), self.context.group.rank == plan.leader)
        return ServerUpdate(self, plan)

    def send_early(self, plan: Plan, stop: int, command: ServerCommand) -> None:
        """What lies before `stop` in the buffer. `exchange` or `take_back` follows the last."""
        raise NotImplementedError

    def take_back(self, plan: Plan) -> None:
        raise NotImplementedError

    def inspect(self, param_indices: Collection[int], weights: NetWeights) -> int:
        """Flags for the header, once the buffer is filled."""
        return Flag.EDITED_WEIGHTS if self._are_edited(weights) else Flag.NONE

    def exchange(self, plan: Plan, weights: NetWeights, count: Count) -> bool:
        """Push and pull. False, with nothing changed, if the gradient is not finite."""
        if plan.flags & Flag.NOT_FINITE:
            return False
        if plan.flags & Flag.EDITED_WEIGHTS or not self._servers_have_weights:
            leads = self.context.group.rank == plan.leader
            self._load_weights(
                {i: weights.read(i) for i in weights.param_indices} if leads else None
            )
            self._servers_have_weights = True
        with trace.span("exchange", "update on the servers"):
            is_applied = self._update(plan, weights, count)
        if is_applied:
            self._told["counts"] = dict(update_counts(self.context.optimizer))
        return is_applied

    def snapshot(self) -> Snapshot:
        context = self.context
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
        context = self.context

        def build() -> Callable[[int], Service]:
            optimizer = copy.copy(context.optimizer)
            optimizer.lr_scheduler = None
            return self._service(optimizer, states)

        servers.install(context.group, self._client, context.trainer_id, build)
        counts = dict(update_counts(context.optimizer))
        self._told = settings.hyperparameters(context.optimizer) | {"counts": counts}
        self._choice: tuple[list[int], bool] | None = None
        self._servers_have_weights = False

    def _are_edited(self, weights: NetWeights) -> bool:
        return not all(self._holds(i, weights.read(i)) for i in weights.param_indices)

    def _changes(self) -> dict[str, Any]:
        """What the servers have not been told. Another trainer may have changed the counts."""
        optimizer, count = self.context.optimizer, len(self.context.parameters)
        current = settings.hyperparameters(optimizer)
        current.update(multipliers=settings.multipliers(optimizer, count))
        current.update(counts=update_counts(optimizer))
        return {name: v for name, v in current.items() if (name, v) not in self._told.items()}

    def _configure(self, param_indices: list[int], leads: bool) -> None:
        optimizer, changes = self.context.optimizer, self._changes()
        if "counts" in changes and not can_fuse(optimizer):
            raise servers.shared_optimizer_error(optimizer)
        servers.note_update_on_servers(optimizer)
        choice = param_indices, optimizer.lr_scheduler is not None
        if changes or choice != self._choice:
            # No round can complete before the leader's push, so the servers have this in time.
            if leads:
                self._client.tell(self.context.trainer_id, "configure", *choice, changes)
            self._choice = choice
            self._told.update(changes)
