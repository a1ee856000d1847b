"""The update through MXNet's own optimizer classes. It suits every optimizer and type."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from mxnet.optimizer import Optimizer

from hvdgluon.gradients.layout import Layout
from hvdgluon.gradients.local import as_gradient
from hvdgluon.internals.optimizers import count_on_device
from hvdgluon.randomness import seeded
from hvdgluon.updates.settings import may_draw_random_numbers
from kvstore.native import as_ndarray

States = dict[int, Any]
"""By parameter number, what the optimizer's create_state returns: arrays, often in tuples."""


def copy_state(state: Any, ctx: mx.Context) -> Any:
    if isinstance(state, NDArray):
        return state.copyto(ctx)
    if isinstance(state, list | tuple):
        items = [copy_state(item, ctx) for item in state]
        return items if isinstance(state, list) else tuple(items)
    if isinstance(state, dict):
        return {key: copy_state(item, ctx) for key, item in state.items()}
    return state.copy() if isinstance(state, np.ndarray) else state


class PlainUpdate:
    """Reads gradients from `total`, which the optimizer may overwrite."""

    def __init__(
        self, optimizer: Optimizer, layout: Layout, total: np.ndarray, seed: int | None
    ) -> None:
        """With a `seed`, all ranks draw the same noise, so that their weights stay equal."""
        self._optimizer = optimizer
        self._layout = layout
        self._total = total
        self._views = {n: as_ndarray(slot.values(total)) for n, slot in layout.slots.items()}
        self._updater = mx.optimizer.get_updater(optimizer)
        self._seed = seed if may_draw_random_numbers(optimizer) else None
        self._ctx = mx.cpu()

    def apply(self, weights: Mapping[int, NDArray], absent: Mapping[int, NDArray] = {}) -> None:
        """Update `weights` in place. The `absent` ones only advance the optimizer's counts."""
        if not weights and not absent:
            return
        pairs = {number: (stand_in.zeros_like(), stand_in) for number, stand_in in absent.items()}
        for number, weight in weights.items():
            slot = self._layout.slots[number]
            gradient = as_gradient(slot, self._total, self._views[number], weight.context)
            pairs[number] = (gradient, weight)
        numbers = sorted(pairs)
        self._move_to(pairs[numbers[0]][1].context)
        count = self._optimizer.num_update
        with nullcontext() if self._seed is None else seeded(self._seed, count):
            self._updater(numbers, [pairs[n][0] for n in numbers], [pairs[n][1] for n in numbers])

    def export(self, numbers: Sequence[int] | None = None) -> States:
        states = self._updater.states
        kept = states if numbers is None else [n for n in numbers if n in states]
        return {number: copy_state(states[number], mx.cpu()) for number in kept}

    def restore(self, states: States) -> None:
        self._updater.states = copy_state(states, self._ctx)
        self._updater.states_synced = dict.fromkeys(states, True)

    def _move_to(self, ctx: mx.Context) -> None:
        count_on_device(self._optimizer, ctx.device_id)
        if ctx != self._ctx:
            self._ctx = ctx
            self.restore(self._updater.states)
