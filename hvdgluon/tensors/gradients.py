"""This rank's gradients, gathered in one flat buffer."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from hvdgluon.tensors import parameters as internals
from hvdgluon.tensors.arrays import DenseGradients, NetWeights, classic
from hvdgluon.tensors.layout import Bucket, Layout, Segment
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
        self._direct = DenseGradients([], flat)
        self._copied_up_to = layout.length

    def attach(self) -> None:
        """Look at the parameters' arrays again, after Gluon has replaced some."""
        segments, parameters = self.layout.segments, self._parameters
        self._frozen = [i for i in self.layout.spec_by_index if parameters[i].grad_req == "null"]
        trainable = sorted(self.layout.spec_by_index.keys() - self._frozen)
        self.weights = NetWeights(parameters, trainable)
        vars(self).pop("bucket_arrays", None)
        self._converted = {
            i: segments[i] for i in trainable if i in segments and not segments[i].spec.is_plain
        }
        self._direct = DenseGradients(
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
    def bucket_arrays(self) -> list[tuple[NetWeights, list[NDArray]]]:
        """By bucket: the weights that train, and all their arrays, the gradients included."""
        found = []
        for bucket in self.layout.buckets:
            indices = [index for index in bucket.param_indices if index not in self._frozen]
            weights = NetWeights(self._parameters, indices)
            gradients = [g for index in indices for g in self._parameters[index].list_grad()]
            found.append((weights, [*weights.on_all_contexts(indices), *gradients]))
        return found

    def copy_held(self, bucket: Bucket) -> None:
        """In place of `stage` and `wait`, for plain gradients that a hold has."""
        self._direct.copy_out(bucket.start, bucket.stop, are_held=True)

    def on_host(self) -> np.ndarray:
        """The buffer's values, after `wait`."""
        return self.flat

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

    def publish(self, param_indices: Iterable[int]) -> None:
        """Make the buffer these parameters' gradient, on every context."""
        self._queue_publishing(param_indices)
        mx.nd.waitall()

    def gradient(self, index: int, ctx: mx.Context) -> NDArray:
        """What the buffer holds for a parameter, in the form and type of its own gradient."""
        if index in self.layout.sparse:
            return self.rows.array(index, ctx)
        return as_gradient(self.layout.segments[index], self.flat, self._views[index], ctx)

    def _queue_publishing(self, param_indices: Iterable[int]) -> None:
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
