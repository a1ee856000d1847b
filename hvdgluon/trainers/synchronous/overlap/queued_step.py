"""What is left of a step once the ranks have agreed on it, and step() has returned."""

import time

import numpy as np

from hvdgluon.optim.undo import Undo
from hvdgluon.tensors.holds import Hold, alias
from hvdgluon.tensors.parameters import gradient_arrays
from hvdgluon.trainers.base import TrainerContext
from hvdgluon.trainers.statistics import repair_statistics, statistics_of
from hvdgluon.trainers.synchronous.overlap.pace import Pace
from hvdgluon.trainers.synchronous.strategy import Update, UpdateStrategy


class QueuedStep:
    """It holds all that a skipped update would change, until it knows that there is no skip."""

    def __init__(
        self,
        context: TrainerContext,
        strategy: UpdateStrategy,
        update: Update,
        sample_count: float,
        pace: Pace,
    ) -> None:
        self._context = context
        self._sample_count = sample_count
        self._pace = pace
        self._undo = Undo(context.optimizer)
        self._update = strategy.queue(update)
        try:
            with self._undo.recording():
                self._update.queue()
        except BaseException as error:
            self._update.close(error)
            raise
        parameters = context.parameters
        self._statistics = statistics_of(parameters)
        self._guards = (
            Hold([array for arrays in self._statistics.values() for array in arrays]),
            Hold([array for parameter in parameters for array in gradient_arrays(parameter) or ()]),
        )
        self._approved_at = 0.0

    def finish(self, call: str) -> None:
        """Runs in the background."""
        context, update = self._context, self._update
        try:
            with context.group.watchdog.during(call):
                is_applied = update.run(self._note_approval)
        except BaseException as error:
            self._close(error)
            raise
        try:
            self._conclude(is_applied, call)
        finally:
            self._close()
        backward_end = max(hold.started_at for hold in update.ready)
        self._pace.note_end(backward_end, self._approved_at)
        for hold in self._guards:
            hold.wait()
        update.wait()

    def _note_approval(self) -> None:
        self._approved_at = time.perf_counter()
        for hold in self._guards:
            hold.release()

    def _conclude(self, is_applied: bool, call: str) -> None:
        context, update = self._context, self._update
        after_backward = time.perf_counter() - max(hold.started_at for hold in update.ready)
        context.stats.update_seconds += update.update_seconds
        context.stats.communicate_seconds += max(0.0, after_backward - update.update_seconds)
        if not is_applied:
            self._undo.apply()
        try:
            context.note_update(is_applied, self._sample_count)
        finally:  # a script may have made the warning an error
            if not is_applied:
                update.close()
                self._clean_up(call)

    def _clean_up(self, call: str) -> None:
        statistics, gradients = self._guards
        for array in map(alias, gradients.arrays if gradients.wait() else ()):
            array[:] = np.zeros(array.shape, array.dtype)
            array.wait_to_read()
        held = self._statistics.items() if statistics.wait() else ()
        aliases = {index: list(map(alias, arrays)) for index, arrays in held}
        repair_statistics(self._context.group, self._context.parameters, aliases, call)

    def _close(self, error: BaseException | None = None) -> None:
        self._update.close(error)
        for hold in self._guards:
            hold.release(error)
