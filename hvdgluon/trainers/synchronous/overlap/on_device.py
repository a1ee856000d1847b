"""The queued update as MXNet operators, which wait behind holds for the sums.

The operators are queued before anyone knows whether the gradient is finite, and cannot be taken
back. If it is not, the thread copies the weights and the state just before they run, and puts the
copies back just after. An ordinary step pays nothing for that.
"""

import math
from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from hvdgluon.optim.device import DeviceOptimizer
from hvdgluon.optim.rules import can_fuse
from hvdgluon.tensors.holds import alias
from hvdgluon.tensors.optimizers import update_counts
from hvdgluon.trainers.synchronous.overlap.update import QueuedUpdate
from kvstore.native import as_ndarray


class QueuedDeviceUpdate(QueuedUpdate):
    def __init__(self, optimizer: DeviceOptimizer, *common: Any) -> None:
        super().__init__(*common)
        self._optimizer = optimizer
        self._buffer = optimizer.buffer
        self._scalar = np.zeros(1, np.float32)
        """On the host: first a norm, and then the factor that clips."""
        self.by_bucket &= _updates_tensors_apart(optimizer, self._update.param_indices)

    def queue(self) -> None:
        buffer, optimizer, chosen = self._buffer, self._optimizer, self._update.param_indices
        scalar, numbers = as_ndarray(self._scalar), range(len(self._buckets))
        sources = buffer.queue_copies(chosen)
        self.ready = [self._hold([wire]) for wire in buffer.wires]
        if self.by_bucket:
            squares = mx.nd.multi_sum_sq(*sources, num_arrays=len(sources))
            mx.nd.sum(squares).reshape((1,)).copyto(scalar)
            parts = {n: [i for i in self._buckets[n].param_indices if i in chosen] for n in numbers}
        else:
            for number in numbers:
                buffer.queue_return(number)
            optimizer.queue_norm(chosen).copyto(scalar)
            parts = {0: list(chosen)}
        self._before = self._hold([scalar, *self._written(chosen)])
        if self._clip_norm is not None:
            factor = scalar.copyto(buffer.ctx)
            for array in buffer.buckets:
                mx.nd.broadcast_mul(array, factor, out=array)
        self._after = []
        for number, indices in reversed(parts.items()):  # the first layers first
            if self.by_bucket:
                buffer.queue_return(number)
            optimizer.queue_update(buffer.weights, indices, self._update.scale)
            self._after.append(self._hold(self._written(indices)))

    def fill(self, number: int) -> None:
        if not self.ready[number].wait():  # all ranks skip, and this one's script gets the error
            self._buffer.spoil(number)
        self._buffer.share(number)

    def is_own_finite(self) -> bool:
        return self._before.wait() and math.isfinite(self._scalar[0])

    def _addends(self) -> Sequence[np.ndarray]:
        self._reducer.finish(self._update.param_indices)
        return [self._buffer.flat]

    def _measure(self, addends: Sequence[np.ndarray]) -> float:
        for number, hold in enumerate(self.ready):
            self._buffer.take_sum(number, addends[0])
            hold.release()
        return float(self._scalar[0]) ** 2 if self._before.wait() else math.nan

    def _approve(self, scale: float) -> None:
        self._scalar[0] = scale / self._update.scale if self._update.scale else 1
        for hold in (*self._after, self._before):
            hold.release()

    def _apply(self, number: int) -> None:
        if self.by_bucket:
            self._buffer.take_sum(number, self._reducer.work)

    def _restore(self) -> None:
        if not self._before.wait():  # the script gets an operator's error from the weights
            return
        self._scalar[0] = 0  # a factor of NaN would stay in the buckets' padding
        saved = {id(array): alias(array).asnumpy() for array in self._before.arrays[1:]}
        for hold in (self._before, *self.ready):
            hold.release()
        for hold in self._after:
            for array in hold.arrays if hold.wait() else ():
                target = alias(array)
                target[:] = saved[id(array)]
                target.wait_to_read()

    def _written(self, param_indices: Any) -> list[NDArray]:
        weights = self._buffer.weights.on_all_contexts(param_indices)
        return [*weights, *self._optimizer.state_arrays(param_indices)]


def _updates_tensors_apart(optimizer: DeviceOptimizer, param_indices: Any) -> bool:
    """Whether the order of the updates is free, and a finite gradient has a finite sum."""
    counts = update_counts(optimizer.optimizer)
    return (
        can_fuse(optimizer.optimizer)
        and {counts.get(index) for index in param_indices} == {optimizer.optimizer.num_update}
        and all(spec.dtype != "float16" for spec in optimizer.layout.specs)
    )
