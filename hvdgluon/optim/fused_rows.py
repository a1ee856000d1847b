"""The fused update for a model that also has sparse gradients. Each rank updates all their rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mxnet.ndarray import NDArray
from mxnet.optimizer import Optimizer

from hvdgluon.optim.fused import FusedOptimizer
from hvdgluon.optim.rules import buffer_count, flatten_states, is_lazy, unflatten_states
from hvdgluon.optim.state import States
from hvdgluon.tensors import kernel
from hvdgluon.tensors.layout import Layout, TensorSpec, allocate
from hvdgluon.tensors.rows import Rows, SparseGradients
from kvstore.native import as_numpy


class FusedRowsOptimizer(FusedOptimizer):
    def __init__(
        self,
        elsewhere: Sequence[TensorSpec],
        optimizer: Optimizer,
        layout: Layout,
        *others: Any,
    ) -> None:
        """The tables `elsewhere` are on the servers, and only advance the counts here."""
        super().__init__(optimizer, layout, *others)
        own = [spec for spec in layout.sparse.values() if spec not in elsewhere]
        self._tables = Layout(spec._replace(sparse=False) for spec in own)
        self._table_states = self._no_states()
        self.tables = frozenset(self._tables.segments)

    def update_tables(
        self, weights: Mapping[int, NDArray], gradients: SparseGradients, scale: float
    ) -> None:
        self._rule.scale = scale
        for index, weight in weights.items():
            segment, table = self._tables.segments[index], as_numpy(weight)
            ids, values = self._gradient_of(index, gradients.rows(index))
            states = kernel.addresses([segment.values(own) for own in self._table_states], 3)
            rows = (ids.ctypes.data, len(ids), segment.spec.size // segment.spec.shape[0])
            factors = (self.rules.rates[index], self.rules.decays[index])
            arrays = (table.ctypes.data, values.ctypes.data, states)
            self._kernel.update_rows(*rows, self._rule, *factors, *arrays)

    def export_states(self) -> States:
        buffers = self._table_states if self.rules.has_state else []
        tables = unflatten_states(self.optimizer, self._tables, buffers, self._updated)
        return super().export_states() | tables

    def import_states(self, states: States) -> None:
        own = {index: states.pop(index) for index in self.tables & states.keys()}
        super().import_states(states)
        loaded = flatten_states(self.optimizer, self._tables, own)
        self._table_states = loaded or self._no_states()
        self.rules.has_state |= bool(loaded)
        self._updated.update(own)

    def _no_states(self) -> list[np.ndarray]:
        return [allocate(self._tables.length) for _ in range(buffer_count(self.optimizer))]

    def _gradient_of(self, index: int, rows: Rows) -> Rows:
        if is_lazy(self.optimizer):
            return Rows(np.ascontiguousarray(rows.ids), np.ascontiguousarray(rows.values))
        whole = np.zeros(self._tables.segments[index].spec.shape, np.float32)
        whole[rows.ids] = rows.values
        return Rows(np.arange(len(whole)), whole)
