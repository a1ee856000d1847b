"""The server side of asynchronous training: one message holds a server's whole shard."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from mxnet.optimizer import Optimizer

from hvdgluon.optim.state import Snapshot, configure
from hvdgluon.trainers.servers import Shards, model_of_server

PULL, UPDATE, UPDATE_IF_FRESH, EXCHANGE = range(4)
HEAD = 4
"""The values of a tail that come before its marks."""


def tail_values(parameters: int) -> int:
    return 2 * (HEAD + parameters)


def tail_of(message: np.ndarray, parameters: int) -> np.ndarray:
    """Going out: the action, alpha, the updates seen, the staleness limit, and a mark for each
    parameter to update.

    Coming back: the pushes applied, the optimizer's count, the staleness, and whether it passed.
    """
    return message[-tail_values(parameters) :].view(np.float64)


class AsyncService:
    """The first server judges each push's staleness, so that all servers apply the same ones.

    It does so in the push itself, or beforehand for a worker that asks for a ticket.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        names: Sequence[str],
        shards: Shards,
        keys: Mapping[int, int],
        ticket_key: int,
        server: int,
    ) -> None:
        self._key = keys.get(server, -1)
        self._model = model_of_server(optimizer, names, shards, server)
        self._parameters = len(names)
        self._ticket_key = ticket_key
        self._admitted = 0
        self._applied = 0

    def served_keys(self) -> Iterable[int]:
        return self._key, self._ticket_key

    def configure(self, changes: dict[str, Any]) -> None:
        configure(self._model.optimizer, changes)

    def snapshot(self) -> Snapshot | None:
        return self._model.snapshot() if self._model.layout.specs else None

    def restore(self, state: Snapshot) -> None:
        self._model.restore(state)

    def receive(self, key: int, pushed: np.ndarray, stored: np.ndarray) -> None:
        if key == self._ticket_key:
            stored.view(np.float64)[:] = self._judge(*pushed.view(np.float64))
            return
        model, length = self._model, len(self._model.weights)
        action, alpha, seen, limit, *marks = tail_of(pushed, self._parameters).tolist()
        staleness, passed = 0.0, action == UPDATE
        if action == UPDATE_IF_FRESH:
            staleness, passed = self._judge(seen, limit)
        if passed:
            model.update(pushed[:length], [index for index, mark in enumerate(marks) if mark])
            self._applied += 1
        if action == EXCHANGE:
            stored[:length] = np.float32(alpha) * (pushed[:length] - model.weights)
            model.weights += stored[:length]
        else:
            stored[:length] = model.weights
        answer = (self._applied, model.optimizer.num_update, staleness, passed)
        tail_of(stored, self._parameters)[:HEAD] = answer

    def _judge(self, seen: float, limit: float) -> tuple[float, bool]:
        staleness = self._admitted - seen
        self._admitted += int(staleness <= limit)
        return staleness, bool(staleness <= limit)
