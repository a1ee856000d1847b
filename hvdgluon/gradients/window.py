"""Accumulation: the batches that make up one update."""

import weakref
from collections.abc import Mapping, Sequence

import mxnet as mx
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from hvdgluon.internals import parameters as internals

_SET_TO_ADD: weakref.WeakSet[Parameter] = weakref.WeakSet()
"""So that a later trainer without accumulation can tell these from the user's own 'add'."""


class Window:
    """Counts batches and their weight, while backward adds their gradients up."""

    def __init__(self, parameters: Sequence[Parameter], length: int) -> None:
        self.length = length
        self.batches = 0
        self.weight = 0.0
        self.ignore_stale_grad = False
        self._parameters = parameters
        self._arrays: dict[int, list[NDArray]] = {}
        self._sparse_sums: dict[int, NDArray] = {}
        self._sparse = [
            number
            for number, parameter in enumerate(parameters)
            if length > 1 and internals.storage_types(parameter)[1] != "default"
        ]

    def set_grad_reqs(self) -> None:
        """Call it whenever Gluon may have replaced gradient arrays."""
        for number, parameter in enumerate(self._parameters):
            if self.length == 1 and parameter in _SET_TO_ADD:
                _SET_TO_ADD.remove(parameter)
                if parameter.grad_req == "add":
                    internals.set_grad_req(parameter, "write")
            elif self.length > 1 and parameter.grad_req != "null" and number not in self._sparse:
                self._make_add(number, parameter)

    def _make_add(self, number: int, parameter: Parameter) -> None:
        gradients = parameter.list_grad() if internals.is_initialized(parameter) else []
        if parameter.grad_req == "write":
            # What an earlier trainer has already used is not part of this window.
            for i, gradient in enumerate(gradients):
                if not internals.freshness(parameter)[i]:
                    gradient[:] = 0
            internals.set_grad_req(parameter, "add")
            _SET_TO_ADD.add(parameter)
        earlier = self._arrays.get(number, [])
        if self.batches and earlier and earlier[0] is not gradients[0]:
            for part in earlier:  # setting grad_req has left the window's sum behind
                gradients[0] += part.as_in_context(gradients[0].context).astype(gradients[0].dtype)
        self._arrays[number] = list(gradients)

    def add(self, weight: float) -> bool:
        """Count a batch. True if it fills the window."""
        self.batches += 1
        self.weight += weight
        self._add_sparse_gradients()
        return self.batches >= self.length

    def take_back(self, weight: float) -> None:
        """Uncount the batch of a step that failed, unless it has ended the window."""
        if self.batches:
            self.batches -= 1
            self.weight = self.weight - weight if self.batches else 0.0

    def close(self) -> None:
        """Leave the whole window's sum in the gradient arrays."""
        for number, total in self._sparse_sums.items():
            internals.set_fresh_gradient(self._parameters[number], total)

    def filling(self) -> list[int]:
        """The parameters whose gradients hold part of a window, the user's own included."""
        return [
            number
            for number, parameter in enumerate(self._parameters)
            if number in self._sparse_sums
            or (self._adds(parameter) and any(internals.freshness(parameter)))
        ]

    def refill(self, batches: int, weight: float, gradients: Mapping[int, NDArray]) -> None:
        self.reset()
        self.batches, self.weight = batches, weight
        for number, parameter in enumerate(self._parameters):
            if number in self._sparse and internals.is_initialized(parameter):
                internals.mark_used(parameter)
                if number in gradients:
                    self._sparse_sums[number] = gradients[number]
            elif self._adds(parameter) and number in gradients:
                internals.set_fresh_gradient(parameter, gradients[number])
            elif self._adds(parameter):
                internals.zero_gradients(parameter)
                internals.mark_used(parameter)

    @staticmethod
    def _adds(parameter: Parameter) -> bool:
        return parameter.grad_req == "add" and internals.is_initialized(parameter)

    def reset(self) -> None:
        self.batches = 0
        self.weight = 0.0
        self._sparse_sums = {}
        self._arrays = {
            n: a for n, a in self._arrays.items() if self._parameters[n].grad_req != "null"
        }

    def _add_sparse_gradients(self) -> None:
        """MXNet's sparse backward refuses grad_req='add'."""
        for number in self._sparse:
            parameter = self._parameters[number]
            if parameter.grad_req == "null" or not internals.is_initialized(parameter):
                continue
            fresh = internals.freshness(parameter)
            for gradient, written in zip(parameter.list_grad(), fresh, strict=True):
                if written:
                    part = gradient.copyto(mx.cpu())
                    total = self._sparse_sums.get(number)
                    self._sparse_sums[number] = part if total is None else total + part
            internals.mark_used(parameter)
