"""Updates on the workers: the ranks sum their gradients, and all take the same step."""

import time
from collections.abc import Collection

from hvdgluon.comm.headers import Flag
from hvdgluon.optim.flat import FlatOptimizer
from hvdgluon.optim.state import StateDict, States, state_of
from hvdgluon.trainers.base import TrainerContext
from hvdgluon.trainers.synchronous.reducers import Reducer
from hvdgluon.trainers.synchronous.strategy import Update, UpdateStrategy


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

    def begin(self, param_indices: Collection[int], may_send: bool) -> int:
        return Flag.SENT if self._reducer.begin(may_send) else Flag.NONE

    def discard(self) -> None:
        self._reducer.discard()

    def reduce(self, param_indices: Collection[int]) -> None:
        started = time.perf_counter()
        self._reducer.finish(param_indices)
        self._context.stats.communicate_seconds += time.perf_counter() - started

    def apply(self, update: Update) -> bool:
        optimizer, indices = self.optimizer, update.param_indices
        started, shared_before = time.perf_counter(), optimizer.sharing_seconds
        addends = [self.buffer.flat]
        if not update.already_summed and optimizer.sums_addends:
            addends = list(self._reducer.addends(indices))
        elif not update.already_summed:
            self._reducer.finish(indices)
        summed = time.perf_counter()
        optimizer.noise_seed = self._context.noise_seed
        applied = optimizer.step(
            addends, self.buffer.weights, indices, update.scale, self._clip_norm
        )
        sharing, stats = optimizer.sharing_seconds - shared_before, self._context.stats
        stats.communicate_seconds += summed - started + sharing
        stats.update_seconds += time.perf_counter() - summed - sharing
        return applied

    def state_dict(self) -> StateDict:
        context = self._context
        return state_of(context.optimizer, len(context.parameters), self.optimizer.export_states())

    def import_states(self, states: States) -> None:
        self.optimizer.import_states(states)
