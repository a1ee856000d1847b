"""This rank's gradients, gathered in one flat buffer."""

import zlib
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from hvdgluon.tensors import parameters as internals
from hvdgluon.tensors.arrays import DenseArrays, NetWeights, classic
from hvdgluon.tensors.holds import HeldWeights, Hold
from hvdgluon.tensors.layout import Layout, Segment
from hvdgluon.tensors.rows import SparseGradients
from kvstore.native import as_ndarray


def add_up(gradients: Sequence[NDArray], ctx: mx.Context) -> NDArray:
    """In float32. One such gradient on `ctx` is returned as it is."""
    parts = [classic(g).astype("float32", copy=False).as_in_context(ctx) for g in gradients]
    return mx.nd.add_n(*parts) if len(parts) > 1 else parts[0]


def as_gradient(segment: Segment, flat: np.ndarray, view: NDArray, ctx: mx.Context) -> NDArray:
    """A segment of `flat`, which `view` shows, in the form and type of its parameter's gradient."""
    if segment.spec.sparse:
        rows = np.flatnonzero(segment.row_marks(flat))
        return mx.nd.sparse.row_sparse_array(
            (segment.values(flat)[rows], rows),
            shape=segment.spec.shape,
            ctx=ctx,
            dtype=segment.spec.dtype,
        )
    return view.astype(segment.spec.dtype, copy=False).as_in_context(ctx)


class GradientBuffer:
    """Copies the gradients in at each step.

    Backward could write straight into the buffer, but only if the parameters got new gradient
    arrays. A graph with static_shape=True would go on writing to the old ones, unnoticed.
    """

    is_on_device = False

    def __init__(self, parameters: Sequence[Parameter], layout: Layout, flat: np.ndarray) -> None:
        self.layout = layout
        self.flat = flat
        self.weights = NetWeights(parameters, ())
        self.rows = SparseGradients(parameters, layout.sparse)
        self._parameters = parameters
        self._views = {
            n: as_ndarray(segment.values(flat)) for n, segment in layout.segments.items()
        }
        self._frozen: list[int] = []
        self._converted: dict[int, Segment] = {}
        self._direct = DenseArrays([], flat)
        self._copied_up_to = layout.length

    def attach(self) -> None:
        """Look at the parameters' arrays again, after Gluon has replaced some."""
        segments, parameters = self.layout.segments, self._parameters
        self._frozen = [i for i in self.layout.spec_by_index if parameters[i].grad_req == "null"]
        trainable = sorted(self.layout.spec_by_index.keys() - self._frozen)
        self.weights = NetWeights(parameters, trainable)
        vars(self).pop("weights_by_bucket", None)
        self._converted = {
            i: segments[i] for i in trainable if i in segments and not segments[i].spec.is_plain
        }
        self._direct = DenseArrays(
            [
                (index, segment.start, parameters[index].list_grad()[0])
                for index, segment in segments.items()
                if segment.spec.is_plain and parameters[index].grad_req != "null"
            ],
            self.flat,
        )

    def stage(self, summed: Collection[int] = ()) -> None:
        """Begin to copy the gradients in, which `wait` finishes. Contexts are added up.

        The `summed` gradients hold one and the same sum on every context.
        """
        self.zero(self._frozen)
        self.rows.stage(summed)
        self._copied_up_to = 0
        for index, segment in self._converted.items():
            gradients = self._gradients_of(index, summed)
            if segment.spec.sparse:
                self.zero([index])
                self._add_rows(segment, gradients)
            else:
                add_up(gradients, gradients[0].context).copyto(self._views[index])

    def wait(self, stop: int | None = None) -> None:
        """Until the buffer is filled up to `stop`, by default to its end."""
        start, stop = self._copied_up_to, self.layout.length if stop is None else stop
        if start < stop:
            self._copied_up_to = stop
            self._direct.copy_out(start, stop)
            for index, segment in self._converted.items():
                if start <= segment.start < stop:
                    self._views[index].wait_to_read()

    @cached_property
    def weights_by_bucket(self) -> list[HeldWeights]:
        """Those that train."""
        return [
            HeldWeights(self._parameters, [i for i in indices if i not in self._frozen])
            for _, _, indices in self.layout.buckets
        ]

    def queue_gathering(
        self, param_indices: Collection[int], summed: Collection[int]
    ) -> list[list[NDArray]]:
        """In place of `stage`. By bucket, what a thread must hold to `gather` it.

        This class does it only for plain gradients.
        """
        by_bucket = (weights.param_indices for weights in self.weights_by_bucket)
        return [[self._parameters[i]._grad[0] for i in indices] for indices in by_bucket]

    def gather(self, number: int, hold: Hold, param_indices: Collection[int]) -> None:
        """In place of `wait`, for one bucket. Other parameters get zeros."""
        start, stop, indices = self.layout.buckets[number]
        hold.to_default_layout()
        self._direct.copy_out(start, stop, are_held=True)
        self.zero(index for index in indices if index not in param_indices)

    def overwrite(self, number: int, value: float) -> None:
        """A held bucket's values. Its padding stays zero."""
        for index in self.layout.buckets[number].param_indices:
            self.layout.segments[index].values(self.flat)[:] = value

    def take_sum(self, number: int, total: np.ndarray, param_indices: Collection[int]) -> None:
        """Put a bucket of `total` on its way to these parameters' gradients."""
        self._direct.copy_in(*self.layout.buckets[number][:2], total, param_indices)

    def queue_publishing(self, param_indices: Collection[int]) -> None:
        """The rest of that way."""
        self._copy_to_gradients(self.layout.sparse.keys() & param_indices)

    def checksum(self, rows: SparseGradients) -> int:
        return rows.checksum(zlib.crc32(self.flat.data))

    def zero(self, param_indices: Iterable[int]) -> None:
        """Contribute nothing for these parameters in this step."""
        for index in param_indices:
            if segment := self.layout.segments.get(index):
                self.flat[segment.span] = 0
            else:
                self.rows.zero(index)

    def clear(self, param_indices: Collection[int]) -> None:
        """Zero these parameters' own gradient arrays."""
        self._direct.zero(set(param_indices))
        for index in (self._converted.keys() | self.layout.sparse.keys()) & set(param_indices):
            internals.zero_gradients(self._parameters[index])

    def gradient(self, index: int, ctx: mx.Context) -> NDArray:
        """What the buffer holds for a parameter, in the form and type of its own gradient."""
        if index in self.layout.sparse:
            return self.rows.array(index, ctx)
        return as_gradient(self.layout.segments[index], self.flat, self._views[index], ctx)

    def _copy_to_gradients(self, param_indices: Iterable[int]) -> None:
        for index in param_indices:
            for own in self._parameters[index].list_grad():
                self.gradient(index, own.context).copyto(classic(own))

    def _gradients_of(self, index: int, summed: Collection[int]) -> list[NDArray]:
        parameter = self._parameters[index]
        if index in summed:
            return parameter.list_grad()[:1]
        return internals.written_gradients(parameter)

    def _add_rows(self, segment: Segment, gradients: Sequence[NDArray]) -> None:
        for gradient in gradients:
            rows = gradient.indices.asnumpy()
            if len(rows):
                segment.values(self.flat)[rows] += gradient.data.asnumpy()
                segment.row_marks(self.flat)[rows] = 1
