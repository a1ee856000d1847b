"""The server side of an update that needs whole tensors, or the global norm.

The workers push their chunks, order a measurement, order the update, and pull.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.optimizer import Optimizer

from hvdgluon.gradients.layout import Layout, Spec, allocate
from hvdgluon.gradients.norms import square_norm
from hvdgluon.state import attributes
from hvdgluon.updates.plain import PlainUpdate, States
from hvdgluon.updates.server_orders import Action, ServerOrder
from hvdgluon.updates.service import OptimizerService
from hvdgluon.updates.settings import NOT_STATE, PER_STEP


class Share(NamedTuple):
    """One server's part of the model."""

    specs: list[Spec]
    chunks: dict[int, tuple[int, int]]
    """By key, a range of the share's own layout."""
    order_key: int


class WholeTensorService(OptimizerService):
    def __init__(
        self,
        optimizer: Optimizer,
        names: Sequence[str],
        shares: dict[int, Share],
        states: States,
        server: int,
    ) -> None:
        super().__init__(optimizer, names)
        self._share = shares.get(server, Share([], {}, order_key=-1))
        self._layout = Layout(self._share.specs)
        self._received = allocate(self._layout.length)
        self._stored: dict[int, np.ndarray] = {}
        self._weights = {s.number: mx.nd.zeros(s.shape, dtype=s.dtype) for s in self._share.specs}
        # Nadam and LARS advance their own attributes from one parameter to the next, so each
        # server steps through all parameters, with one value standing in for those it lacks.
        self._stand_ins = {
            spec.number: mx.nd.ones((1,) * len(spec.shape), dtype=spec.dtype)
            for share in shares.values()
            for spec in share.specs
            if spec.number not in self._weights
        }
        self._update = PlainUpdate(optimizer, self._layout, self._received, seed=None)
        self._update.restore({n: state for n, state in states.items() if n in self._weights})

    def served_keys(self) -> Iterable[int]:
        return [*self._share.chunks, self._share.order_key]

    def export(self) -> tuple[States, dict[str, Any]] | None:
        if not self._weights:
            return None
        own = attributes.capture(self._optimizer, (*NOT_STATE, *PER_STEP))["attributes"]
        return self._update.export(list(self._weights)), own

    def receive(self, key: int, pushed: np.ndarray, stored: np.ndarray) -> None:
        if key != self._share.order_key:
            self._received[slice(*self._share.chunks[key])] = pushed
            self._stored[key] = stored
            return
        order = ServerOrder.read(pushed)
        held = [number for number in self._numbers if number in self._weights]
        reply = stored.view(np.float64)
        if order.action == Action.MEASURE:
            reply[0] = square_norm(self._layout, self._received, held)
            return
        if order.action == Action.LOAD_WEIGHTS:
            for number, weight in self._weights.items():
                weight[:] = self._layout.slots[number].values(self._received)
        else:
            self._step(order, held)
            reply[0] = self._optimizer.num_update
        self._publish()

    def _step(self, order: ServerOrder, held: list[int]) -> None:
        self._obey(order)
        self._update.apply(
            {number: self._weights[number] for number in held},
            {n: self._stand_ins[n] for n in self._numbers if n in self._stand_ins},
        )
        mx.nd.waitall()

    def _publish(self) -> None:
        for number, weight in self._weights.items():
            self._layout.slots[number].values(self._received)[:] = weight.asnumpy()
        for key, stored in self._stored.items():
            stored[:] = self._received[slice(*self._share.chunks[key])]
