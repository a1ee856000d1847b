"""MXNet's SGD, NAG, Adam, AdaGrad and RMSProp, in the kernel's terms."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import optimizer as built_in
from mxnet.optimizer import Optimizer

from hvdgluon.errors import UsageError
from hvdgluon.optim.settings import current_rate, multipliers
from hvdgluon.optim.state import States
from hvdgluon.tensors.kernel import Rule
from hvdgluon.tensors.layout import Layout, allocate
from hvdgluon.tensors.optimizers import count_update, update_counts
from kvstore.heap import release_freed_memory
from kvstore.native import as_ndarray, as_numpy

_SGD, _SGD_MOMENTUM, _NAG, _ADAM, _ADAGRAD, _RMSPROP, _RMSPROP_CENTERED = range(7)
_KINDS = (built_in.SGD, built_in.NAG, built_in.Adam, built_in.AdaGrad, built_in.RMSProp)


def can_fuse(optimizer: Optimizer) -> bool:
    """A subclass may do anything, so only the exact classes qualify."""
    return type(optimizer) in _KINDS


def is_lazy(optimizer: Optimizer) -> bool:
    """Whether it leaves alone the rows that a sparse gradient lacks."""
    return isinstance(optimizer, built_in.AdaGrad) or getattr(optimizer, "lazy_update", False)


def buffer_count(optimizer: Optimizer) -> int:
    """SGD and NAG have one even without momentum, which a script may still switch on."""
    if isinstance(optimizer, built_in.RMSProp):
        return 3 if optimizer.centered else 1
    return 2 if isinstance(optimizer, built_in.Adam) else 1


def flatten_states(optimizer: Optimizer, layout: Layout, states: States) -> list[np.ndarray]:
    """No buffers if there is no state."""
    has_arrays = any(state is not None for state in states.values())
    buffers = [allocate(layout.length) for _ in range(buffer_count(optimizer) if has_arrays else 0)]
    move_states(layout, dict(states), buffers)
    return buffers


def move_states(
    layout: Layout, states: States, buffers: Sequence[np.ndarray], writes: bool = True
) -> None:
    """It empties `states` as it goes, so that no array is held twice."""
    while states:
        index, state = states.popitem()
        if state is None:
            continue
        segment, arrays = layout.segments[index], state if isinstance(state, tuple) else [state]
        if [getattr(a, "shape", None) for a in arrays] != [segment.spec.shape] * len(buffers):
            raise UsageError(
                "The loaded state does not fit this optimizer. Build the trainer with the "
                "momentum, centered and multi_precision settings that it was saved with."
            )
        for buffer, array in zip(buffers, arrays, strict=True) if writes else ():
            dense = array.as_nd_ndarray().tostype("default") if array.stype != "default" else array
            buffer[segment.start : segment.stop] = as_numpy(dense.as_in_context(mx.cpu()))
        release_freed_memory()


def unflatten_states(
    optimizer: Optimizer, layout: Layout, buffers: Sequence[np.ndarray], indices: Collection[int]
) -> States:
    """Views, in the form that the optimizer's create_state gives."""
    is_tuple = isinstance(optimizer, built_in.Adam | built_in.RMSProp)
    states: dict[int, Any] = {}
    for index in layout.segments.keys() & indices:
        segment = layout.segments[index]
        arrays = tuple(as_ndarray(segment.values(buffer)) for buffer in buffers)
        states[index] = arrays if is_tuple else next(iter(arrays), None)
    return states


class Rules:
    """Reads the optimizer's attributes at each step, and keeps its counts as it would itself."""

    def __init__(self, optimizer: Optimizer, param_count: int) -> None:
        self._optimizer = optimizer
        self.rates = np.zeros(param_count, np.float32)
        self.decays = np.zeros_like(self.rates)
        self.has_state = self.needs_state()
        self._buffer_count = buffer_count(optimizer)
        self._multipliers: list[tuple[float, float]] = []

    def needs_state(self) -> bool:
        optimizer = self._optimizer
        return not isinstance(optimizer, built_in.SGD | built_in.NAG) or optimizer.momentum != 0

    def advance(self, param_indices: Sequence[int], scale: float) -> Rule:
        """Count an update of these parameters, given in order, and fill `rates` and `decays`."""
        optimizer = self._optimizer
        optimizer.rescale_grad = scale
        rule = self.rule()
        if (current := multipliers(optimizer, len(self.rates))) != self._multipliers:
            self._multipliers = current
            self._lr_mults, self._wd_mults = np.array(current, np.float64).T
        rates = self._count(param_indices)
        if rule.kind == _ADAM:
            rates = rates * self._bias_corrections()
        np.multiply(rates, self._lr_mults, out=self.rates, casting="same_kind")
        np.multiply(optimizer.wd, self._wd_mults, out=self.decays, casting="same_kind")
        return rule

    def _count(self, param_indices: Sequence[int]) -> float | np.ndarray:
        """Returns the learning rate: by parameter index, where it differs between them."""
        optimizer = self._optimizer
        num_update, earlier_rate = optimizer.num_update, current_rate(optimizer)
        count_update(optimizer, param_indices)
        counts, newest = update_counts(optimizer), optimizer.num_update
        if num_update == newest or counts[param_indices[0]] == newest:
            return optimizer.learning_rate
        # A parameter that was frozen lags in its count. MXNet's scheduler moves on only at the
        # first group of parameters with one that does not.
        first = next(i for i, index in enumerate(param_indices) if counts[index] == newest)
        first -= first % max(optimizer.aggregate_num, 1)
        rates = np.full(len(self.rates), optimizer.learning_rate, np.float64)
        if earlier_rate is not None:
            rates[param_indices[:first]] = earlier_rate
        return rates

    def _bias_corrections(self) -> float | np.ndarray:
        optimizer, counts = self._optimizer, update_counts(self._optimizer)
        steps = set(counts.values())
        indices = range(len(self.rates))
        t = steps.pop() if len(steps) == 1 else np.array([counts.get(i, 1) for i in indices])
        return (1 - optimizer.beta2**t) ** 0.5 / (1 - optimizer.beta1**t)

    def rule(self) -> Rule:
        o = self._optimizer
        common = (o.rescale_grad, _bound(o.clip_gradient))
        if isinstance(o, built_in.Adam):
            return Rule(_ADAM, *common, o.beta1, o.beta2, o.epsilon)
        if isinstance(o, built_in.AdaGrad):  # the others read 0 and less as no clipping
            bound = math.inf if o.clip_gradient is None else o.clip_gradient
            if bound < 0:
                raise UsageError("AdaGrad's clip_gradient cannot be negative. Pass None for none.")
            return Rule(_ADAGRAD, o.rescale_grad, bound, 0, 0, o.float_stable_eps)
        if isinstance(o, built_in.RMSProp):
            if buffer_count(o) != self._buffer_count:
                raise UsageError("RMSProp's centered cannot change. Pass it to a new trainer.")
            kind = _RMSPROP_CENTERED if o.centered else _RMSPROP
            return Rule(kind, *common, o.gamma1, o.gamma2, o.epsilon, _bound(o.clip_weights))
        # While the momentum is 0, MXNet's NAG overwrites its buffer and its SGD leaves it alone.
        self.has_state |= o.momentum != 0
        if not self.has_state or (isinstance(o, built_in.SGD) and o.momentum <= 0):
            return Rule(_SGD, *common)
        kind = _NAG if isinstance(o, built_in.NAG) else _SGD_MOMENTUM
        return Rule(kind, *common, max(o.momentum, 0))


def _bound(limit: float | None) -> float:
    return limit if limit and limit > 0 else math.inf
