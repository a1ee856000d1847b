"""MXNet's SGD, NAG, Adam, AdaGrad and RMSProp, in the kernel's terms."""

import math
from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import optimizer as built_in
from mxnet.optimizer import Optimizer

from hvdgluon.errors import UsageError
from hvdgluon.fused.kernel import Rule
from hvdgluon.internals.optimizers import count_update, update_counts
from hvdgluon.updates.settings import current_rate, multipliers

_SGD, _SGD_MOMENTUM, _NAG, _ADAM, _ADAGRAD, _RMSPROP, _RMSPROP_CENTERED = range(7)
_KINDS = (built_in.SGD, built_in.NAG, built_in.Adam, built_in.AdaGrad, built_in.RMSProp)


def can_fuse(optimizer: Optimizer) -> bool:
    """A subclass may do anything, so only the exact classes qualify."""
    return type(optimizer) in _KINDS


class FusedOptimizer:
    """Reads the optimizer's attributes at each step, and keeps its counts as it would itself."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self.rates = np.zeros(len(optimizer.param_dict), np.float32)
        self.decays = np.zeros_like(self.rates)
        self._multipliers: list[tuple[float, float]] = []
        sample = optimizer.create_state(0, mx.nd.zeros(1, ctx=mx.cpu()))
        self._state_is_tuple = isinstance(sample, tuple)
        self.state_count = len(self._arrays_of(sample))

    def advance(self, numbers: Sequence[int], scale: float) -> Rule:
        """Count an update of these parameters, given in order, and fill `rates` and `decays`."""
        optimizer = self._optimizer
        optimizer.rescale_grad = scale
        rule = self._rule()
        if (current := multipliers(optimizer)) != self._multipliers:
            self._multipliers = current
            self._lr_mults, self._wd_mults = np.array(current, np.float64).T
        rates = self._count(numbers)
        if rule.kind == _ADAM:
            rates = rates * self._bias_corrections()
        np.multiply(rates, self._lr_mults, out=self.rates, casting="same_kind")
        np.multiply(optimizer.wd, self._wd_mults, out=self.decays, casting="same_kind")
        return rule

    def as_state(self, arrays: Sequence[np.ndarray]) -> Any:
        """Copies, in the form that the optimizer's create_state gives."""
        state = tuple(mx.nd.array(array, ctx=mx.cpu()) for array in arrays)
        return state if self._state_is_tuple else next(iter(state), None)

    def from_state(self, state: Any, shape: tuple[int, ...]) -> list[np.ndarray]:
        arrays = self._arrays_of(state)
        if len(arrays) < self.state_count or any(
            getattr(a, "shape", None) != shape for a in arrays
        ):
            raise UsageError(
                "The loaded state does not fit this optimizer. Build the trainer with the "
                "momentum, centered and multi_precision settings that it was saved with."
            )
        return [array.asnumpy() for array in arrays[: self.state_count]]

    @staticmethod
    def _arrays_of(state: Any) -> list[Any]:
        return list(state) if isinstance(state, tuple) else [] if state is None else [state]

    def _count(self, numbers: Sequence[int]) -> float | np.ndarray:
        """Returns the learning rate: by parameter number, where it differs between them."""
        optimizer = self._optimizer
        num_update, earlier_rate = optimizer.num_update, current_rate(optimizer)
        count_update(optimizer, numbers)
        counts = update_counts(optimizer)
        if num_update == optimizer.num_update or counts[numbers[0]] == optimizer.num_update:
            return optimizer.learning_rate
        # A parameter that was frozen lags in its count. MXNet's scheduler moves on only at the
        # first group of parameters with one that does not.
        first = next(i for i, n in enumerate(numbers) if counts[n] == optimizer.num_update)
        first -= first % max(optimizer.aggregate_num, 1)
        rates = np.full(len(self.rates), optimizer.learning_rate, np.float64)
        rates[numbers[:first]] = optimizer.learning_rate if earlier_rate is None else earlier_rate
        return rates

    def _bias_corrections(self) -> float | np.ndarray:
        optimizer, counts = self._optimizer, update_counts(self._optimizer)
        steps = set(counts.values())
        t = (
            steps.pop()
            if len(steps) == 1
            else np.array([counts.get(n, 1) for n in range(len(self.rates))])
        )
        return (1 - optimizer.beta2**t) ** 0.5 / (1 - optimizer.beta1**t)

    def _rule(self) -> Rule:
        o = self._optimizer
        common = (o.rescale_grad, _bound(o.clip_gradient))
        if isinstance(o, built_in.Adam):
            return Rule(_ADAM, *common, o.beta1, o.beta2, o.epsilon)
        if isinstance(o, built_in.AdaGrad):
            return Rule(_ADAGRAD, *common, 0, 0, o.float_stable_eps)
        if isinstance(o, built_in.RMSProp):
            self._need_states(3 if o.centered else 1)
            kind = _RMSPROP_CENTERED if o.centered else _RMSPROP
            return Rule(kind, *common, o.gamma1, o.gamma2, o.epsilon, _bound(o.clip_weights))
        if o.momentum <= 0:
            return Rule(_SGD, *common)
        self._need_states(1)
        return Rule(_NAG if isinstance(o, built_in.NAG) else _SGD_MOMENTUM, *common, o.momentum)

    def _need_states(self, count: int) -> None:
        if count > self.state_count:
            raise UsageError(
                "The optimizer was built without the state that its settings now need. "
                "Pass momentum or centered when you build the trainer."
            )


def _bound(limit: float | None) -> float:
    return limit if limit and limit > 0 else math.inf
