"""Accumulation: the batches that make up one update."""

from collections.abc import Sequence

import mxnet as mx
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from hvdgluon.internals import parameters as internals


class Window:
    """Counts batches and their weight, while backward adds their gradients up."""

    def __init__(self, parameters: Sequence[Parameter], length: int) -> None:
        self.length = length
        self.batches = 0
        self.weight = 0.0
        self.ignore_stale_grad = False
        self._parameters = parameters
        self._sparse_sums: dict[int, NDArray] = {}
        self._sparse = [
            number
            for number, parameter in enumerate(parameters)
            if length > 1 and internals.storage_types(parameter)[1] != "default"
        ]

    def make_gradients_add(self) -> None:
        if self.length == 1:
            return
        for number, parameter in enumerate(self._parameters):
            if parameter.grad_req != "write" or number in self._sparse:
                continue
            if not internals.is_initialized(parameter):
                parameter.grad_req = "add"
                continue
            # What an earlier trainer has already used is not part of this window.
            gradients = parameter.list_grad()
            for gradient, fresh in zip(gradients, internals.freshness(parameter), strict=True):
                if not fresh:
                    gradient[:] = 0
            internals.set_gradients(parameter, gradients, "add")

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

    def reset(self) -> None:
        self.batches = 0
        self.weight = 0.0
        self._sparse_sums = {}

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
