"""Weights in one buffer, with their optimizer: on a server, in the Redis primary or in a worker."""

from collections.abc import Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from mxnet.optimizer import Optimizer

from hvdgluon.optim import attributes
from hvdgluon.optim.flat import FlatOptimizer
from hvdgluon.optim.fused import FusedOptimizer, is_fusable
from hvdgluon.optim.plain import PlainOptimizer
from hvdgluon.optim.state import Snapshot, configure, copy_state, snapshot_of
from hvdgluon.tensors.arrays import arrays_in
from hvdgluon.tensors.layout import Layout, TensorSpec, allocate
from kvstore.native import as_ndarray


def detached(optimizer: Optimizer, names: Sequence[str]) -> Optimizer:
    """For a process that has no net: stand-ins hold the parameters' multipliers."""
    optimizer.param_dict = {
        index: SimpleNamespace(name=name, lr_mult=1.0, wd_mult=1.0)
        for index, name in enumerate(names)
    }
    return optimizer


class FlatModel:
    """It is the `Weights` of its own `flat_optimizer`."""

    def __init__(
        self,
        optimizer: Optimizer,
        param_count: int,
        specs: Sequence[TensorSpec],
        elsewhere: Sequence[TensorSpec] = (),
    ) -> None:
        """Those `elsewhere` are on other servers, and only advance the optimizer's counts here."""
        self.optimizer = optimizer
        self.layout = layout = Layout(specs)
        self.weights = allocate(layout.length)
        self.flat_optimizer: FlatOptimizer = (
            FusedOptimizer(optimizer, layout, allocate(layout.length), param_count)
            if is_fusable(optimizer, layout)
            else PlainOptimizer(optimizer, layout, allocate(layout.length), elsewhere)
        )
        self._param_count = param_count
        self._addresses = layout.byte_offsets(param_count) + self.weights.ctypes.data
        self._views = {i: as_ndarray(s.values(self.weights)) for i, s in layout.segments.items()}

    def update(
        self, gradient: np.ndarray, param_indices: Collection[int], scale: float = 1
    ) -> None:
        self.flat_optimizer.update(gradient, self, param_indices, scale)

    def snapshot(self) -> Snapshot:
        weights = {i: s.values(self.weights).copy() for i, s in self.layout.segments.items()}
        states = copy_state(self.flat_optimizer.export_states(), mx.cpu())
        for array in arrays_in(states):  # the next update does not ask the engine
            array.wait_to_read()
        return snapshot_of(self.optimizer, self._param_count, states, weights)

    def restore(self, state: Snapshot) -> None:
        """Weights that `state` lacks stay as they are."""
        segments = self.layout.segments
        for index in segments.keys() & state["weights"].keys():
            segments[index].values(self.weights)[:] = state["weights"][index]
        attributes.assign(attributes.prepare(self.optimizer, state["optimizer"]))
        configure(self.optimizer, {"counts": state["counts"], "multipliers": state["multipliers"]})
        self.flat_optimizer.import_states(
            {i: s for i, s in state["states"].items() if i in segments}
        )

    def addresses(self) -> Any:
        return self._addresses.ctypes.data

    def note_written(self) -> None:
        """Nothing caches these weights."""

    def arrays(self, param_indices: Collection[int]) -> dict[int, NDArray]:
        """In each parameter's own type, which the optimizer's state depends on."""
        segments = self.layout.segments
        return {i: self._views[i].astype(segments[i].spec.dtype, copy=False) for i in param_indices}

    def write_back(self, arrays: Mapping[int, NDArray]) -> None:
        for index, array in arrays.items():
            if array is not self._views[index]:
                array.astype("float32").copyto(self._views[index])
