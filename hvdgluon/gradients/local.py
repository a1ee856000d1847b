"""This rank's gradients, gathered in one flat buffer."""

from collections.abc import Collection, Iterable, Sequence

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from hvdgluon.gradients.layout import Layout, Slot
from hvdgluon.internals import parameters as internals
from kvstore.native import as_ndarray, wait_to_write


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
    """Backward writes dense float32 gradients on one CPU context straight into the buffer.

    The others (several contexts, a GPU, another type, sparse) are copied in at each step.
    """

    def __init__(self, parameters: Sequence[Parameter], layout: Layout, flat: np.ndarray) -> None:
        self.layout = layout
        self.flat = flat
        self._parameters = parameters
        self._views: dict[int, NDArray] = {}
        self._copied: dict[int, Slot] = {}
        self._frozen: dict[int, Slot] = {}

    def attach(self) -> None:
        """Take over the parameters' current gradient arrays, with their values."""
        mx.nd.waitall()
        self._copied, self._frozen = {}, {}
        for number, slot in self.layout.slots.items():
            parameter = self._parameters[number]
            if parameter.grad_req == "null":
                self._frozen[number] = slot
                continue
            gradients = parameter.list_grad()
            if gradients[0] is self._views.get(number):
                continue
            if _can_alias(slot, gradients):
                view = as_ndarray(slot.values(self.flat), gradients[0].context.device_id)
                internals.set_gradients(parameter, [gradients[0].copyto(view)], parameter.grad_req)
            else:
                view = as_ndarray(slot.values(self.flat))
                self._copied[number] = slot
            self._views[number] = view
        mx.nd.waitall()

    def stage(self, first_context_only: bool = False) -> None:
        """Begin to copy in the gradients that live elsewhere. `wait` finishes it."""
        for slot in self._frozen.values():
            self.flat[slot.start : slot.end] = 0
        for number, slot in self._copied.items():
            parameter = self._parameters[number]
            gradients = parameter.list_grad()[:1] if first_context_only else _written(parameter)
            if slot.spec.sparse:
                self.flat[slot.start : slot.end] = 0
                self._add_rows(slot, gradients)
                continue
            ctx = gradients[0].context
            parts = [classic(g).astype("float32", copy=False).as_in_context(ctx) for g in gradients]
            (mx.nd.add_n(*parts) if len(parts) > 1 else parts[0]).copyto(self._views[number])

    def wait(self, numbers: Iterable[int]) -> None:
        """Until backward has written these parameters' gradients."""
        for number in numbers:
            if number in self._views:
                self._views[number].wait_to_read()

    def zero(self, numbers: Iterable[int]) -> None:
        """Contribute nothing for these parameters in this step."""
        mx.nd.waitall()
        for number in numbers:
            slot = self.layout.slots[number]
            self.flat[slot.start : slot.end] = 0

    def clear(self, numbers: Collection[int]) -> None:
        """Zero these parameters' gradients, wherever they live."""
        self.zero(number for number in numbers if number not in self._copied)
        for number in numbers:
            if number in self._copied:
                self._parameters[number].zero_grad()

    def publish(self, total: np.ndarray) -> None:
        """Make `total` the gradient on every context."""
        for view in self._views.values():
            wait_to_write(view)
        self.flat[:] = total
        for number, slot in self._copied.items():
            for gradient in self._parameters[number].list_grad():
                summed = as_gradient(slot, self.flat, self._views[number], gradient.context)
                summed.copyto(gradient if slot.spec.sparse else classic(gradient))

    def _add_rows(self, slot: Slot, gradients: Sequence[NDArray]) -> None:
        for gradient in gradients:
            rows = gradient.indices.asnumpy()
            if len(rows):
                slot.values(self.flat)[rows] += gradient.data.asnumpy()
                slot.row_marks(self.flat)[rows] = 1


def _can_alias(slot: Slot, gradients: Sequence[NDArray]) -> bool:
    return (
        len(gradients) == 1
        and type(gradients[0]) is NDArray
        and slot.spec.dtype == "float32"
        and gradients[0].context.device_type == "cpu"
    )


def _written(parameter: Parameter) -> list[NDArray]:
    """The gradients of the contexts that had samples. The others hold an earlier step's."""
    gradients = parameter.list_grad()
    if parameter.grad_req == "add" or len(gradients) == 1:
        return gradients
    fresh = internals.freshness(parameter)
    return [g for g, written in zip(gradients, fresh, strict=True) if written] or gradients
