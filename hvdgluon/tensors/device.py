"""The gradient buffer that operators fill, on any device. Only what travels reaches the host."""

from collections.abc import Collection, Iterable, Sequence

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from hvdgluon.tensors import parameters as internals
from hvdgluon.tensors.gradients import GradientBuffer, add_up
from hvdgluon.tensors.holds import Hold, alias, overwrite
from hvdgluon.tensors.layout import Layout, allocate
from hvdgluon.tensors.rows import SparseGradients
from kvstore.native import as_ndarray, as_numpy


class DeviceBuffer(GradientBuffer):
    """Each bucket is one float32 array on the device, and perhaps one in pinned memory."""

    is_on_device = True

    def __init__(
        self,
        parameters: Sequence[Parameter],
        layout: Layout,
        ctx: mx.Context,
        through_host: bool,
        shared: np.ndarray | None = None,
    ) -> None:
        """`shared` is this rank's buffer in the host's shared memory, which cannot be pinned."""
        self.ctx = ctx
        self.through_host = through_host = through_host and layout.length > 0
        self._pinned = (
            as_numpy(mx.nd.zeros(layout.length, mx.cpu_pinned(ctx.device_id)))
            if through_host
            else allocate(layout.length)
        )
        super().__init__(parameters, layout, self._pinned if shared is None else shared)
        self.buckets = [mx.nd.zeros(stop - start, ctx) for start, stop, _ in layout.buckets]
        self.wires = self.buckets
        """By bucket, the array from which it travels."""
        if through_host:
            self.wires = [as_ndarray(self._pinned[start:stop]) for start, stop, _ in layout.buckets]
        self._slots: dict[int, NDArray] = {}
        for array, (start, _, indices) in zip(self.buckets, layout.buckets, strict=True):
            for segment in map(layout.segments.__getitem__, indices):
                slot = array[segment.start - start : segment.stop - start]
                self._slots[segment.spec.param_index] = slot.reshape(segment.spec.shape)
        self._waited_for = len(self.buckets)
        self.sources: list[NDArray] = []
        """What the latest operators copy into the buckets."""

    def stage(self, summed: Collection[int] = ()) -> None:
        self.rows.stage(summed)
        self.queue_gathering(self.weights.param_indices, summed)
        self._waited_for = 0

    def queue_gathering(
        self, param_indices: Collection[int], summed: Collection[int]
    ) -> list[list[NDArray]]:
        chosen, sources = set(param_indices), []
        for number, bucket in enumerate(self.layout.buckets):
            # One copy each: concat asks for temporary space, and would wait for all of backward.
            for index in bucket.param_indices:
                if index in chosen:
                    sources.append(add_up(self._gradients_of(index, summed), self.ctx))
                    sources[-1].copyto(self._slots[index])
                else:
                    internals.zero_array(self._slots[index])
            if self.through_host:
                self.buckets[number].copyto(self.wires[number])
        self.sources = sources
        return [[wire] for wire in self.wires]

    def wait(self, stop: int | None = None) -> None:
        buckets, stop = self.layout.buckets, self.layout.length if stop is None else stop
        while self._waited_for < len(buckets) and buckets[self._waited_for].start < stop:
            self.wires[self._waited_for].wait_to_read()
            self._share(self._waited_for)
            self._waited_for += 1

    def gather(self, number: int, hold: Hold, param_indices: Collection[int]) -> None:
        self._share(number)

    def overwrite(self, number: int, value: float) -> None:
        super().overwrite(number, value)
        if not self.through_host:
            start, stop, _ = self.layout.buckets[number]
            overwrite(self.wires[number], as_ndarray(self.flat[start:stop]))

    def take_sum(self, number: int, total: np.ndarray, param_indices: Collection[int]) -> None:
        if self.through_host and total is not self._pinned:
            start, stop, _ = self.layout.buckets[number]
            self._pinned[start:stop] = total[start:stop]

    def queue_return(self) -> None:
        """Bring the sums from the wires to the device."""
        for wire, bucket in zip(self.wires, self.buckets, strict=True):
            if wire is not bucket:
                wire.copyto(bucket)

    def queue_publishing(self, param_indices: Collection[int]) -> None:
        self.queue_return()
        self._copy_to_gradients(param_indices)

    def checksum(self, rows: SparseGradients) -> int:
        if not self.through_host:
            for array, (start, stop, _) in zip(self.buckets, self.layout.buckets, strict=True):
                self.flat[start:stop] = alias(array).asnumpy()
        return super().checksum(rows)

    def zero(self, param_indices: Iterable[int]) -> None:
        for index in param_indices:
            if self.through_host or index in self.layout.sparse:
                super().zero([index])
            else:
                internals.zero_array(self._slots[index])
                self._slots[index].wait_to_read()  # the engine reads it through an alias

    def clear(self, param_indices: Collection[int]) -> None:
        for index in param_indices:
            internals.zero_gradients(self._parameters[index])

    def gradient(self, index: int, ctx: mx.Context) -> NDArray:
        if index in self.layout.sparse:
            return super().gradient(index, ctx)
        dtype = self.layout.segments[index].spec.dtype
        return self._slots[index].astype(dtype, copy=False).as_in_context(ctx)

    def _share(self, number: int) -> None:
        """Copy a bucket that has reached the host to where the host's other ranks read it."""
        if self.flat is not self._pinned:
            start, stop, _ = self.layout.buckets[number]
            self.flat[start:stop] = self._pinned[start:stop]
