"""allreduce_grads(): the sum takes the place of each rank's own gradients."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import mxnet as mx
import numpy as np

from hvdgluon.tensors.holds import overwrite
from hvdgluon.trainers.synchronous.work.base import Plan
from hvdgluon.trainers.synchronous.work.summing import SummingWork

if TYPE_CHECKING:
    from hvdgluon.trainers.synchronous.strategy import UpdateStrategy


class Publishing(SummingWork):
    updates = False

    def __init__(self, strategy: "UpdateStrategy", plan: Plan, targets: Collection[int]) -> None:
        """The `targets` get the sum. A script may have written some of them by hand."""
        super().__init__(strategy, plan)
        self._gathered = set(targets)

    def queue(self) -> None:
        super().queue()
        self._places = self._buffer.rows.reserve(self._gathered)
        self._places_hold = self._hold(list(self._places.values())) if self._places else None
        self._buffer.queue_publishing(self._gathered)

    def _measure(self, addends: Sequence[np.ndarray]) -> float:
        """The update that follows looks at the norm."""
        return 0.0

    def _rows_squared(self) -> float:
        return 0.0

    def _approve(self) -> None:
        if not self._plan.is_queued:
            if not self._buffer.is_on_device:  # the script may still be reading its gradients
                mx.nd.waitall()
        elif self._places_hold and self._places_hold.wait():
            for index, place in self._places.items():
                overwrite(place, self._rows.array(index, mx.cpu()))
            self._places_hold.release()

    def _apply(self, number: int) -> None:
        if not self.ready or self.ready[number].wait():
            self._buffer.take_sum(number, self._total, self._gathered)

    def _finish(self) -> None:
        self.update_seconds = 0.0
        if not self._plan.is_queued:
            self._buffer.queue_publishing(self._gathered)

    def _restore(self) -> None:
        """It never skips."""
