"""The fused update on the workers. Ranks that share memory each sum and update one shard."""

import math
import time
from collections.abc import Collection
from typing import Any

import numpy as np

from hvdgluon.fused import kernel
from hvdgluon.fused.kernel import Pieces
from hvdgluon.fused.optimizers import FusedOptimizer
from hvdgluon.gradients.layout import Layout
from hvdgluon.gradients.local import LocalGradients
from hvdgluon.gradients.norms import clipped_scale
from hvdgluon.gradients.reducers import Reducer
from hvdgluon.internals.optimizers import update_counts
from hvdgluon.updates.on_workers import WorkerPath
from hvdgluon.updates.path import Order, Training
from hvdgluon.updates.plain import States


class FusedPath(WorkerPath):
    def __init__(
        self, training: Training, local: LocalGradients, reducer: Reducer, memory: list[np.ndarray]
    ) -> None:
        """`memory` has the buffers of `buffer_lengths`, shared by the reducer's team."""
        super().__init__(training, local, reducer)
        self.name += "+fused"
        self._kernel = kernel.required()
        self._fused = FusedOptimizer(training.optimizer)
        squares, *self._states = memory
        self._squares = squares.view(np.float64)
        self._state_addresses = kernel.addresses(self._states, 3)
        self._pieces = Pieces.of(local.layout)
        self._chosen: Collection[int] = ()

    @staticmethod
    def buffer_lengths(training: Training, layout: Layout) -> list[int]:
        states = FusedOptimizer(training.optimizer).state_count
        return [2 * len(layout.pieces()), *[layout.length] * states]

    def apply(self, order: Order) -> bool:
        training, team, work = self._training, self._reducer.team, self._reducer.work
        self._choose(order.numbers)
        started = time.perf_counter()
        addends = [self.local.flat] if order.summed else self._reducer.addends(order.numbers)
        sums = (kernel.addresses(addends), len(addends), work.ctypes.data)
        self._own.run(self._kernel.add_up, *sums, self._squares.ctypes.data)
        team.barrier()
        squared = float(self._squares[self._ids].sum())
        summed = time.perf_counter()
        training.stats.communicate_seconds += summed - started
        if not math.isfinite(squared):
            return False

        scale = clipped_scale(order.scale, squared, training.clip_norm)
        rule = self._fused.advance(self._numbers, scale)
        weights = self.local.weights.addresses()
        factors = (self._fused.rates.ctypes.data, self._fused.decays.ctypes.data)
        buffers = (work.ctypes.data, self._state_addresses, team.size > 1)
        self._own.run(self._kernel.update, rule, weights, *factors, *buffers)
        updated = time.perf_counter()
        training.stats.update_seconds += updated - summed

        if team.size > 1:
            team.barrier()
            self._others.run(self._kernel.collect, work.ctypes.data, weights)
            team.barrier()  # the first rank's next gradient goes where the others still read
            training.stats.communicate_seconds += time.perf_counter() - updated
        self.local.weights.note_written()
        return True

    def export(self) -> tuple[States, dict[str, Any]]:
        counts = update_counts(self._training.optimizer)
        return {
            number: self._fused.as_state([slot.values(state) for state in self._states])
            for number, slot in self.local.layout.slots.items()
            if number in counts
        }, {}

    def restore(self, states: States) -> None:
        slots = self.local.layout.slots
        arrays = {
            n: self._fused.from_state(state, slots[n].spec.shape) for n, state in states.items()
        }
        team = self._reducer.team
        if team.rank == 0:
            for number, slot in slots.items():
                values = arrays.get(number, [0] * len(self._states))
                for state, value in zip(self._states, values, strict=True):
                    slot.values(state)[:] = value
        team.barrier()

    def _choose(self, numbers: Collection[int]) -> None:
        if numbers != self._chosen:
            team = self._reducer.team
            chosen = self._pieces.only(numbers)
            self._own, self._others = chosen.shard(team.rank, team.size)
            self._chosen, self._numbers, self._ids = numbers, sorted(numbers), chosen.ids
