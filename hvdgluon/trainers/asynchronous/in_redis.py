"""The shared model in Redis, updated by `hvdgluon serve`."""

import os
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from hvdgluon.errors import JobError, UsageError
from hvdgluon.optim.state import Snapshot, values_of
from hvdgluon.storage import codec
from hvdgluon.tensors.layout import Layout
from hvdgluon.trainers.asynchronous import description
from hvdgluon.trainers.asynchronous.description import Description
from hvdgluon.trainers.asynchronous.model_store import AsyncStats, GradientStore, Push
from hvdgluon.trainers.asynchronous.stored import StoredModel, register
from kvstore.redis import bundles
from kvstore.redis.connection import Connection
from kvstore.redis.heartbeat import Heartbeat
from kvstore.redis.queue import MAX_IN_FLIGHT, Queue
from kvstore.redis.store import RedisStore, connection_of

_WARN_SECONDS = 15
_NO_PRIMARY_SECONDS = 120
_NO_ANSWER_SECONDS = 1800


def connect(store: Any) -> Connection:
    try:
        return connection_of(store) if isinstance(store, RedisStore) else Connection(store)
    except ValueError as error:
        raise UsageError(str(error)) from None


class Membership:
    """A worker's id and heartbeat. They exist before deferred shapes are known."""

    def __init__(self, store: Any) -> None:
        self.queue = Queue(connect(store))
        self.queue.connection.require_no_eviction()
        self.worker = self.queue.enrol()
        self._heartbeat: Heartbeat | None = None
        self._pid = os.getpid()
        self.resume()

    def resume(self) -> None:
        self._heartbeat = self._heartbeat or Heartbeat(lambda: self.queue.beat(self.worker))

    def leave(self) -> None:
        if self._heartbeat:
            self._heartbeat.stop()
            self._heartbeat = None
            self.queue.leave(self.worker)

    def vanish(self) -> None:
        """For a trainer that is dropped, when nothing may wait or raise."""
        if self._heartbeat and os.getpid() == self._pid:
            self._heartbeat.stop(wait=False)


class RedisModelStore(GradientStore):
    name = "redis"
    starts_empty = False

    def __init__(
        self,
        layout: Layout,
        stats: AsyncStats,
        member: Membership,
        described: Description,
        first: Snapshot,
        max_staleness: int | None,
    ) -> None:
        """`first` becomes the shared model if there is none yet."""
        super().__init__(layout, stats)
        self._member = member
        self._queue = queue = member.queue
        self._limit = max_staleness
        self._pushed = self._answered = self._own_since_pull = self._version = 0
        self.untrained: dict[int, np.ndarray] = {}
        try:
            registered = register(queue, described, first)
            description.check_same(described, registered, queue.connection.label)
        except Exception:
            member.vanish()
            raise
        self._stored = StoredModel(queue.connection, registered)
        self.pull()

    def push(self, push: Push, pull: bool) -> bool:
        """Even a step without a gradient is sent: a primary that averages waits for it."""
        about = {
            "numbers": push.param_indices,
            "samples": push.samples,
            "changes": push.changes,
            "seen": self._version + self._own_since_pull,
            "max_staleness": self._limit,
        }
        self._send(about, {"gradient": push.gradient} if push.param_indices else {})
        self._own_since_pull += 1
        self.stats.count_bytes(sent=push.gradient.nbytes if push.param_indices else 0)
        dropped = self.stats.dropped
        self._await_answers(in_flight=0 if pull else MAX_IN_FLIGHT - 1)
        if pull or self.stats.dropped > dropped:
            self.pull()
            return True
        return False

    def pull(self) -> None:
        self._await_answers(in_flight=0)
        self.untrained, self._version, self.num_update = self._stored.weights()
        for index, segment in self.layout.segments.items():
            segment.values(self.weights)[:] = self.untrained.pop(index)
        self._own_since_pull = 0
        self.stats.count_bytes(received=self.weights.nbytes)

    def snapshot(self) -> Snapshot:
        self._await_answers(in_flight=0)
        return self._stored.load()[0]

    def restore(self, state: Snapshot) -> None:
        self._await_answers(in_flight=0)
        self._send({}, {"snapshot": codec.to_bytes(values_of(state))})
        self._await_answers(in_flight=0)

    def finish(self) -> None:
        self._await_answers(in_flight=0)
        self._member.leave()

    def _send(self, about: dict[str, Any], items: dict[str, Any]) -> None:
        queue, worker = self._queue, self._member.worker
        self._member.resume()
        payload = bundles.upload(queue.connection, about, items)
        only_one = self._pushed == self._answered
        self._until(lambda: queue.push(worker, self._pushed + 1, payload, only_one), pause=0.02)
        self._pushed += 1

    def _await_answers(self, in_flight: int) -> None:
        def few_enough_left() -> bool:
            if self._pushed - self._answered > in_flight:
                for answer in self._queue.answers(self._member.worker, self._answered, 1.0):
                    self._answered += 1
                    self._note(answer)
            return self._pushed - self._answered <= in_flight

        self._until(few_enough_left, pause=0)

    def _note(self, answer: dict[str, Any]) -> None:
        if "staleness" in answer:
            self.stats.count_push(answer["staleness"], answer["accepted"])
        elif "kept" in answer:
            warnings.warn(
                f"The model in {self._queue.connection.label} has had {answer['kept']} updates, "
                "more than the one loaded, so training goes on from it. To go back, use a new name "
                "(#name at the end of the URL).",
                RuntimeWarning,
                stacklevel=2,
            )

    def _until(self, done: Callable[[], bool], pause: float) -> None:
        """Outlasts a primary's restart."""
        label, has_warned = self._queue.connection.label, False
        started = last_served = time.monotonic()
        while not done():
            self._queue.check_holds(self._member.worker, self._pushed)
            now = time.monotonic()
            last_served = now if self._queue.has_primary() else last_served
            absent = now - last_served
            message = (
                f"No primary has served {label} for {absent:.0f} s. Run `hvdgluon serve` with that "
                "URL, including the #name."
            )
            if absent > _NO_PRIMARY_SECONDS:
                raise JobError(message)
            if now - started > _NO_ANSWER_SECONDS:
                raise JobError(
                    f"The primary of {label} has not answered for {now - started:.0f} s. With "
                    "--average it waits for other workers: see its output."
                )
            if absent > _WARN_SECONDS and not has_warned:
                has_warned = True
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            time.sleep(pause)
