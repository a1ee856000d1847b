"""The fused update for a caller that keeps the weights and the state in arrays of its own."""

import ctypes
from collections.abc import Sequence
from typing import Any

from mxnet.ndarray import NDArray
from mxnet.optimizer import Adam, Optimizer

from hvdgluon.optim.rules import Rules, buffer_count, can_fuse
from hvdgluon.tensors import kernel
from hvdgluon.tensors.arrays import arrays_in, is_plain
from hvdgluon.tensors.optimizers import count_and_rates, update_counts

_ONE_ROW = ctypes.byref(ctypes.c_int64(0))


class ListUpdate:
    """One update, counted when it is built. A thread calls it with the addresses of `arrays`."""

    def __init__(
        self,
        optimizer: Optimizer,
        indices: Sequence[Any],
        weights: Sequence[NDArray],
        states: Sequence[Any],
    ) -> None:
        self.arrays = [a for pair in zip(weights, states, strict=True) for a in arrays_in(pair)]
        self._sizes = [weight.size for weight in weights]
        self._rule = Rules(optimizer, 0).rule()
        self._rates, self._decays = count_and_rates(optimizer, indices)
        if isinstance(optimizer, Adam):
            for place, t in enumerate(update_counts(optimizer)[index] for index in indices):
                self._rates[place] *= (1 - optimizer.beta2**t) ** 0.5 / (1 - optimizer.beta1**t)

    @staticmethod
    def suits(
        optimizer: Optimizer,
        weights: Sequence[NDArray],
        gradients: Sequence[NDArray],
        states: Sequence[Any],
    ) -> bool:
        if not can_fuse(optimizer) or kernel.library() is None:
            return False
        count = buffer_count(optimizer) if Rules(optimizer, 0).has_state else 0
        for weight, gradient, state in zip(weights, gradients, states, strict=True):
            others, shape = [gradient, *arrays_in(state)], weight.shape
            fit = all(is_plain(array) and array.shape == shape for array in others)
            if len(others) != 1 + count or not fit or not is_plain(weight):
                return False
        return True

    def __call__(self, gradients: Sequence[int], addresses: Sequence[int]) -> None:
        update_rows, each = kernel.required().update_rows, len(addresses) // len(gradients)
        for place, gradient in enumerate(gradients):
            weight, *state = addresses[place * each : (place + 1) * each]
            factors = self._rates[place], self._decays[place]
            arrays = weight, gradient, (ctypes.c_void_p * 3)(*state)
            update_rows(_ONE_ROW, 1, self._sizes[place], self._rule, *factors, *arrays)
