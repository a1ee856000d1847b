"""Sends a queued step's messages in a planned order, a few at a time.

The engines serve messages in the order of their start. Holding the others back is what lets the
first layers' gradients, which come last, go ahead.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from hvdgluon.comm.group import Group
from hvdgluon.comm.link import link_of
from hvdgluon.tensors.holds import Hold, watch
from hvdgluon.trainers.synchronous.overlap.schedule import (
    VERDICT,
    messages_in_flight,
    plan_order,
    with_last_together,
)
from hvdgluon.trainers.synchronous.reducers import Reducer
from hvdgluon.trainers.synchronous.transfers import Uncompressed
from kvstore import trace

if TYPE_CHECKING:
    from hvdgluon.trainers.synchronous.work.summing import SummingWork

_NOT_FINITE, _BUSY_SECONDS, _READY_AT = 0, 1, slice(2, None)


class Stream:
    """The verdict also carries each rank's times, from whose mean all plan the next step."""

    def __init__(self, group: Group, reducer: Reducer, transfer: Uncompressed) -> None:
        backend, self._link = group.backend, link_of(group)
        self._ranks, self._sums_in_rounds = backend.size, backend.sums_in_rounds
        self._reducer = reducer
        self._transfer = transfer
        self._layout = layout = reducer.buffer.layout
        self._verdict = backend.open_small(np.zeros(2 + len(layout.buckets), np.float32))
        self._in_flight = messages_in_flight(layout.messages, self._link)
        self._order = [*range(len(layout.messages)), VERDICT]
        self._busy_seconds = 0.0
        self._recent_seconds: deque[float] = deque(maxlen=8)

    def sum_all(self, update: "SummingWork", on_backward_end: Callable[[], None]) -> None:
        """Leave the sum in the reducer's `work`. All ranks of a host go through the same calls.

        No part is more urgent than another, so the buckets leave in backward's order.
        """
        with self._running(update):
            for number, message in enumerate(messages := self._layout.messages):
                # Horovod fuses what is in flight, and very long messages fill a link less well.
                while (
                    len(self._flying) >= self._in_flight
                    and messages[self._flying[0][0]].bucket < message.bucket - 1
                ):
                    self._receive()
                self._send(number)
            on_backward_end()
            while self._flying:
                self._receive()

    def sum_and_apply(
        self,
        update: "SummingWork",
        on_backward_end: Callable[[], None],
        approve: Callable[[], None],
    ) -> bool:
        """Once all gradients are known to be finite, `approve`, and apply each bucket that arrives.

        Returns whether they are.
        """
        busy_before, is_approved = self._busy_seconds, False

        def receive() -> None:
            nonlocal is_approved
            if self._receive() == VERDICT and not self._verdict.values[_NOT_FINITE]:
                is_approved = True
                approve()
            if is_approved and self._arrived:
                self._reducer.host_group.barrier()  # the host's first rank has received them
                while self._arrived:
                    update.apply(self._arrived.pop())

        with self._running(update):
            for number in self._order:
                if number == VERDICT:
                    self._send_verdict(busy_before, on_backward_end)
                    continue
                while len(self._flying) >= self._in_flight:
                    self._fill_ready()
                    receive()
                self._send(number)
            while self._flying:
                receive()
        means = (self._verdict.values / self._ranks).tolist()
        # Waiting for another rank counts as busy too. A plan for too slow a link leaves it idle.
        self._recent_seconds.append(means[_BUSY_SECONDS])
        rate = min(filter(None, self._recent_seconds), default=0) / self._layout.length
        ready_at = means[_READY_AT]
        if self._link and self._sums_in_rounds:
            ready_at = with_last_together(self._layout.buckets, ready_at, self._link)
        self._order = plan_order(self._layout.messages, ready_at, rate)
        return is_approved

    @contextmanager
    def _running(self, update: "SummingWork") -> Iterator[None]:
        self._update = update
        self._unfilled = set(range(len(self._layout.buckets)))
        self._unsent = set(self._unfilled)
        self._missing = Counter(message.bucket for message in self._layout.messages)
        self._arrived: list[int] = []
        self._flying: deque[tuple[int, float, Hold]] = deque()
        self._busy_until = self._busy_seconds = 0.0
        try:
            yield
        finally:
            del self._update
        self._reducer.host_group.barrier()

    def _send(self, number: int) -> None:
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
        values[_NOT_FINITE] = not self._update.is_own_finite()
        values[_BUSY_SECONDS] = busy_seconds
        values[_READY_AT] = np.subtract(times, max(times))
        started = time.perf_counter()
        self._verdict.start()
        self._flying.append((VERDICT, started, watch(self._verdict.arrays)))

    def _receive(self) -> int:
        number, started, arrival = self._flying.popleft()
        arrival.wait()
        self._busy_seconds += max(0, arrival.started_at - max(started, self._busy_until))
        self._busy_until = max(self._busy_until, arrival.started_at)
        if number != VERDICT:
            self._transfer.finish(number, arrival.started_at)
            bucket = self._layout.messages[number].bucket
            self._missing[bucket] -= 1
            self._arrived += [] if self._missing[bucket] else [bucket]
        else:
            self._verdict.wait()
            trace.add("exchange", "verdict", started, arrival.started_at)
        return number

    def _fill(self, bucket: int) -> None:
        if bucket in self._unfilled:
            self._unfilled.remove(bucket)
            self._update.fill(bucket)

    def _fill_ready(self) -> None:
        """While the link is busy, so that little is left to do when backward ends."""
        for bucket in [b for b in self._unfilled if self._update.ready[b].has_started]:
            self._fill(bucket)


def open_stream(group: Group, reducer: Reducer) -> Stream | None:
    messages = reducer.transfer.as_messages() if reducer.transfer else None
    return Stream(group, reducer, messages) if messages else None
