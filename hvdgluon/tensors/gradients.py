"""This rank's gradients, gathered in one flat buffer."""

from collections.abc import Collection, Iterable, Sequence

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from hvdgluon.tensors import parameters as internals
from hvdgluon.tensors.arrays import Gradients, NetWeights
from hvdgluon.tensors.layout import Layout, Segment
from kvstore.native import as_ndarray


def classic(array: NDArray) -> NDArray:
    """The same array for the `mx.nd` operators, should the net use `mx.np`."""
    return array.as_nd_ndarray()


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

    def __init__(self, parameters: Sequence[Parameter], layout: Layout, flat: np.ndarray) -> None:
        self.layout = layout
        self.flat = flat
        self.weights = NetWeights(parameters, ())
        self._parameters = parameters
        self._views = {
            n: as_ndarray(segment.values(flat)) for n, segment in layout.segments.items()
        }
        self._frozen: list[int] = []
        self._converted: dict[int, Segment] = {}
        self._direct = Gradients([], flat)
        self._copied_up_to = layout.length

    def attach(self) -> None:
        """Look at the parameters' arrays again, after Gluon has replaced some."""
        segments, parameters = self.layout.segments, self._parameters
        self._frozen = [index for index in segments if parameters[index].grad_req == "null"]
        trainable = sorted(segments.keys() - self._frozen)
        self.weights = NetWeights(parameters, trainable)
        self._converted = {n: segments[n] for n in trainable if not segments[n].spec.is_plain}
        self._direct = Gradients(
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
        self._copied_up_to = 0
        for index, segment in self._converted.items():
            parameter = self._parameters[index]
            gradients = parameter.list_grad()[:1] if index in summed else _written(parameter)
            if segment.spec.sparse:
                self.zero([index])
                self._add_rows(segment, gradients)
                continue
            ctx = gradients[0].context
            parts = [classic(g).astype("float32", copy=False).as_in_context(ctx) for g in gradients]
            (mx.nd.add_n(*parts) if len(parts) > 1 else parts[0]).copyto(self._views[index])

    def wait(self, stop: int | None = None) -> None:
        """Until the buffer is filled up to `stop`, by default to its end."""
        start, stop = self._copied_up_to, self.layout.length if stop is None else stop
        if start < stop:
            self._copied_up_to = stop
            self._direct.copy_out(start, stop)
            for index, segment in self._converted.items():
                if start <= segment.start < stop:
                    self._views[index].wait_to_read()

    def zero(self, param_indices: Iterable[int]) -> None:
        """Contribute nothing for these parameters in this step."""
        for index in param_indices:
            segment = self.layout.segments[index]
            self.flat[segment.start : segment.end] = 0

    def clear(self, param_indices: Collection[int]) -> None:
        """Zero these parameters' own gradient arrays."""
        self._direct.zero(set(param_indices))
        for index in self._converted.keys() & param_indices:
            internals.zero_gradients(self._parameters[index])

    def publish(self, param_indices: Iterable[int]) -> None:
        """Make the buffer these parameters' gradient, on every context."""
        for index in param_indices:
            segment = self.layout.segments[index]
            for gradient in self._parameters[index].list_grad():
                summed = as_gradient(segment, self.flat, self._views[index], gradient.context)
                summed.copyto(gradient if segment.spec.sparse else classic(gradient))
        mx.nd.waitall()

    def _add_rows(self, segment: Segment, gradients: Sequence[NDArray]) -> None:
        for gradient in gradients:
            rows = gradient.indices.asnumpy()
            if len(rows):
                segment.values(self.flat)[rows] += gradient.data.asnumpy()
                segment.row_marks(self.flat)[rows] = 1


def _written(parameter: Parameter) -> list[NDArray]:
    """The gradients of the contexts that had samples. The others hold an earlier step's."""
    gradients = parameter.list_grad()
    if parameter.grad_req == "add" or len(gradients) == 1:
        return gradients
    fresh = internals.freshness(parameter)
    return [g for g, written in zip(gradients, fresh, strict=True) if written] or gradients
