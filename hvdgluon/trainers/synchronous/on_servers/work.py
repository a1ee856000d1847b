"""A worker's part of an update on the servers."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from hvdgluon.comm.headers import Flag
from hvdgluon.optim import settings
from hvdgluon.optim.undo import Undo
from hvdgluon.tensors.holds import HeldWeights
from hvdgluon.tensors.optimizers import count_update
from hvdgluon.trainers.synchronous.on_servers.commands import Action, ServerCommand
from hvdgluon.trainers.synchronous.work.base import Callback, Plan, Work

if TYPE_CHECKING:
    from hvdgluon.trainers.synchronous.on_servers.strategy import ServerStrategy

Count = Callable[[], ServerCommand]
"""Has this rank's optimizer advanced as the servers' is about to."""


class ServerUpdate(Work):
    def __init__(self, strategy: "ServerStrategy", plan: Plan) -> None:
        super().__init__(strategy.context, strategy.buffer, plan)
        self._strategy, self._weights = strategy, strategy.buffer.weights
        self._command: ServerCommand | None = None

    def queue(self) -> None:
        self._undo = Undo(self._context.optimizer)
        with self._undo.recording():
            self._count()
        super().queue()
        indices = self._weights.param_indices
        self._weights = HeldWeights(self._context.parameters, indices)
        self._weights_hold = self._hold(self._weights.on_all_contexts(indices))

    def run(self, on_backward_end: Callback, on_approval: Callback) -> bool:
        strategy = self._strategy
        is_early = self._plan.is_queued and not self._plan.already_summed and strategy.sends_early
        for number, _ in enumerate(self.ready):
            self.fill(number)
            if is_early:
                strategy.send_early(self._plan, self._buckets[number].stop, self._count())
        on_backward_end()
        if self._plan.is_queued:
            flags = Flag.NOT_FINITE
            if self._weights_hold.wait():
                flags = strategy.inspect(self._plan.param_indices, self._weights)
            self._complete_headers(flags)
        if is_early and self._plan.flags & (Flag.NOT_FINITE | Flag.EDITED_WEIGHTS):
            strategy.take_back(self._plan)
            self._complete_headers(Flag.NONE)  # no rank reads the servers' state before that
        if is_applied := strategy.exchange(self._plan, self._weights, self._count):
            on_approval()
        elif self._plan.is_queued:
            self._undo.apply()
        return is_applied

    def _count(self) -> ServerCommand:
        if self._command is None:
            optimizer, scale = self._context.optimizer, self._plan.scale
            num_update, before = optimizer.num_update, settings.current_rate(optimizer)
            count_update(optimizer, self._plan.param_indices)
            after = float(optimizer.learning_rate)
            optimizer.rescale_grad = scale
            before = after if before is None else before
            self._command = ServerCommand(Action.UPDATE, num_update, scale, before, after)
        return self._command
