"""The update through MXNet's own optimizer classes. It suits every optimizer and type."""

from collections.abc import Collection, Sequence
from functools import partial

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from mxnet.optimizer import Optimizer

from hvdgluon.optim.flat import FlatOptimizer, Weights, square_norm
from hvdgluon.optim.state import States, copy_state
from hvdgluon.optim.tables import needs_sparse_weight, update_table
from hvdgluon.tensors.gradients import as_gradient
from hvdgluon.tensors.layout import Layout, TensorSpec
from hvdgluon.tensors.optimizers import count_on_device
from hvdgluon.tensors.randomness import call_seeded
from kvstore.native import as_ndarray


class PlainOptimizer(FlatOptimizer):
    noise_seed: int | None = None
    """With one, all ranks' optimizers draw the same noise, so that their weights stay equal."""

    def __init__(
        self,
        optimizer: Optimizer,
        layout: Layout,
        gradient: np.ndarray,
        elsewhere: Sequence[TensorSpec] = (),
    ) -> None:
        """The tensors `elsewhere` are on other servers."""
        super().__init__(optimizer, layout, gradient)
        self._own = layout.spec_by_index.keys() - {spec.param_index for spec in elsewhere}
        self._views = {i: as_ndarray(s.values(gradient)) for i, s in layout.segments.items()}
        # Nadam and LARS advance their own attributes from one parameter to the next, so each
        # server steps through all parameters, with one value standing in for those it lacks.
        self._stand_ins = {
            spec.param_index: mx.nd.ones((1,) * len(spec.shape), mx.cpu(), spec.dtype)
            for spec in elsewhere
        }
        self._updater = mx.optimizer.get_updater(optimizer)
        self._ctx = mx.cpu()

    def measure(self, addends: Sequence[np.ndarray], param_indices: Collection[int]) -> float:
        (total,) = addends
        self._take(total)
        return square_norm(self.layout, self.gradient, param_indices)

    def update(
        self, gradient: np.ndarray, weights: Weights, param_indices: Collection[int], scale: float
    ) -> None:
        self._take(gradient)
        self.queue_update(weights, param_indices, scale)
        mx.nd.waitall()  # the optimizer reads the buffer that the next step overwrites

    def queue_update(self, weights: Weights, param_indices: Collection[int], scale: float) -> None:
        held = weights.arrays(self._own.intersection(param_indices))
        ctx = held[min(held)].context if held else mx.cpu()
        ones = {i: a.as_in_context(ctx) for i, a in self._stand_ins.items() if i in param_indices}
        pairs = {i: (one.zeros_like(), one) for i, one in ones.items()}
        pairs |= {i: (self._gradient_of(i, weight.context), weight) for i, weight in held.items()}
        if not (indices := sorted(pairs)):
            return
        self._move_to(ctx)
        self.optimizer.rescale_grad = scale
        if needs_sparse_weight(self._updater):
            for index in filter(self._is_table, held):
                update_table(self._updater, index, *pairs[index])
                indices.remove(index)
        if indices:
            gradients, arrays = ([pairs[i][side] for i in indices] for side in (0, 1))
            call, seed = partial(self._updater, indices, gradients, arrays), self.noise_seed
            call() if seed is None else call_seeded(call, seed, self.optimizer.num_update, ctx=ctx)
        weights.write_back(held)

    def export_states(self) -> States:
        states = self._updater.states
        return {index: states[index] for index in self._own & states.keys()}

    def import_states(self, states: States) -> None:
        self._updater.states_synced = dict.fromkeys(states, True)
        self._updater.states = {i: copy_state(states.pop(i), self._ctx) for i in list(states)}

    def _gradient_of(self, index: int, ctx: mx.Context) -> NDArray:
        return as_gradient(self.layout.segments[index], self.gradient, self._views[index], ctx)

    def _is_table(self, index: int) -> bool:
        return False

    def _take(self, gradient: np.ndarray) -> None:
        if gradient is not self.gradient:
            self.gradient[:] = gradient

    def _move_to(self, ctx: mx.Context) -> None:
        count_on_device(self.optimizer, ctx.device_id)
        if ctx != self._ctx:
            self._ctx = ctx
            self.import_states(self._updater.states)
