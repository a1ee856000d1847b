"""Matching Horovod's calls by name, so that the ranks may make them in different orders.

A call begins a round, in which the ranks tell each other their new names. A name that all have told
is carried out. Usually that is the call's own. If not, the call returns an array that MXNet's
engine holds, and a thread goes on with the rounds until this rank has no open call left.

Sums of gradients always go to that thread. Those that one round finds ready travel as one buffer.
"""

import functools
import itertools
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from hvdgluon.comm import background
from hvdgluon.comm.group import Group
from hvdgluon.comm.headers import by_rank
from hvdgluon.comm.job import current_group
from hvdgluon.errors import JobError
from hvdgluon.storage import codec
from hvdgluon.tensors.addends import HeldAddends
from hvdgluon.tensors.holds import Hold, alias

_CALL = "a Horovod call"
_STALL_SECONDS = 60  # after which Horovod reports one
_PAUSE_SECONDS = 0.002


@dataclass(eq=False)
class _Request:
    name: str
    form: str
    """What all ranks must agree on."""
    work: Callable[[Group], Any] | None = None
    addends: HeldAddends | None = None
    """In place of `work`."""
    result: Future = field(default_factory=Future)

    @property
    def is_ready(self) -> bool:
        return self.addends is None or self.addends.hold.has_started


class Matcher:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._unnamed = itertools.count()
        self._lock = threading.Lock()
        self._has_thread = False
        self._new: list[_Request] = []
        self._open: dict[str, deque[_Request]] = defaultdict(deque)
        self._told: dict[str, list[deque[str]]]
        self._told = defaultdict(lambda: [deque() for _ in range(group.size)])
        self._heard_at = 0.0
        self._flat = np.zeros(0, np.float32)

    def read(self, tensor: NDArray) -> np.ndarray:
        if not self._has_thread:
            return codec.read(tensor)
        with mx.autograd.pause():  # waiting for all operators would wait for the open calls
            return tensor.copy().asnumpy()

    def get(self, name: str | None, form: str, work: Callable[[Group], Any]) -> Any:
        """Wait for the result of `work`, which all ranks run together."""
        return self._submit(name, form, work).result()

    def fill(
        self, output: NDArray, name: str | None, form: str, work: Callable[[Group], np.ndarray]
    ) -> None:
        """Like `get`. Readers of `output` wait instead."""
        result, array = self._submit(name, form, work), output.as_nd_ndarray()
        if result.done():
            array._sync_copyfrom(result.result())  # noqa: SLF001 (assignment would be recorded)
            return
        array.wait_to_read()
        memory, hold = alias(array), Hold([array])

        def write(_: Future) -> None:
            if hold.wait() and not result.exception():
                memory._sync_copyfrom(result.result())  # noqa: SLF001
            hold.release(result.exception())

        result.add_done_callback(write)

    def queue_sum(self, name: str, addends: HeldAddends) -> None:
        """It returns at once."""
        request = _Request(name, f"sum of {addends.sizes} values", addends=addends)
        request.result.add_done_callback(lambda result: addends.hold.release(result.exception()))
        with self._lock:
            self._new.append(request)
            had_thread, self._has_thread = self._has_thread, True
        if not had_thread:
            background.start(self._run_rounds, self._group, self._fail)

    def _submit(self, name: str | None, form: str, work: Callable[[Group], Any]) -> Future:
        request = _Request(name or f"unnamed call {next(self._unnamed)}", form, work)
        with self._lock:
            self._new.append(request)
            if self._has_thread:
                return request.result
        self._run_round()
        if not request.result.done():
            self._has_thread = True
            background.start(self._run_rounds, self._group, self._fail)
        return request.result

    def _run_rounds(self) -> None:
        while True:
            with self._lock:
                self._has_thread = bool(self._new or self._open)
                if not self._has_thread:
                    return
            if self._open and not any(request.is_ready for request in self._new):
                time.sleep(_PAUSE_SECONDS)
            elif not self._open and (addends := self._new[0].addends):
                addends.hold.wait()
            self._run_round()

    def _run_round(self) -> None:
        with self._lock:
            new = [request for request in self._new if request.is_ready]
            self._new = [request for request in self._new if request not in new]
        for request in new:
            self._open[request.name].append(request)
        try:
            self._exchange(new)
        except BaseException as error:
            self._fail(error)
            raise

    def _fail(self, error: BaseException) -> None:
        with self._lock:
            failed = [*itertools.chain(*self._open.values()), *self._new]
            self._new, self._has_thread = [], False
            self._open.clear()
            self._told.clear()
        for request in failed:
            if not request.result.done():
                request.result.set_exception(error)

    def _exchange(self, new: list[_Request]) -> None:
        limit = min(_STALL_SECONDS, self._group.watchdog.timeout)
        has_stalled = not (new or self._new) and time.monotonic() > self._heard_at + limit
        own = [(request.name, request.form) for request in new], has_stalled
        everyone = self._group.allgather(own, _CALL)
        for rank, (told, _) in enumerate(everyone):
            for name, form in told:
                self._told[name][rank].append(form)
                self._heard_at = time.monotonic()
        if all(has_stalled for _, has_stalled in everyone):
            ranks = range(self._group.size)
            names = {r: [name for name, forms in self._told.items() if forms[r]] for r in ranks}
            raise JobError(
                f"The ranks wait for calls of different names ({by_rank(names)}). On every rank, "
                "give a Horovod call the same name, and push the same keys together."
            )
        matched = []
        for name, forms in list(self._told.items()):
            for request in itertools.islice(self._open.get(name, ()), min(map(len, forms))):
                matched.append((request, [queue.popleft() for queue in forms]))
            if not any(forms):
                del self._told[name]
        self._carry_out([request for request, forms in matched if _agrees(request, forms)])
        for request, _ in matched:
            self._open[request.name].popleft()
            if not self._open[request.name]:
                del self._open[request.name]

    def _carry_out(self, requests: Sequence[_Request]) -> None:
        sums = [request.addends for request in requests if request.addends]
        edges = [0, *itertools.accumulate(sum(addends.sizes) for addends in sums)]
        if edges[-1] > len(self._flat):
            self._flat = np.empty(edges[-1], np.float32)
        parts = [self._flat[start:stop] for start, stop in itertools.pairwise(edges)]
        for addends, part in zip(sums, parts, strict=True):
            addends.copy_to(part)
        self._group.sum_in_place(self._flat[: edges[-1]], _CALL)
        for addends, part in zip(sums, parts, strict=True):
            addends.take_sum(part)
        for request in requests:
            request.result.set_result(request.work and request.work(self._group))


def _agrees(request: _Request, forms: list[str]) -> bool:
    """If not, the request fails."""
    if len(set(forms)) > 1:
        request.result.set_exception(
            JobError(
                f"The ranks disagree about {request.name!r}: {by_rank(dict(enumerate(forms)))}. "
                "Use allgather_object() or broadcast_object() for arrays that differ."
            )
        )
    return len(set(forms)) == 1


@functools.cache
def matcher() -> Matcher:
    return Matcher(current_group())
