"""Sums that operators ask for from MXNet's threads, such as those of batch norm across ranks.

Parallel branches reach their operators in no fixed order. So the ranks exchange headers in rounds,
each rank announcing one key a round, and a key is summed once all have announced it. A rank whose
script has entered some other collective call takes part with zeros, and then repeats its header.
"""

import atexit
import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from mxnet.ndarray import waitall

from hvdgluon.comm import background
from hvdgluon.comm.headers import Header
from hvdgluon.errors import JobError

CALL = "sync_batch_norm"
_PAUSE_SECONDS = 0.005
STUCK_SECONDS = 30.0
"""For how long all ranks may wait for different keys. Until then another branch may be running."""


operators: weakref.WeakSet[Any] = weakref.WeakSet()
"""Those that exist, and so may be queued. Each adds itself."""


def _wait_for_operators() -> None:
    if operators:
        waitall()


atexit.register(_wait_for_operators)
# At a fork MXNet waits for its operators with the interpreter locked, and these need it.
os.register_at_fork(before=_wait_for_operators)


class Key(NamedTuple):
    subject: int
    """From 1."""
    turn: int
    """Tells apart the sums of one subject."""
    length: int


@dataclass
class _Request:
    key: Key
    values: np.ndarray
    apply: Callable[[np.ndarray], None] | None
    is_announced: bool = False
    round: int = 0
    """That in which it was summed."""


class OperatorSums:
    def __init__(
        self,
        exchange: Callable[[Header], list[Header]],
        sum_in_place: Callable[[np.ndarray, str], None],
    ) -> None:
        self.on_absence: Callable[[Key, np.ndarray], None] = lambda key, total: None
        """Gets each sum that this rank has not asked for."""
        self._exchange, self._sum_in_place = exchange, sum_in_place
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._requests: list[_Request] = []
        self._is_in_round = False
        self._announcers: dict[Key, set[int]] = defaultdict(set)
        self._rounds = 0
        self._stuck_since: float | None = None
        self._error: Exception | None = None

    def sum(
        self, key: Key, values: np.ndarray, apply: Callable[[np.ndarray], None] | None = None
    ) -> int:
        """Sum float32 `values` in place. Returns a number for this sum, the same on all ranks.

        Calls of `apply(values)` come in one order on all ranks. An operator cannot raise, so a
        failure leaves NaN in `values`, and the script's next collective call raises it.
        """
        if os.getpid() != self._pid:  # a loader's worker is no rank
            return 0
        request = _Request(key, values, apply)
        with self._changed:
            self._requests.append(request)
            self._changed.notify_all()
        while self._take_turn(request):
            try:
                self._run_round()
            except Exception as error:
                self.fail(error)
            with self._changed:
                self._is_in_round = False
                self._changed.notify_all()
        if not request.round:
            values[:] = np.nan
        return request.round

    def fail(self, error: Exception) -> None:
        self._error = self._error or error

    def finish(self) -> None:
        """Wait for the operators, and raise what has failed in them."""
        _wait_for_operators()
        if error := self._error:
            self._error, self._stuck_since = None, None
            self._announcers.clear()
            raise error

    def take_part(self, headers: Sequence[Header]) -> bool:
        """Carry out a round. False if these headers are not a round's."""
        present = {rank for rank, header in enumerate(headers) if header.call == CALL}
        if not present:
            return False
        self._rounds += 1
        announced = {rank: _key_in(headers[rank]) for rank in present if headers[rank].subject}
        for rank, key in announced.items():
            self._announcers[key].add(rank)
        complete = sorted(key for key, ranks in self._announcers.items() if ranks >= present)
        for key in complete:
            del self._announcers[key]
            self._complete(key)
        if announced or complete:
            self._stuck_since = None
        elif any(headers[rank].fingerprint for rank in present):
            self._announcers.clear()
            raise JobError(
                "The ranks wait in different batch-norm layers. With sync_batch_norm, all ranks "
                "must make the same forward and backward passes in training mode. Run a pass of "
                "one rank alone outside autograd.record() and autograd.train_mode()."
            )
        else:
            self._stuck_since = self._stuck_since or time.monotonic()
        return True

    def _take_turn(self, request: _Request) -> bool:
        """One waiting thread at a time runs a round for all. False once the request is over."""
        with self._changed:
            self._changed.wait_for(lambda: request.round or not self._is_in_round)
            if request.round or self._error:
                self._requests = [other for other in self._requests if other is not request]
                return False
            self._is_in_round = True
            return True

    def _run_round(self) -> None:
        background.finish()
        with self._changed:
            request = self._changed.wait_for(self._next_to_announce, _PAUSE_SECONDS)
        if request:
            request.is_announced = True
            subject, turn, length = request.key
            header = Header(CALL, subject, detail=turn, row_count=length)
        else:
            waited = time.monotonic() - (self._stuck_since or time.monotonic())
            header = Header(CALL, fingerprint=waited > STUCK_SECONDS)
        self.take_part(self._exchange(header))

    def _next_to_announce(self) -> _Request | None:
        waiting = [request for request in self._requests if not request.round]
        taken = {request.key for request in waiting if request.is_announced}
        return next((request for request in waiting if request.key not in taken), None)

    def _complete(self, key: Key) -> None:
        own = (r for r in self._requests if r.key == key and r.is_announced and not r.round)
        request = next(own, None)
        values = request.values if request else np.zeros(key.length, np.float32)
        self._sum_in_place(values, CALL)
        if request is None:
            self.on_absence(key, values)
            return
        if request.apply:
            request.apply(values)
        request.round = self._rounds


def _key_in(header: Header) -> Key:
    return Key(header.subject, header.detail, header.row_count)
