"""The plain update for parameters on a device: the norm too is computed there."""

from collections.abc import Collection, Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from mxnet.optimizer import Optimizer

from hvdgluon.optim.flat import Weights
from hvdgluon.optim.plain import PlainOptimizer
from hvdgluon.optim.settings import only_queues_operators
from hvdgluon.tensors.arrays import arrays_in
from hvdgluon.tensors.device import DeviceBuffer
from hvdgluon.tensors.layout import TensorSpec


class DeviceOptimizer(PlainOptimizer):
    suffix = "+device"

    def __init__(
        self, optimizer: Optimizer, buffer: DeviceBuffer, elsewhere: Sequence[TensorSpec] = ()
    ) -> None:
        super().__init__(optimizer, buffer.layout, buffer.flat, elsewhere)
        self.buffer = buffer

    def measure(self, addends: Sequence[np.ndarray], param_indices: Collection[int]) -> float:
        (total,) = addends
        self.buffer.load(total)
        dense = self.queue_norm(param_indices).asnumpy().item() ** 2
        return dense + self.sparse.squared_norm(param_indices)

    def update(
        self, gradient: np.ndarray, weights: Weights, param_indices: Collection[int], scale: float
    ) -> None:
        self.queue_update(weights, param_indices, scale)

    def queue_norm(self, param_indices: Collection[int]) -> NDArray:
        """One value. It is not finite if a gradient would not be in its parameter's type."""
        buffer, segments = self.buffer, self.layout.segments
        parts = [mx.nd.zeros(1, buffer.ctx)]
        for array, bucket in zip(buffer.buckets, self.layout.buckets, strict=True):
            chosen = [index for index in bucket.param_indices if index in param_indices]
            narrow = any(segments[index].spec.dtype == "float16" for index in chosen)
            if len(chosen) == len(bucket.param_indices) and not narrow:
                parts.append(array)
            else:
                parts += [buffer.gradient(i, buffer.ctx).astype("float32", False) for i in chosen]
        return _norm(mx.nd.concat(*map(_norm, parts), dim=0))

    def can_queue(self, param_indices: Collection[int]) -> bool:
        has_states = all(index in self._updater.states for index in param_indices)
        return has_states and only_queues_operators(self.optimizer)

    def state_arrays(self, param_indices: Collection[int]) -> list[NDArray]:
        return list(arrays_in([self._updater.states[index] for index in param_indices]))

    def _gradient_of(self, index: int, ctx: mx.Context) -> NDArray:
        return self.buffer.gradient(index, ctx)


def _norm(array: NDArray) -> NDArray:
    return mx.nd.norm(array).reshape((1,))
