"""The update as one compiled pass. Ranks that share memory each sum and update one shard."""

import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from mxnet.ndarray import NDArray
from mxnet.optimizer import Optimizer

from hvdgluon.comm.host_group import HostGroup
from hvdgluon.optim.flat import FlatOptimizer, Weights
from hvdgluon.optim.rules import Rules, buffer_count, can_fuse, move_states, unflatten_states
from hvdgluon.optim.state import States
from hvdgluon.tensors import kernel
from hvdgluon.tensors.kernel import Pieces
from hvdgluon.tensors.layout import Bucket, Layout, allocate
from hvdgluon.tensors.rows import SparseGradients


def is_fusable(optimizer: Optimizer, layout: Layout) -> bool:
    suits = can_fuse(optimizer) and layout.is_dense_float32 and bool(layout.segments)
    return suits and kernel.library() is not None


class FusedOptimizer(FlatOptimizer):
    suffix = "+fused"
    tables: frozenset[int] = frozenset()
    """The parameters whose gradients come as rows."""
    sharing_seconds = 0.0
    """The time so far in which ranks of one host summed or exchanged their shards."""

    def __init__(
        self,
        optimizer: Optimizer,
        layout: Layout,
        gradient: np.ndarray,
        param_count: int,
        host_group: HostGroup | None = None,
        memory: Sequence[np.ndarray] | None = None,
    ) -> None:
        """The `host_group` shares `gradient`, and `memory` of the `buffer_lengths`."""
        super().__init__(optimizer, layout, gradient)
        self.rules = Rules(optimizer, param_count)
        self._kernel = kernel.required()
        self._host_group = host_group or HostGroup()
        squares, *self._buffers = memory or map(allocate, self.buffer_lengths(optimizer, layout))
        self._squares = squares.view(np.float64)
        self._buffer_addresses = kernel.addresses(self._buffers, 3)
        self._pieces = Pieces.of(layout)
        self._segment_bytes = layout.byte_offsets(param_count)
        self._chosen: Collection[int] | None = None
        self._updated: set[int] = set()

    @staticmethod
    def buffer_lengths(optimizer: Optimizer, layout: Layout) -> list[int]:
        return [2 * len(layout.pieces()), *[layout.length] * buffer_count(optimizer)]

    @property
    def state_buffers(self) -> list[np.ndarray]:
        """Flat, in the layout's order. SGD has none until it has momentum."""
        return self._buffers if self.rules.has_state else []

    def measure(self, addends: Sequence[np.ndarray], param_indices: Collection[int]) -> float:
        self._choose(param_indices)
        started = time.perf_counter()
        sums = (kernel.addresses(addends), len(addends), self.gradient.ctypes.data)
        self._own.run(self._kernel.add_up, *sums, self._squares.ctypes.data)
        if self._host_group.size > 1:
            self._host_group.barrier()
            self.sharing_seconds += time.perf_counter() - started
        return float(self._squares[self._piece_ids].sum())

    def update(
        self, gradient: np.ndarray, weights: Weights, param_indices: Collection[int], scale: float
    ) -> None:
        self.begin_update(param_indices, scale)
        self._run(self._own, gradient.ctypes.data, weights.addresses())
        weights.note_written()

    def begin_update(self, param_indices: Collection[int], scale: float) -> None:
        """Count an update, and note its settings. Its parts may then follow as they arrive."""
        self._choose(param_indices)
        self._rule = self.rules.advance(self._sorted, scale)
        self._updated.update(self._sorted)

    def update_bucket(self, bucket: Bucket, addresses: Any, scale: float) -> None:
        """From `gradient`. All ranks of the host call it together, and meet after the last."""
        if bucket not in self._buckets:
            pieces = self._pieces.only(set(bucket.param_indices).intersection(self._sorted))
            self._buckets[bucket] = pieces.shard(self._host_group.rank, self._host_group.size)
        self._rule.scale = scale
        own, others = self._buckets[bucket]
        self._run(own, self.gradient.ctypes.data, addresses)
        if self._host_group.size > 1:  # each rank has left its new weights in place of its gradient
            started = time.perf_counter()
            self._host_group.barrier()
            others.run(self._kernel.collect, self.gradient.ctypes.data, addresses)
            self.sharing_seconds += time.perf_counter() - started

    def update_tables(
        self, weights: Mapping[int, NDArray], gradients: SparseGradients, scale: float
    ) -> None:
        """The part of an update that `tables` names. Nothing may be reading the weights."""

    def update_range(
        self, start: int, stop: int, gradient: np.ndarray, weights: np.ndarray
    ) -> None:
        """The two arrays hold just this range of the layout."""
        if (start, stop) not in self._ranges:
            self._ranges[start, stop] = self._own.within(start, stop)
        origin = weights.ctypes.data - 4 * start
        addresses = self._segment_bytes + origin
        self._run(
            self._ranges[start, stop], gradient.ctypes.data - 4 * start, addresses.ctypes.data
        )

    def export_states(self) -> States:
        return unflatten_states(self.optimizer, self.layout, self.state_buffers, self._updated)

    def import_states(self, states: States) -> None:
        has_arrays = any(state is not None for state in states.values())
        if self._host_group.rank == 0:
            for buffer in self._buffers if self._updated else ():
                buffer[:] = 0
        self._updated = set(states)
        move_states(self.layout, states, self._buffers, writes=self._host_group.rank == 0)
        self.rules.has_state = has_arrays or self.rules.needs_state()
        self._host_group.barrier()

    def import_buffers(self, buffers: Sequence[np.ndarray], ranges: Sequence[slice]) -> None:
        """A server takes only its own ranges, so the rest of its buffers needs no memory."""
        for own, loaded in zip(self._buffers, buffers, strict=False):
            for part in ranges:
                own[part] = loaded[part]
        self.rules.has_state |= bool(buffers)

    def _run(self, pieces: Pieces, gradient: int, weights: Any) -> None:
        factors = (self.rules.rates.ctypes.data, self.rules.decays.ctypes.data)
        buffers = (gradient, self._buffer_addresses, self._host_group.size > 1)
        pieces.run(self._kernel.update, self._rule, weights, *factors, *buffers)

    def _choose(self, param_indices: Collection[int]) -> None:
        if param_indices != self._chosen:
            chosen = self._pieces.only(param_indices)
            self._own, _ = chosen.shard(self._host_group.rank, self._host_group.size)
            self._chosen, self._sorted = param_indices, sorted(param_indices)
            self._piece_ids = chosen.ids
            self._ranges: dict[tuple[int, int], Pieces] = {}
            self._buckets: dict[Bucket, tuple[Pieces, Pieces]] = {}
