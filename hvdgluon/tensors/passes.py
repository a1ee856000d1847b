"""Watching the parameters that a trainer was handed, between its steps.

A checkpoint may be saved in the middle of a batch, which the resumed run then repeats. So it must
be able to leave out what that batch's passes have already changed.
"""

import operator
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial

import mxnet as mx
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from hvdgluon.hooks import Listener
from hvdgluon.tensors import parameters as internals
from hvdgluon.tensors.arrays import classic
from hvdgluon.tensors.edits import EditLog

_MOST_COPIES = 256  # of one statistic, in a script that stops stepping


class _AfterNewArrays(Listener):
    method = "_init_grad"


class _AfterNewTrainer(Listener):
    method = "_set_trainer"


class _BeforeForward(Listener):
    method = "data"


class _AfterUse(Listener):
    method = "data"


class UseLog:
    """Which of some parameters a net uses. Those that a stock trainer has are left out."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._used: set[Parameter] = set()
        self._hooks = [_AfterUse(p, partial(self._note_use, p)) for p in parameters]

    def stop(self) -> list[Parameter]:
        for hook in self._hooks:
            hook.remove()
        return [p for p in self._used if not isinstance(p._trainer, mx.gluon.Trainer)]

    def _note_use(self, parameter: Parameter) -> None:
        if mx.autograd.is_recording() and parameter._differentiable:
            self._used.add(parameter)


class ParameterWatch:
    """It follows a parameter until another trainer, a stock one included, is built on it."""

    def __init__(
        self,
        parameters: Sequence[Parameter],
        statistics: Collection[int],
        accumulates: bool,
        edits: EditLog | None,
    ) -> None:
        self.gradients: dict[int, list[NDArray]] = {}
        """Where the trainer `accumulates`: copies from before the first pass since the step."""
        self._parameters, self._edits = parameters, edits
        self._statistics, self._accumulates = statistics, accumulates
        self._copies: dict[int, list[tuple[float, list[NDArray]]]] = defaultdict(list)
        self._by_name = {parameter.name: parameter for parameter in parameters}
        self._forward_at: dict[int, float] = {}
        self._added_at = 0.0
        self._hidden: dict[int, list[bool]] = {}
        self._hooks: dict[int, list[Listener]] = {}
        for index, parameter in enumerate(parameters):
            self._hooks[index] = [
                _AfterNewArrays(parameter, partial(self._attach, index)),
                _AfterNewTrainer(parameter, partial(self._release, index)),
            ]
            self._attach(index)

    @property
    def is_in_batch(self) -> bool:
        """Where the trainer accumulates: whether a pass has begun since the last step."""
        sparse = (
            i for i, p in enumerate(self._parameters) if p._grad and p._grad_stype != "default"
        )
        return bool(self.gradients) or any(map(self.is_fresh, sparse))

    def close(self) -> None:
        for index in list(self._hooks):
            self._release(index)

    def added_at(self) -> float:
        """When the latest pass began whose backward has added to a script's own accumulation."""
        ended = (at for index, at in self._forward_at.items() if self._has_had_backward(index))
        return max([self._added_at, *ended])

    def statistics_at(self, moment: float) -> dict[int, list[NDArray]]:
        """Those that passes since then have changed."""
        later = {i: [a for at, a in copies if at > moment] for i, copies in self._copies.items()}
        return {index: copies[0] for index, copies in later.items() if copies}

    def is_fresh(self, index: int) -> bool:
        return index in self._hidden or any(internals.freshness(self._parameters[index]))

    def restore_freshness(self) -> None:
        """Call it before the trainer looks at the gradients."""
        for index in list(self._hidden):
            self._unhide(index)

    def forget(self) -> None:
        """The passes so far belong to a step."""
        self.gradients.clear()
        self._copies.clear()
        self._forward_at.clear()

    def _attach(self, index: int) -> None:
        parameter, hooks = self._parameters[index], self._hooks[index]
        self._hidden.pop(index, None)
        if self._edits:
            self._edits.watch(parameter)
        is_needed = index in self._statistics or self._accumulates or parameter.grad_req == "add"
        if is_needed and _BeforeForward not in map(type, hooks):
            hooks.append(_BeforeForward(parameter, partial(self._note_forward, index)))

    def _release(self, index: int) -> None:
        self._unhide(index)
        for hook in self._hooks.pop(index):
            hook.remove()
        if self._edits:
            self._edits.release(self._parameters[index])

    def _note_forward(self, index: int) -> None:
        parameter = self._parameters[index]
        if not mx.autograd.is_recording():
            return
        if self._edits and self._edits.has_read_gradients:
            self._edits.note_factors()
        if index in self._statistics:
            if len(copies := self._copies[index]) < _MOST_COPIES:
                copies.append((time.monotonic(), self._copy_statistic(parameter)))
        elif parameter.grad_req != "add":
            return
        elif not self._accumulates:
            self._hide(index)
        elif index not in self.gradients:
            self.gradients[index] = _copy(parameter._grad) if self.is_fresh(index) else []

    def _copy_statistic(self, statistic: Parameter) -> list[NDArray]:
        """With static shapes, the engine does not know that backward writes it.

        So the copy also waits for a gradient of the same layer.
        """
        layer = statistic.name.rsplit("_", 2)[0]
        siblings = (self._by_name.get(f"{layer}_{name}") for name in ("gamma", "beta"))
        gradients = next((p._grad for p in siblings if p and p._grad), None)
        if gradients is None or gradients[0].shape != statistic.shape:
            return _copy(statistic._data)
        with mx.autograd.pause():
            pairs = zip(statistic._data, gradients, strict=True)
            return [mx.nd.reshape_like(classic(own), classic(after)) for own, after in pairs]

    def _hide(self, index: int) -> None:
        """MXNet's only sign of a backward pass is the fresh flag, so each pass begins without."""
        parameter = self._parameters[index]
        if any(flags := internals.freshness(parameter)):
            self._hidden[index] = list(map(operator.or_, flags, self._hidden.get(index, flags)))
            self._added_at = max(self._added_at, self._forward_at.get(index, 0))
            internals.mark_used(parameter)
        self._forward_at[index] = time.monotonic()

    def _unhide(self, index: int) -> None:
        flags = self._hidden.pop(index, None)
        if flags and internals.gradient_arrays(self._parameters[index]):
            if not self._has_had_backward(index):
                self._forward_at.pop(index, None)
            for weight, was_fresh in zip(self._parameters[index]._data, flags, strict=False):
                weight._fresh_grad = was_fresh or weight._fresh_grad

    def _has_had_backward(self, index: int) -> bool:
        return any(internals.freshness(self._parameters[index]))


def _copy(arrays: Sequence[NDArray]) -> list[NDArray]:
    with mx.autograd.pause():
        return [classic(array).copy() for array in arrays]
