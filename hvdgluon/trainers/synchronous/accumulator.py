"""Accumulation: the window of batches that make up one update."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mxnet as mx
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from hvdgluon.hooks import Hook
from hvdgluon.tensors import parameters as internals
from hvdgluon.trainers.synchronous import sums


@dataclass
class _Window:
    batches: int = 0


class _AddGradReq(Hook):
    """Remembers the user's grad_req while it is 'add', until the next trainer of any kind."""

    method = "_set_trainer"

    def __init__(self, parameter: Parameter, window: _Window, users_grad_req: str) -> None:
        super().__init__(parameter)
        self.window = window
        self.users_grad_req = users_grad_req

    def __call__(self, trainer: Any) -> None:
        if self.window.batches and adds(self.owner):
            warnings.warn(
                "A new trainer has dropped the open accumulation window of the one before. Call "
                "flush() on that one first.",
                RuntimeWarning,
                stacklevel=1,
            )
            internals.zero_gradients(self.owner)
            internals.mark_used(self.owner)
        self.restore_grad_req()
        self.call_original(trainer)

    def restore_grad_req(self) -> None:
        self.remove()
        if self.owner.grad_req == "add":
            internals.set_grad_req(self.owner, self.users_grad_req)


def users_grad_req(parameter: Parameter) -> str:
    """As it would be without accumulation."""
    hook = _AddGradReq.of(parameter)
    return hook.users_grad_req if hook and parameter.grad_req == "add" else parameter.grad_req


def set_users_grad_req(parameter: Parameter, grad_req: str) -> None:
    if grad_req != users_grad_req(parameter):
        if hook := _AddGradReq.of(parameter):
            hook.remove()
        if "null" in (grad_req, parameter.grad_req):
            parameter.grad_req = grad_req
        else:
            internals.set_grad_req(parameter, grad_req)


class Accumulator:
    """Counts batches and their samples, while backward adds their gradients up."""

    def __init__(self, parameters: Sequence[Parameter], length: int) -> None:
        self.length = length
        self.sample_count = 0.0
        self.ignore_stale_grad = False
        self._window = _Window()
        self._parameters = parameters
        self._arrays: dict[int, list[NDArray]] = {}
        self.sparse_sums: dict[int, NDArray] = {}
        self.sparse = [
            index
            for index, parameter in enumerate(parameters)
            if length > 1 and internals.storage_types(parameter)[1] != "default"
        ]

    @property
    def batches(self) -> int:
        return self._window.batches

    @batches.setter
    def batches(self, count: int) -> None:
        self._window.batches = count

    def set_grad_reqs(self) -> None:
        """Call it whenever Gluon may have replaced gradient arrays."""
        for index, parameter in enumerate(self._parameters):
            if self.length > 1 and parameter.grad_req != "null" and index not in self.sparse:
                self._make_add(index, parameter)
            elif hook := _AddGradReq.of(parameter):
                hook.restore_grad_req()

    def add(self, sample_count: float) -> bool:
        """Count a batch. True if it fills the window."""
        self._window.batches += 1
        self.sample_count += sample_count
        self._add_sparse_gradients()
        return self._window.batches >= self.length

    def take_back(self, sample_count: float) -> None:
        """Uncount the batch of a step that failed, unless it has ended the window."""
        if self.batches:
            self.batches -= 1
            self.sample_count = self.sample_count - sample_count if self.batches else 0.0

    def close(self) -> None:
        """Leave the whole window's sum in the gradient arrays."""
        for index, total in self.sparse_sums.items():
            internals.set_fresh_gradient(self._parameters[index], total)

    def reset(self) -> None:
        self._window.batches = 0
        self.sample_count = 0.0
        self.sparse_sums = {}
        self._arrays = {
            i: arrays
            for i, arrays in self._arrays.items()
            if self._parameters[i].grad_req != "null"
        }

    def refill(
        self,
        batches: int,
        sample_count: float,
        gradients: Mapping[int, NDArray],
        left_over: Collection[int],
    ) -> None:
        self.reset()
        self.batches, self.sample_count = batches, sample_count
        for index, parameter in enumerate(self._parameters):
            if index in self.sparse and internals.gradient_arrays(parameter):
                internals.mark_used(parameter)
                if index in gradients:
                    self.sparse_sums[index] = gradients[index]
            elif adds(parameter):
                sums.forget(parameter)
                internals.zero_gradients(parameter)
                if index in gradients:
                    internals.set_fresh_gradient(parameter, gradients[index])
                if index in left_over or index not in gradients:
                    internals.mark_used(parameter)

    def _make_add(self, index: int, parameter: Parameter) -> None:
        gradients = parameter.list_grad() if internals.is_initialized(parameter) else []
        _AddGradReq(parameter, self._window, users_grad_req(parameter))
        if parameter.grad_req == "write":
            sums.make_local(parameter)
            # What an earlier trainer has already used is not part of this window.
            for position, gradient in enumerate(gradients):
                if not internals.freshness(parameter)[position]:
                    internals.zero_array(gradient)
            internals.set_grad_req(parameter, "add")
        earlier = self._arrays.get(index, [])
        if self.batches and earlier and earlier[0] is not gradients[0]:
            for part in earlier:  # setting grad_req has left the window's sum behind
                gradients[0] += part.as_in_context(gradients[0].context).astype(gradients[0].dtype)
        self._arrays[index] = list(gradients)

    def _add_sparse_gradients(self) -> None:
        """MXNet's sparse backward refuses grad_req='add'."""
        for index in self.sparse:
            parameter = self._parameters[index]
            if not internals.gradient_arrays(parameter):
                continue
            fresh = internals.freshness(parameter)
            for gradient, written in zip(parameter.list_grad(), fresh, strict=True):
                if written:
                    part, total = gradient.copyto(mx.cpu()), self.sparse_sums.get(index)
                    self.sparse_sums[index] = part if total is None else total + part
            internals.mark_used(parameter)


def adds(parameter: Parameter) -> bool:
    return parameter.grad_req == "add" and internals.is_initialized(parameter)
