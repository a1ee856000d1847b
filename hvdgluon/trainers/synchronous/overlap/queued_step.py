"""What is left of a step once the ranks have agreed on it, and step() has returned."""

import time

import mxnet as mx

from hvdgluon.comm import background
from hvdgluon.tensors.holds import Hold, overwrite
from hvdgluon.tensors.optimizers import loss_scaler
from hvdgluon.tensors.parameters import gradient_arrays
from hvdgluon.trainers.base import TrainerContext
from hvdgluon.trainers.synchronous.layout_manager import LayoutManager
from hvdgluon.trainers.synchronous.overlap.pace import Pace
from hvdgluon.trainers.synchronous.work.base import Work


class QueuedCall:
    """The thread's part of allreduce_grads()."""

    def __init__(self, context: TrainerContext, work: Work, pace: Pace | None) -> None:
        """`pace` is told when the work has ended."""
        self._context, self._work, self._pace = context, work, pace
        self._approved_at = 0.0

    def start(self, call: str, subject: object) -> None:
        try:
            self._queue()
        except BaseException as error:
            self._work.close(error)
            raise
        background.start(lambda: self._finish(call), subject, self._close)
        self._work.call_optimizer()

    def _queue(self) -> None:
        self._work.queue()

    def _finish(self, call: str) -> None:
        with self._context.group.watchdog.during(call):
            is_applied = self._work.run(self._note_backward_end, self._note_approval)
        self._context.stats.count_seconds(self._work.backward_end, self._work.update_seconds)
        try:
            self._conclude(is_applied)
        finally:
            self._close()
        if self._pace:
            self._pace.note_end(self._work.backward_end, self._approved_at)
        self._wait()

    def _note_backward_end(self) -> None:
        """For a step."""

    def _note_approval(self) -> None:
        self._approved_at = time.perf_counter()

    def _conclude(self, is_applied: bool) -> None:
        """For a step."""

    def _close(self, error: BaseException | None = None) -> None:
        self._work.close(error)

    def _wait(self) -> None:
        self._work.wait()


class QueuedStep(QueuedCall):
    """It holds all that a skipped update would change, until it knows that there is no skip."""

    def __init__(
        self,
        context: TrainerContext,
        work: Work,
        pace: Pace | None,
        layouts: LayoutManager,
        sample_count: float,
        own_sample_count: float,
    ) -> None:
        super().__init__(context, work, pace)
        self._sample_count, self._own_sample_count = sample_count, own_sample_count
        self._statistics, self._averages = layouts.statistics, layouts.averages_statistics
        self._scaler = loss_scaler(context.trainer)

    def _queue(self) -> None:
        super()._queue()
        parameters = self._context.parameters
        self._arrays = self._statistics.arrays()
        self._guards = (
            Hold([array for arrays in self._arrays for array in arrays]),
            Hold([array for parameter in parameters for array in gradient_arrays(parameter) or ()]),
        )

    def _note_backward_end(self) -> None:
        if self._averages:
            self._send_statistics()

    def _send_statistics(self) -> None:
        self._arrays = self._arrays if self._guards[0].wait() else []
        self._statistics.send(self._arrays, self._own_sample_count, are_held=True)

    def _note_approval(self) -> None:
        if self._averages:
            self._statistics.receive(self._arrays, are_held=True)
        super()._note_approval()
        for hold in self._guards:
            hold.release()

    def _conclude(self, is_applied: bool) -> None:
        try:
            self._context.note_update(is_applied, self._sample_count, self._scaler)
        finally:  # a script may have made the warning an error
            if not is_applied:
                self._work.close()
                self._clean_up()

    def _clean_up(self) -> None:
        _, gradients = self._guards
        for array in gradients.arrays if gradients.wait() else ():
            overwrite(array, mx.nd.zeros(array.shape, mx.cpu(), array.dtype, array.stype))
        if not self._averages:  # a NaN would stay for good
            self._send_statistics()
        self._statistics.receive(self._arrays, are_held=True)

    def _close(self, error: BaseException | None = None) -> None:
        super()._close(error)
        for hold in self._guards:
            hold.release(error)

    def _wait(self) -> None:
        for hold in self._guards:
            hold.wait()
        super()._wait()
