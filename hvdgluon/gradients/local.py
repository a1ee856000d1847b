"""This rank's gradients, gathered in one flat buffer."""

from collections.abc import Collection, Iterable, Sequence

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from hvdgluon.gradients.layout import Layout, Slot
from hvdgluon.internals import parameters as internals
from hvdgluon.internals.arrays import Gradients, Weights
from kvstore.native import as_ndarray


def classic(array: NDArray) -> NDArray:
    """The same array for the `mx.nd` operators, should the net use `mx.np`."""
    return array.as_nd_ndarray()


def as_gradient(slot: Slot, flat: np.ndarray, view: NDArray, ctx: mx.Context) -> NDArray:
    """A slot of `flat`, which `view` shows, in the form and type of its parameter's gradient."""
    if slot.spec.sparse:
        rows = np.flatnonzero(slot.row_marks(flat))
        return mx.nd.sparse.row_sparse_array(
            (slot.values(flat)[rows], rows), shape=slot.spec.shape, ctx=ctx, dtype=slot.spec.dtype
        )
    return view.astype(slot.spec.dtype, copy=False).as_in_context(ctx)


class LocalGradients:
    """Copies the gradients in at each step.

    Backward could write straight into the buffer, but only if the parameters got new gradient
    arrays. A graph with static_shape=True would go on writing to the old ones, unnoticed.
    """

    def __init__(self, parameters: Sequence[Parameter], layout: Layout, flat: np.ndarray) -> None:
        self.layout = layout
        self.flat = flat
        self.weights = Weights(parameters, ())
        self._parameters = parameters
        self._views = {n: as_ndarray(slot.values(flat)) for n, slot in layout.slots.items()}
        self._frozen: list[int] = []
        self._converted: dict[int, Slot] = {}
        self._direct = Gradients([], flat)
        self._copied_up_to = layout.length

    def attach(self) -> None:
        """Look at the parameters' arrays again, after Gluon has replaced some."""
        slots, parameters = self.layout.slots, self._parameters
        self._frozen = [number for number in slots if parameters[number].grad_req == "null"]
        trainable = sorted(slots.keys() - self._frozen)
        self.weights = Weights(parameters, trainable)
        self._converted = {n: slots[n] for n in trainable if not slots[n].spec.is_plain}
        self._direct = Gradients(
            [
                (number, slot.start, parameters[number].list_grad()[0])
                for number, slot in slots.items()
                if slot.spec.is_plain and parameters[number].grad_req != "null"
            ],
            self.flat,
        )

    def stage(self, first_context_only: bool = False) -> None:
        """Begin to copy the gradients in. `wait` finishes it."""
        self.zero(self._frozen)
        self._copied_up_to = 0
        for number, slot in self._converted.items():
            parameter = self._parameters[number]
            gradients = parameter.list_grad()[:1] if first_context_only else _written(parameter)
            if slot.spec.sparse:
                self.zero([number])
                self._add_rows(slot, gradients)
                continue
            ctx = gradients[0].context
            parts = [classic(g).astype("float32", copy=False).as_in_context(ctx) for g in gradients]
            (mx.nd.add_n(*parts) if len(parts) > 1 else parts[0]).copyto(self._views[number])

    def wait(self, stop: int | None = None) -> None:
        """Until the buffer is filled up to `stop`, by default to its end."""
        start, stop = self._copied_up_to, self.layout.length if stop is None else stop
        if start < stop:
            self._copied_up_to = stop
            self._direct.copy_out(start, stop)
            for number, slot in self._converted.items():
                if start <= slot.start < stop:
                    self._views[number].wait_to_read()

    def zero(self, numbers: Iterable[int]) -> None:
        """Contribute nothing for these parameters in this step."""
        for number in numbers:
            slot = self.layout.slots[number]
            self.flat[slot.start : slot.end] = 0

    def clear(self, numbers: Collection[int]) -> None:
        """Zero these parameters' own gradient arrays."""
        self._direct.zero(set(numbers))
        for number in self._converted.keys() & numbers:
            internals.zero_gradients(self._parameters[number])

    def publish(self, numbers: Iterable[int]) -> None:
        """Make the buffer these parameters' gradient, on every context."""
        for number in numbers:
            slot = self.layout.slots[number]
            for gradient in self._parameters[number].list_grad():
                summed = as_gradient(slot, self.flat, self._views[number], gradient.context)
                summed.copyto(gradient if slot.spec.sparse else classic(gradient))
        mx.nd.waitall()

    def _add_rows(self, slot: Slot, gradients: Sequence[NDArray]) -> None:
        for gradient in gradients:
            rows = gradient.indices.asnumpy()
            if len(rows):
                slot.values(self.flat)[rows] += gradient.data.asnumpy()
                slot.row_marks(self.flat)[rows] = 1


def _written(parameter: Parameter) -> list[NDArray]:
    """The gradients of the contexts that had samples. The others hold an earlier step's."""
    gradients = parameter.list_grad()
    if parameter.grad_req == "add" or len(gradients) == 1:
        return gradients
    fresh = internals.freshness(parameter)
    return [g for g, written in zip(gradients, fresh, strict=True) if written] or gradients
