"""This worker's own copy of the model: its gradient, its weights and its local steps."""

import operator
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.optimizer import Optimizer

from hvdgluon.asynchronous.flat_model import FlatModel
from hvdgluon.errors import UsageError
from hvdgluon.fused import kernel
from hvdgluon.fused.kernel import Pieces
from hvdgluon.gradients.layout import Layout, allocate
from hvdgluon.gradients.local import LocalGradients
from hvdgluon.internals import parameters as internals
from hvdgluon.state.weights import set_weight
from hvdgluon.trainers.plan import spec_of
from hvdgluon.trainers.step import stale_gradient_error


class Replica:
    def __init__(
        self, parameters: Sequence[Parameter], order: Sequence[int], optimizer: Optimizer
    ) -> None:
        self._parameters = parameters
        self._optimizer = optimizer
        trained = [number for number in order if parameters[number].grad_req != "null"]
        self.layout = Layout(spec_of(number, parameters[number]) for number in trained)
        self.gradient = allocate(self.layout.length)
        self._local = LocalGradients(parameters, self.layout, self.gradient)
        self._pieces = Pieces.of(self.layout)
        self._seen: list[Any] | None = None
        self._writes_directly = False

    @cached_property
    def model(self) -> FlatModel:
        """For local steps, with this worker's own optimizer state."""
        return FlatModel(self._optimizer, self.layout.specs)

    def gather_gradient(self, scale: float, ignore_stale_grad: bool) -> list[int]:
        """Fill `gradient`, times `scale`. Returns the parameters that backward has reached."""
        self._follow_changes()
        local = self._local
        stale = local.weights.stale()
        if stale and not ignore_stale_grad:
            raise stale_gradient_error(self._parameters[stale[0]].name)
        local.stage()
        local.wait()
        local.zero(stale)
        local.weights.mark_used()
        with np.errstate(all="ignore"):
            self.gradient *= np.float32(scale)
        return sorted(set(local.weights.numbers).difference(stale))

    def step_alone(self, numbers: list[int]) -> None:
        weights = self.read_weights()
        self.model.apply(self.gradient, numbers)
        self.write_weights(weights)

    def read_weights(self) -> np.ndarray:
        """The net's weights, in a buffer that the next call overwrites."""
        for number, slot in self.layout.slots.items():
            slot.values(self.model.weights)[:] = self._parameters[number].list_data()[0].asnumpy()
        return self.model.weights

    def write_weights(self, flat: np.ndarray) -> None:
        self._follow_changes()
        if self._writes_directly:
            weights = self._local.weights
            self._pieces.run(kernel.required().collect, flat.ctypes.data, weights.addresses())
            weights.note_written()
            return
        for number, slot in self.layout.slots.items():
            set_weight(self._parameters[number], slot.values(flat))
        mx.nd.waitall()

    def _follow_changes(self) -> None:
        current = internals.gradient_lists(self._parameters)
        if self._seen is not None and all(map(operator.is_, current, self._seen)):
            return
        slots = self.layout.slots
        for number, parameter in enumerate(self._parameters):
            if current[number] is not None and (
                number not in slots or slots[number].spec != spec_of(number, parameter)
            ):
                raise UsageError(
                    f"{parameter.name} has been thawed, cast or moved since the trainer started. "
                    "Call finish(), and build a new trainer."
                )
        self._local.attach()
        self._seen = current
        self._writes_directly = kernel.library() is not None and all(
            slot.spec.is_plain and current[number] is not None for number, slot in slots.items()
        )
