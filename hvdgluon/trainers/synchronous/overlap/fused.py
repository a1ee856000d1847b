"""The queued update on a CPU: the thread runs the compiled kernel on the held weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hvdgluon.optim.flat import stays_finite
from hvdgluon.optim.fused import FusedOptimizer
from hvdgluon.tensors.holds import to_default_layout
from hvdgluon.trainers.synchronous.overlap.update import QueuedUpdate


class QueuedFusedUpdate(QueuedUpdate):
    def __init__(self, optimizer: FusedOptimizer, *common: Any) -> None:
        super().__init__(*common)
        self._optimizer = optimizer
        self._buffer = self._reducer.buffer
        self._is_finite = True

    def queue(self) -> None:
        self._optimizer.begin_update(self._update.param_indices, self._update.scale)
        self._arrays = self._buffer.bucket_arrays
        self.ready = [self._hold(arrays) for _, arrays in self._arrays]

    def fill(self, number: int) -> None:
        bucket, hold, buffer = self._buckets[number], self.ready[number], self._buffer
        values = buffer.flat[bucket.start : bucket.stop]
        if hold.wait():
            to_default_layout(hold.arrays)
            buffer.copy_held(bucket)
            buffer.zero(i for i in bucket.param_indices if i not in self._update.param_indices)
        else:  # all ranks skip, and this one's script gets the operator's error
            for index in bucket.param_indices:
                buffer.layout.segments[index].values(buffer.flat)[:] = np.nan
        if self.by_bucket:
            self._is_finite &= stays_finite(values, self._ranks)

    def is_own_finite(self) -> bool:
        return self._is_finite

    def _addends(self) -> Sequence[np.ndarray]:
        return self._reducer.addends(self._update.param_indices)

    def _measure(self, addends: Sequence[np.ndarray]) -> float:
        return self._optimizer.measure(addends, self._update.param_indices)

    def _approve(self, scale: float) -> None:
        self._scale = scale

    def _apply(self, number: int) -> None:
        addresses = self._arrays[number][0].held_addresses()
        self._optimizer.update_bucket(self._buckets[number], addresses, self._scale)

    def _restore(self) -> None:
        """Nothing has been written."""
