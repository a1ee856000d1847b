"""Sends a queued step's messages in a planned order, a few at a time.

The engines serve messages in the order of their start. Holding the others back is what lets the
first layers' gradients, which come last, go ahead.
"""

import time
from collections import Counter, deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from hvdgluon.comm.backends.base import Backend
from hvdgluon.tensors.holds import Hold, watch
from hvdgluon.trainers.synchronous.overlap.schedule import VERDICT, plan_order
from hvdgluon.trainers.synchronous.reducers import Reducer
from hvdgluon.trainers.synchronous.transfers import Uncompressed
from kvstore import trace

if TYPE_CHECKING:
    from hvdgluon.trainers.synchronous.work.summing import SummingWork

_IN_FLIGHT = 4
_NOT_FINITE, _BUSY_SECONDS, _READY_AT = 0, 1, slice(2, None)


class Stream:
    """The verdict also carries each rank's times, from whose mean all plan the next step."""

    def __init__(self, backend: Backend, reducer: Reducer, transfer: Uncompressed) -> None:
        self._ranks = backend.size
        self._reducer = reducer
        self._transfer = transfer
        self._layout = layout = reducer.buffer.layout
        self._verdict = backend.open_small(np.zeros(2 + len(layout.buckets), np.float32))
        self._order = [*range(len(layout.messages)), VERDICT]
        self._busy_seconds = 0.0

    def run(
        self,
        update: "SummingWork",
        on_backward_end: Callable[[], None],
        approve: Callable[[], None] | None,
    ) -> bool:
        """Leave the sum in the reducer's `work`. All ranks of a host go through the same calls.

        With `approve`, call it once all gradients are known to be finite, and from then on update
        the buckets as they arrive. Returns whether it has.
        """
        self._update, self._approve, self._is_approved = update, approve, False
        self._unfilled = set(range(len(self._layout.buckets)))
        self._unsent = set(self._unfilled)
        self._missing = Counter(message.bucket for message in self._layout.messages)
        self._arrived: list[int] = []
        self._flying: deque[tuple[int, float, Hold]] = deque()
        self._busy_until, busy_before, self._busy_seconds = 0.0, self._busy_seconds, 0.0
        try:
            for number in self._order:
                if number == VERDICT:
                    self._send_verdict(busy_before, on_backward_end)
                else:
                    self._send(number)
                self._apply_arrived()
            while self._flying:
                self._receive()
                self._apply_arrived()
        finally:
            del self._update, self._approve
        self._reducer.host_group.barrier()
        means = (self._verdict.values / self._ranks).tolist()
        rate = means[_BUSY_SECONDS] / self._layout.length
        self._order = plan_order(self._layout.messages, means[_READY_AT], rate)
        return self._is_approved

    def _send(self, number: int) -> None:
        while len(self._flying) >= _IN_FLIGHT:
            self._fill_ready()
            self._receive()
        bucket = self._layout.messages[number].bucket
        if bucket in self._unsent:
            self._unsent.remove(bucket)
            self._fill(bucket)
            self._reducer.host_group.barrier()
            self._reducer.sum_on_host(*self._layout.buckets[bucket][:2])
        started = time.perf_counter()
        self._flying.append((number, started, watch(self._transfer.start(number).arrays)))

    def _send_verdict(self, busy_seconds: float, on_backward_end: Callable[[], None]) -> None:
        for bucket in sorted(self._unfilled):
            self._fill(bucket)
        on_backward_end()
        values, times = self._verdict.values, [hold.started_at for hold in self._update.ready]
        values[_NOT_FINITE] = bool(self._approve) and not self._update.is_own_finite()
        values[_BUSY_SECONDS] = busy_seconds
        values[_READY_AT] = np.subtract(times, max(times))
        started = time.perf_counter()
        self._verdict.start()
        self._flying.append((VERDICT, started, watch(self._verdict.arrays)))

    def _receive(self) -> None:
        number, started, arrival = self._flying.popleft()
        arrival.wait()
        self._busy_seconds += max(0, arrival.started_at - max(started, self._busy_until))
        self._busy_until = max(self._busy_until, arrival.started_at)
        if number != VERDICT:
            self._transfer.finish(number, arrival.started_at)
            bucket = self._layout.messages[number].bucket
            self._missing[bucket] -= 1
            self._arrived += [] if self._missing[bucket] else [bucket]
            return
        self._verdict.wait()
        trace.add("exchange", "verdict", started, arrival.started_at)
        if self._approve and not self._verdict.values[_NOT_FINITE]:
            self._is_approved = True
            self._approve()

    def _apply_arrived(self) -> None:
        if self._is_approved and self._arrived:
            self._reducer.host_group.barrier()  # the host's first rank has received them
            while self._arrived:
                self._update.apply(self._arrived.pop())

    def _fill(self, bucket: int) -> None:
        if bucket in self._unfilled:
            self._unfilled.remove(bucket)
            self._update.fill(bucket)

    def _fill_ready(self) -> None:
        """While the link is busy, so that little is left to do when backward ends."""
        for bucket in [b for b in self._unfilled if self._update.ready[b].has_started]:
            self._fill(bucket)


def open_stream(backend: Backend, reducer: Reducer) -> Stream | None:
    messages = reducer.transfer.as_messages() if reducer.transfer else None
    return Stream(backend, reducer, messages) if messages else None
