"""The workers' side of the fused update on the servers: equal chunks, one pipelined round."""

import itertools
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
from mxnet.optimizer import Optimizer

from hvdgluon.fused import kernel
from hvdgluon.fused.kernel import Pieces
from hvdgluon.fused.optimizers import FusedOptimizer
from hvdgluon.gradients.layout import allocate
from hvdgluon.gradients.local import LocalGradients
from hvdgluon.group import roll_call as marks
from hvdgluon.internals.optimizers import update_counts
from hvdgluon.state.weights import set_weight
from hvdgluon.updates.on_servers import ServerPath
from hvdgluon.updates.path import Order, Training
from hvdgluon.updates.plain import States
from hvdgluon.updates.server_orders import ORDER_VALUES, Action, ServerOrder
from hvdgluon.updates.streaming import Placement, StreamingService
from kvstore.client import Client
from kvstore.placement import Chunk
from kvstore.server import Service


class StreamingPath(ServerPath):
    """Every chunk ends with the order, so all servers take the same step without conferring."""

    name = "kvstore-servers+fused"

    def __init__(self, training: Training, local: LocalGradients, client: Client) -> None:
        super().__init__(training, local, client)
        self._fused = FusedOptimizer(training.optimizer)
        chunks = client.spread(local.layout.length)
        edges = [0, *itertools.accumulate(c.stop - c.start + ORDER_VALUES for c in chunks)]
        messages = [Chunk(c.server, *edges[i : i + 2]) for i, c in enumerate(chunks)]
        self._wire = client.array(allocate(edges[-1]), messages)
        self._messages = [self._wire.values[start:stop] for _, start, stop in messages]
        self._chunks = dict(zip(self._wire.keys, chunks, strict=True))
        self._pulled = allocate(local.layout.length)
        self._is_direct = all(spec.is_plain for spec in local.layout.specs)
        self._pieces = Pieces.of(local.layout)

    def begin(self, numbers: Collection[int], may_send: bool) -> int:
        flags = super().begin(numbers, may_send)
        # No server sees the whole sum, so each rank vouches that its part cannot overflow it.
        limit = np.finfo(np.float32).max / self._training.group.size
        for start, stop in self.local.layout.runs(set(numbers)):
            values = self.local.flat[start:stop]
            if not -limit <= values.min() <= values.max() <= limit:
                return flags | marks.NOT_FINITE
        return flags

    def _service(self, optimizer: Optimizer, states: States) -> Callable[[int], Service]:
        layout = self.local.layout
        flat = [allocate(layout.length) for _ in range(self._fused.state_count if states else 0)]
        for number, state in states.items():
            slot = layout.slots[number]
            for whole, part in zip(
                flat, self._fused.from_state(state, slot.spec.shape), strict=True
            ):
                slot.values(whole)[:] = part
        placement = Placement(layout.specs, self._chunks)
        return partial(StreamingService, optimizer, self._names(), placement, flat)

    def _assemble(self, parts: list[Any]) -> tuple[States, dict[str, Any]]:
        layout = self.local.layout
        flat = [allocate(layout.length) for _ in range(self._fused.state_count)]
        for key, arrays in itertools.chain.from_iterable(part.items() for part in parts):
            for whole, array in zip(flat, arrays, strict=True):
                whole[slice(*self._chunks[key][1:])] = array
        counts = update_counts(self._training.optimizer)
        return {
            number: self._fused.as_state([slot.values(whole) for whole in flat])
            for number, slot in layout.slots.items()
            if number in counts
        }, {}

    def _holds(self, number: int, weight: np.ndarray) -> bool:
        return np.array_equal(self.local.layout.slots[number].values(self._pulled), weight)

    def _load_weights(self, weights: dict[int, np.ndarray] | None) -> None:
        for number, weight in (weights or {}).items():
            self.local.layout.slots[number].values(self._pulled)[:] = weight
        leads = weights is not None
        self._exchange(self._pulled if leads else None, ServerOrder(Action.LOAD_WEIGHTS), leads)

    def _update(self, order: Order) -> bool:
        if order.flags & marks.NOT_FINITE:
            return False
        leads = self._training.group.rank == order.leader
        gradient = self.local.flat if leads or not order.summed else None
        self._exchange(gradient, self._count(order, order.scale), leads)
        if self._is_direct:
            self._with_weights(kernel.required().collect, order.numbers)
            self.local.weights.note_written()
            return True
        for number in order.numbers:
            weight = self.local.layout.slots[number].values(self._pulled)
            set_weight(self._training.parameters[number], weight)
        return True

    def _weights_are_edited(self) -> bool:
        if not self._is_direct:
            return super()._weights_are_edited()
        return any(self._with_weights(kernel.required().differs, self.local.weights.numbers))

    def _with_weights(self, function: Any, numbers: Collection[int]) -> list[int]:
        places = (self._pulled.ctypes.data, self.local.weights.addresses())
        return self._pieces.only(numbers).run(function, *places)

    def _exchange(self, flat: np.ndarray | None, order: ServerOrder, leads: bool) -> None:
        pairs = list(zip(self._chunks.values(), self._messages, strict=True))
        for chunk, message in pairs:
            message[:-ORDER_VALUES] = 0 if flat is None else flat[chunk.start : chunk.stop]
            message[-ORDER_VALUES:] = 0
            if leads:
                order.write(message[-ORDER_VALUES:])
        self._wire.push_and_pull()
        self._wire.wait()
        for chunk, message in pairs:
            self._pulled[chunk.start : chunk.stop] = message[:-ORDER_VALUES]
        size = self._wire.values.nbytes
        self._training.stats.count_bytes(sent=size, received=size)
