"""What is left of a step once the ranks have agreed on it, and step() has returned."""

import time

import numpy as np

from hvdgluon.optim.undo import Undo
from hvdgluon.tensors.holds import Hold, alias
from hvdgluon.tensors.parameters import gradient_arrays
from hvdgluon.trainers.base import TrainerContext
from hvdgluon.trainers.synchronous.layout_manager import LayoutManager
from hvdgluon.trainers.synchronous.overlap.pace import Pace
from hvdgluon.trainers.synchronous.strategy import Update


class QueuedStep:
    """It holds all that a skipped update would change, until it knows that there is no skip."""

    def __init__(
        self,
        context: TrainerContext,
        layouts: LayoutManager,
        update: Update,
        sample_count: float,
        own_sample_count: float,
        pace: Pace,
    ) -> None:
        self._context = context
        self._sample_count, self._own_sample_count = sample_count, own_sample_count
        self._statistics, self._averages = layouts.statistics, layouts.averages_statistics
        self._pace = pace
        self._undo = Undo(context.optimizer)
        self._update = layouts.strategy.queue(update)
        try:
            with self._undo.recording():
                self._update.queue()
        except BaseException as error:
            self._update.close(error)
            raise
        parameters = context.parameters
        self._arrays = self._statistics.arrays()
        self._guards = (
            Hold([array for arrays in self._arrays for array in arrays]),
            Hold([array for parameter in parameters for array in gradient_arrays(parameter) or ()]),
        )
        self._approved_at = 0.0

    def finish(self, call: str) -> None:
        """Runs in the background."""
        context, update = self._context, self._update
        try:
            with context.group.watchdog.during(call):
                is_applied = update.run(self._note_backward_end, self._note_approval)
        except BaseException as error:
            self._close(error)
            raise
        try:
            self._conclude(is_applied)
        finally:
            self._close()
        backward_end = max(hold.started_at for hold in update.ready)
        self._pace.note_end(backward_end, self._approved_at)
        for hold in self._guards:
            hold.wait()
        update.wait()

    def _note_backward_end(self) -> None:
        if self._averages:
            self._send_statistics()

    def _send_statistics(self) -> None:
        held = self._arrays if self._guards[0].wait() else []
        self._aliases = [list(map(alias, arrays)) for arrays in held]
        self._statistics.send(self._aliases, self._own_sample_count)

    def _note_approval(self) -> None:
        if self._averages:
            self._statistics.receive(self._aliases)
        self._approved_at = time.perf_counter()
        for hold in self._guards:
            hold.release()

    def _conclude(self, is_applied: bool) -> None:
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
                self._clean_up()

    def _clean_up(self) -> None:
        _, gradients = self._guards
        for array in map(alias, gradients.arrays if gradients.wait() else ()):
            array[:] = np.zeros(array.shape, array.dtype)
            array.wait_to_read()
        if not self._averages:  # a NaN would stay for good
            self._send_statistics()
        self._statistics.receive(self._aliases)

    def _close(self, error: BaseException | None = None) -> None:
        self._update.close(error)
        for hold in self._guards:
            hold.release(error)
