"""The primary: takes gradients from Redis, updates the model, and publishes it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hvdgluon.optim.flat import stays_finite
from hvdgluon.optim.model import FlatModel, detached
from hvdgluon.optim.state import Snapshot, configure, num_update_of, snapshot_from_values
from hvdgluon.storage import archive, codec
from hvdgluon.trainers.asynchronous import description
from hvdgluon.trainers.asynchronous.description import Description
from hvdgluon.trainers.asynchronous.stored import StoredModel
from kvstore.redis import bundles
from kvstore.redis.bundles import Bundle
from kvstore.redis.queue import Queue, Queued

Say = Callable[[str], None]
Answered = list[tuple[Queued, dict[str, Any]]]
POLL_SECONDS = 0.25


class Primary:
    """All that it knows is in Redis, so it may be killed at any moment."""

    def __init__(self, queue: Queue, described: Description, average: int, say: Say) -> None:
        archive.check_version(described["format"], description.FORMAT, queue.connection.label)
        self._queue = queue
        self._average = self._quorum = average
        self._yet_to_come = 0
        self._say = say
        self._stored = StoredModel(queue.connection, described)
        state, self.version, self._stamp = self._stored.load()
        optimizer = detached(description.build_optimizer(state["optimizer"]), described["names"])
        self._model = FlatModel(optimizer, len(described["names"]), description.specs_of(described))
        self._untrained: dict[int, np.ndarray] = {}
        self._restore(state)
        self.committed = state
        """The model as Redis last had it. Any gradients applied since are still queued there."""
        self._waiting: dict[Queued, Bundle] = {}
        self._last_taken = b"0"

    @property
    def num_update(self) -> int:
        return self._model.optimizer.num_update

    def replace(self, state: Snapshot) -> None:
        self._restore(state)
        self.version += 1
        self._commit([])

    def serve_once(self) -> None:
        """Apply all that can be applied, and commit it together."""
        queue = self._queue
        answered: Answered = []
        arrived = queue.take(self._last_taken, POLL_SECONDS)
        for queued in arrived:
            self._last_taken = queued.id
            bundle = bundles.download(queue.connection, queued.payload)
            if bundle is None:
                queue.check_stamp(self._stamp)
                raise queue.connection.lost("a queued gradient")
            if "snapshot" in bundle.items:
                answered.append((queued, self._offer(b"".join(bundle.items["snapshot"]))))
            else:
                self._waiting[queued] = bundle
            while group := self._next_group(patient=True):
                answered += self._apply(group)
        while group := self._next_group(patient=False):
            answered += self._apply(group)
        if answered:
            self._commit(answered)
        elif not arrived:
            queue.check_stamp(self._stamp)

    def _commit(self, answered: Answered) -> None:
        state = self._model.snapshot()
        state["weights"].update(self._untrained)
        upload = self._stored.upload(state)
        self._queue.commit(upload, self._stamp, self.version, answered)
        self._stamp, self.committed = upload.stamp, state

    def _restore(self, state: Snapshot) -> None:
        self._model.restore(state)
        segments = self._model.layout.segments
        self._untrained |= {
            n: values for n, values in state["weights"].items() if n not in segments
        }

    def _offer(self, encoded: bytes) -> dict[str, Any]:
        """A worker's checkpoint. One that joins late must not undo the others' work."""
        state = snapshot_from_values(*codec.from_bytes(encoded))
        if num_update_of(state) < self.num_update:
            return {"kept": self.num_update}
        self._restore(state)
        self.version += 1
        return {}

    def _next_group(self, patient: bool) -> list[Queued]:
        """The oldest gradient of each of enough workers. Unless `patient`, of all that are left."""
        oldest: dict[int, Queued] = {}
        for queued in self._waiting:
            oldest.setdefault(queued.worker, queued)
        if len(oldest) >= self._average:
            self._set_quorum(self._average)
        elif patient or not oldest or not self._has_quorum(set(oldest)):
            return []
        return sorted(list(oldest.values())[: self._average], key=lambda queued: queued.worker)

    def _has_quorum(self, ready: set[int]) -> bool:
        alive, enrolled = self._queue.census()
        yet_to_come = max(0, self._average - enrolled)
        if yet_to_come and yet_to_come != self._yet_to_come:
            self._say(f"Waiting for {yet_to_come} more of {self._average} workers to join.")
        self._yet_to_come = yet_to_come
        self._set_quorum(min(self._average, len(alive | ready) + yet_to_come))
        return len(ready) >= self._quorum

    def _set_quorum(self, quorum: int) -> None:
        if quorum != self._quorum:
            reason = "left, or its heartbeat has stopped" if quorum < self._quorum else "joined"
            self._say(f"A worker has {reason}: going on with {quorum} of {self._average}.")
            self._quorum = quorum

    def _apply(self, group: list[Queued]) -> Answered:
        answered: Answered = []
        accepted = []
        for queued in group:
            push, items, _ = self._waiting.pop(queued)
            configure(self._model.optimizer, push["changes"])
            if not items:
                answered.append((queued, {}))
                continue
            # When averaging, or after a drop, a worker's own pushes need not each be an update.
            staleness = max(0, self.version - push["seen"])
            limit = math.inf if push["max_staleness"] is None else push["max_staleness"]
            gradient = np.frombuffer(b"".join(items["gradient"]), np.float32)
            passed = staleness <= limit and stays_finite(gradient)
            if passed:
                accepted.append((push, gradient))
            answered.append((queued, {"staleness": staleness, "accepted": passed}))
        if accepted:
            samples = sum(push["samples"] for push, _ in accepted)
            first, *others = (np.float32(push["samples"] / samples) * g for push, g in accepted)
            param_indices = {index for push, _ in accepted for index in push["numbers"]}
            self._model.update(sum(others, first), sorted(param_indices))
            self.version += 1
        return answered
