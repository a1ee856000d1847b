"""The server side of the fused update: each chunk is updated and sent back as it arrives."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from mxnet.optimizer import Optimizer

from hvdgluon.fused import kernel
from hvdgluon.fused.kernel import Pieces, Rule
from hvdgluon.fused.optimizers import FusedOptimizer
from hvdgluon.gradients.layout import Layout, Spec, allocate
from hvdgluon.updates.server_orders import ORDER_VALUES, Action, ServerOrder
from hvdgluon.updates.service import OptimizerService
from kvstore.placement import Chunk


class HeldChunk:
    """A range of the flat layout. Its weights are the array that pulls read."""

    def __init__(self, layout: Layout, chunk: Chunk, states: list[np.ndarray]) -> None:
        self.length = chunk.stop - chunk.start
        self.states = states
        self._state_addresses = kernel.addresses(states, 3)
        self._all = Pieces.within(layout, chunk.start, chunk.stop)
        self._pieces = self._all

    def choose(self, numbers: Iterable[int]) -> None:
        self._pieces = self._all.only(list(numbers))

    def update(
        self, fused: FusedOptimizer, rule: Rule, gradient: np.ndarray, weights: np.ndarray
    ) -> None:
        # Offsets count from the chunk's start, so all parameters have the same address.
        addresses = np.full(len(fused.rates), weights.ctypes.data, np.uintp)
        factors = (addresses.ctypes.data, fused.rates.ctypes.data, fused.decays.ctypes.data)
        buffers = (gradient.ctypes.data, self._state_addresses, False)
        self._pieces.run(kernel.required().update, rule, *factors, *buffers)


class Placement(NamedTuple):
    specs: list[Spec]
    chunks: dict[int, Chunk]
    """By key."""


class StreamingService(OptimizerService):
    def __init__(
        self,
        optimizer: Optimizer,
        names: list[str],
        placement: Placement,
        states: list[np.ndarray] | None,
        server: int,
    ) -> None:
        """`states` are flat, over the whole layout."""
        super().__init__(optimizer, names)
        kernel.required()
        self._fused = FusedOptimizer(optimizer)
        layout = Layout(placement.specs)
        self._chunks: dict[int, HeldChunk] = {}
        for key, chunk in placement.chunks.items():
            if chunk.server == server:
                own = [allocate(chunk.stop - chunk.start) for _ in range(self._fused.state_count)]
                for part, whole in zip(own, states or (), strict=False):
                    part[:] = whole[chunk.start : chunk.stop]
                self._chunks[key] = HeldChunk(layout, chunk, own)
        self._due: set[int] = set()
        self._rule = Rule()

    def served_keys(self) -> Iterable[int]:
        return self._chunks

    def configure(self, numbers: list[int], *settings: Any) -> None:
        super().configure(numbers, *settings)
        for chunk in self._chunks.values():
            chunk.choose(numbers)

    def export(self) -> dict[int, list[np.ndarray]]:
        return {key: chunk.states for key, chunk in self._chunks.items()}

    def receive(self, key: int, pushed: np.ndarray, stored: np.ndarray) -> None:
        chunk = self._chunks[key]
        order = ServerOrder.read(pushed[-ORDER_VALUES:])
        if order.action == Action.LOAD_WEIGHTS:
            stored[:] = pushed
            return
        if not self._due:
            self._due = set(self._chunks)
            self._obey(order)
            self._rule = self._fused.advance(self._numbers, order.scale)
        self._due.remove(key)
        chunk.update(self._fused, self._rule, pushed, stored)
