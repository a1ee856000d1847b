"""The plain update on a worker. The norm too is computed on the parameters' device."""

from collections.abc import Collection, Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from mxnet.optimizer import Optimizer

from hvdgluon.optim.plain import PlainOptimizer
from hvdgluon.optim.state import States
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
        for number in range(len(self.layout.buckets)):
            self.buffer.take_sum(number, total, ())
        self.buffer.queue_return()
        return self.queue_norm(param_indices).asnumpy().item() ** 2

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

    @property
    def states(self) -> States:
        return self._updater.states

    def written_arrays(self, param_indices: Collection[int]) -> list[NDArray]:
        """The weights and the state of these parameters."""
        own = self._own.intersection(param_indices)
        states = arrays_in([self.states.get(index) for index in own])
        return [*self.buffer.weights.on_all_contexts(own), *states]

    def _is_table(self, index: int) -> bool:
        return self.buffer.rows.is_of_table(index)

    def _gradient_of(self, index: int, ctx: mx.Context) -> NDArray:
        return self.buffer.gradient(index, ctx)


def _norm(array: NDArray) -> NDArray:
    return mx.nd.norm(array).reshape((1,))
