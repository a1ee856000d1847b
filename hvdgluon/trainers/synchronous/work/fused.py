"""The update in the compiled kernel, which writes into the weights' memory."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from mxnet.ndarray import NDArray

from hvdgluon.optim.flat import stays_finite
from hvdgluon.optim.fused import FusedOptimizer
from hvdgluon.optim.undo import Undo
from hvdgluon.tensors.holds import alias
from hvdgluon.trainers.synchronous.work.base import Plan
from hvdgluon.trainers.synchronous.work.summing import SummingWork

if TYPE_CHECKING:
    from hvdgluon.trainers.synchronous.on_workers import WorkerStrategy


class FusedUpdate(SummingWork):
    _strategy: "WorkerStrategy"

    def __init__(self, strategy: "WorkerStrategy", plan: Plan, optimizer: FusedOptimizer) -> None:
        super().__init__(strategy, plan)
        self._optimizer = optimizer
        self._tables = self._buffer.weights.arrays(optimizer.tables & set(plan.param_indices))
        self._is_finite = True
        self._sharing_before = optimizer.sharing_seconds

    def queue(self) -> None:
        self._undo = Undo(self._optimizer.optimizer)
        with self._undo.recording():
            self._count()
        self._held_weights = self._buffer.weights_by_bucket
        super().queue()
        self._tables_hold = self._hold(list(self._tables.values())) if self._tables else None

    def fill(self, number: int) -> None:
        super().fill(number)
        if self._by_bucket:
            start, stop, _ = self._buckets[number]
            self._is_finite &= stays_finite(self._buffer.flat[start:stop], self._group.size)

    def _written_with(self, number: int) -> Sequence[NDArray]:
        weights = self._held_weights[number]
        return weights.on_all_contexts(weights.param_indices)

    def _count(self) -> None:
        with self._strategy.counting():
            self._optimizer.begin_update(self._plan.param_indices, self._plan.scale)

    def _is_dense_finite(self) -> bool:
        return self._is_finite

    def _addends(self) -> Sequence[np.ndarray]:
        return self._reducer.addends(self._plan.param_indices)

    def _measure(self, addends: Sequence[np.ndarray]) -> float:
        return self._optimizer.measure(addends, self._plan.param_indices)

    def _approve(self) -> None:
        if not self._plan.is_queued:
            self._count()
            self._addresses = self._buffer.weights.addresses()
            self._optimizer.update_tables(self._tables, self._rows, self._scale)
        elif self._tables_hold and self._tables_hold.wait():
            aliases = {index: alias(table) for index, table in self._tables.items()}
            self._optimizer.update_tables(aliases, self._rows, self._scale)
            self._tables_hold.release()

    def _apply(self, number: int) -> None:
        addresses = self._held_weights[number].addresses() if self.ready else self._addresses
        self._optimizer.update_bucket(self._buckets[number], addresses, self._scale)

    def _finish(self) -> None:
        self.update_seconds -= self._optimizer.sharing_seconds - self._sharing_before
        if not self._plan.is_queued:
            self._buffer.weights.note_written()
        self._strategy.update_elsewhere(self._plan, self._rows, self._scale)

    def _restore(self) -> None:
        if self._plan.is_queued:
            self._undo.apply()
