"""This worker's own copy of the model: its gradient, its weights and its local steps."""

from collections.abc import Sequence
from functools import cached_property

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.optimizer import Optimizer

from hvdgluon.errors import UsageError
from hvdgluon.optim.model import FlatModel
from hvdgluon.tensors import kernel
from hvdgluon.tensors import parameters as internals
from hvdgluon.tensors.gradients import GradientBuffer
from hvdgluon.tensors.kernel import Pieces
from hvdgluon.tensors.layout import Layout, allocate, spec_of
from hvdgluon.trainers.base import stale_gradient_error


class Replica:
    def __init__(
        self, parameters: Sequence[Parameter], order: Sequence[int], optimizer: Optimizer
    ) -> None:
        self._parameters = parameters
        self._optimizer = optimizer
        trained = [index for index in order if parameters[index].grad_req != "null"]
        self.layout = Layout(spec_of(index, parameters[index]) for index in trained)
        self.gradient = allocate(self.layout.length)
        self._local = GradientBuffer(parameters, self.layout, self.gradient)
        self._pieces = Pieces.of(self.layout)
        self._changes = internals.ChangeDetector(parameters)
        self._writes_directly = False

    @cached_property
    def model(self) -> FlatModel:
        """For local steps, with this worker's own optimizer state."""
        return FlatModel(self._optimizer, len(self._parameters), self.layout.specs)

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
        return sorted(set(local.weights.param_indices).difference(stale))

    def step_alone(self, param_indices: list[int]) -> None:
        weights = self.read_weights()
        self.model.update(self.gradient, param_indices)
        self.write_weights(weights)

    def read_weights(self) -> np.ndarray:
        """The net's weights, in a buffer that the next call overwrites."""
        for index, segment in self.layout.segments.items():
            segment.values(self.model.weights)[:] = internals.read_weight(self._parameters[index])
        return self.model.weights

    def write_weights(self, flat: np.ndarray) -> None:
        self._follow_changes()
        if self._writes_directly:
            weights = self._local.weights
            self._pieces.run(kernel.required().collect, flat.ctypes.data, weights.addresses())
            weights.note_written()
            return
        for index, segment in self.layout.segments.items():
            internals.set_weight(self._parameters[index], segment.values(flat))
        mx.nd.waitall()

    def _follow_changes(self) -> None:
        if not self._changes.has_changed():
            return
        current = list(map(internals.gradient_arrays, self._parameters))
        for index, parameter in enumerate(self._parameters):
            if current[index] is not None and not self.layout.holds(index, parameter):
                raise UsageError(
                    f"{parameter.name} has been thawed, cast or moved since the trainer started. "
                    "Call finish(), and build a new trainer."
                )
        self._local.attach()
        self._changes.accept()
        self._writes_directly = kernel.library() is not None and all(
            segment.spec.is_plain and current[index] is not None
            for index, segment in self.layout.segments.items()
        )
