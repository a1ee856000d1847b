"""Updates on the workers: the ranks sum their gradients, and all take the same step."""

import time
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from hvdgluon.comm.headers import Flag
from hvdgluon.optim.flat import FlatOptimizer
from hvdgluon.optim.state import Snapshot, States, snapshot_of
from hvdgluon.trainers.base import TrainerContext
from hvdgluon.trainers.synchronous.overlap.fused import QueuedFusedUpdate
from hvdgluon.trainers.synchronous.overlap.on_device import QueuedDeviceUpdate
from hvdgluon.trainers.synchronous.overlap.stream import Stream
from hvdgluon.trainers.synchronous.overlap.update import QueuedUpdate
from hvdgluon.trainers.synchronous.reducers import Reducer
from hvdgluon.trainers.synchronous.sparse.row_sum import RowSum
from hvdgluon.trainers.synchronous.strategy import Update, UpdateStrategy
from kvstore import trace


class WorkerStrategy(UpdateStrategy):
    def __init__(
        self,
        context: TrainerContext,
        reducer: Reducer,
        optimizer: FlatOptimizer,
        clip_norm: float | None,
    ) -> None:
        self.name = reducer.name + optimizer.suffix
        self.buffer = reducer.buffer
        self.transfer = reducer.transfer
        self.optimizer = optimizer
        self._context = context
        self._reducer = reducer
        self._clip_norm = clip_norm
        self._rows = RowSum(context, self.buffer.rows) if self.buffer.layout.sparse else None

    def begin(self, param_indices: Collection[int], may_send: bool) -> int:
        flags = Flag.SENT if self._reducer.begin(may_send) else Flag.NONE
        if self._rows:
            self.row_count = self._rows.begin(param_indices)
        return flags

    def discard(self) -> None:
        self._reducer.discard()

    def reduce(self, param_indices: Collection[int], row_counts: Sequence[int]) -> None:
        started = time.perf_counter()
        if self._rows:
            self._rows.finish(row_counts, "allreduce_grads")
        self._reducer.finish(param_indices)
        self._context.stats.communicate_seconds += time.perf_counter() - started

    def apply(self, update: Update) -> bool:
        optimizer, indices = self.optimizer, update.param_indices
        started, shared_before = time.perf_counter(), optimizer.sharing_seconds
        addends = [self.buffer.flat]
        if not update.already_summed:
            if self._rows:
                self._rows.finish(update.row_counts, "step")
            if optimizer.sums_addends:
                addends = list(self._reducer.addends(indices))
            else:
                self._reducer.finish(indices)
        summed = time.perf_counter()
        optimizer.noise_seed = self._context.noise_seed
        applied = optimizer.step(
            addends, self.buffer.weights, indices, update.scale, self._clip_norm
        )
        ended = time.perf_counter()
        sharing, stats = optimizer.sharing_seconds - shared_before, self._context.stats
        stats.communicate_seconds += summed - started + sharing
        stats.update_seconds += ended - summed - sharing
        trace.add("update", "update", summed, ended)
        return applied

    def can_queue(self, param_indices: Collection[int]) -> bool:
        if self._rows or not param_indices:  # the header needs the number of rows
            return False
        return self.optimizer.can_queue(param_indices)

    def queue(self, update: Update) -> QueuedUpdate:
        kind = QueuedDeviceUpdate if self.buffer.is_on_device else QueuedFusedUpdate
        optimizer: Any = self.optimizer  # of the class that goes with the buffer's
        ranks = self._context.group.size
        return kind(optimizer, ranks, update, self._reducer, self._stream, self._clip_norm)

    def snapshot(self) -> Snapshot:
        context = self._context
        return snapshot_of(
            context.optimizer, len(context.parameters), self.optimizer.export_states()
        )

    def import_states(self, states: States) -> None:
        self.optimizer.import_states(states)

    @cached_property
    def _stream(self) -> Stream | None:
        messages = self.transfer.as_messages() if self.transfer else None
        return Stream(self._context.group.backend, self._reducer, messages) if messages else None
