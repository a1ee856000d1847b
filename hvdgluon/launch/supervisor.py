"""Running described processes as one job: all workers finish, or everything ends."""

import contextlib
import select
import signal
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NoReturn

from hvdgluon.launch.child import Child
from hvdgluon.launch.failures import (
    Exit,
    JobStoppedError,
    ProcessFailedError,
    find_culprit,
    own_failure,
    timed_out,
)
from hvdgluon.launch.keeper import GRACE_SECONDS
from hvdgluon.launch.rendezvous import Rendezvous

_TICK_SECONDS = 0.2
# After a rank dies of a lost peer, how long that peer may take to finish its own exit.
_CULPRIT_SECONDS = 5.0
_STOP_SECONDS = GRACE_SECONDS + 3.0
# A worker with a trainer ends itself when its grace is over, and says why.
_LAST_WORDS_SECONDS = 1.0
_OBEYED_SIGTERM = (0, -signal.SIGTERM, 128 + signal.SIGTERM)

StartedJob = tuple[Iterable[Child], Rendezvous]


@dataclass(frozen=True)
class Limits:
    """What ends a healthy job: `timeout` seconds from the monotonic time `start`, or `stop`."""

    timeout: float
    start: float
    stop: threading.Event
    grace_seconds: float


def supervise(children: Iterable[Child], rendezvous: Rendezvous, limits: Limits) -> None:
    """Return once every worker has exited with 0. However this ends, no process is left."""
    job = _RunningJob(rendezvous)
    try:
        for child in children:
            job.add(child)
        job.watch(limits)
    finally:
        job.end()


class _RunningJob:
    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        self._children: list[Child] = []
        self._exits: list[Exit] = []  # in the order seen
        self._abandoned_since: float | None = None

    @property
    def _running(self) -> list[Child]:
        return [child for child in self._children if child.status is None]

    @property
    def _workers(self) -> list[Child]:
        return [child for child in self._running if child.slot.role == "worker"]

    def add(self, child: Child) -> None:
        self._children.append(child)

    def watch(self, limits: Limits) -> None:
        while True:
            self._poll()
            if limits.stop.is_set():
                self._stop_gracefully(limits.grace_seconds)
            if any(ended.status for ended in self._exits):
                raise ProcessFailedError(self._await_culprit())
            running = self._running
            # Servers do not count: if the command never joined, they would wait for ever.
            if not self._workers:
                return
            if deserter := self._find_deserter():
                raise ProcessFailedError(deserter)
            if time.monotonic() > limits.start + limits.timeout:
                slots = [child.slot for child in running]
                raise timed_out(limits.timeout, slots, running[0].last_lines)

    def end(self) -> None:
        deadline = time.monotonic() + _STOP_SECONDS
        # The stack closes every child even if the output function raises, or on a second Ctrl-C.
        with contextlib.ExitStack() as closing:
            for child in self._children:
                closing.callback(lambda c: c.close(max(0.0, deadline - time.monotonic())), child)
                child.stop()
            while any(c.descriptors for c in self._children) and time.monotonic() < deadline:
                self._poll()

    def _stop_gracefully(self, grace_seconds: float) -> NoReturn:
        for worker in self._workers:  # the servers hold state that the workers want to save
            worker.ask_to_stop()
        deadline = time.monotonic() + grace_seconds + _LAST_WORDS_SECONDS
        while True:
            failure = own_failure([e for e in self._exits if e.status not in _OBEYED_SIGTERM])
            if failure:
                raise ProcessFailedError(failure)
            if not self._workers:
                raise JobStoppedError("Stopped by SIGTERM: every worker has left.")
            if time.monotonic() > deadline:
                names = ", ".join(worker.slot.name for worker in self._workers)
                raise JobStoppedError(
                    f"Stopped by SIGTERM. Still running after {grace_seconds:g} seconds, and "
                    f"ended by force: {names}. If saving takes longer, raise --grace."
                )
            self._poll()

    def _poll(self) -> None:
        owners = {fd: child for child in self._children for fd in child.descriptors}
        poller = select.poll()
        for descriptor in owners:
            poller.register(descriptor, select.POLLIN)
        for child in dict.fromkeys(owners[fd] for fd, _ in poller.poll(_TICK_SECONDS * 1000)):
            was_running = child.status is None
            child.poll()
            if was_running and child.status is not None:
                self._exits.append(Exit(child.slot, child.status, child.last_lines))

    def _await_culprit(self) -> Exit:
        deadline = time.monotonic() + _CULPRIT_SECONDS
        while not own_failure(self._exits) and self._running and time.monotonic() < deadline:
            self._poll()
        return find_culprit(self._exits)

    def _find_deserter(self) -> Exit | None:
        """A process that exited with 0 although the others cannot finish without it."""
        finished = {ended.slot: ended for ended in self._exits}
        running = [child.slot for child in self._running]
        slot = self._rendezvous.abandoned_by(list(finished), running)
        if slot is None:
            self._abandoned_since = None
            return None
        if self._abandoned_since is None:
            self._abandoned_since = time.monotonic()
        waited = time.monotonic() - self._abandoned_since
        return finished[slot] if waited >= self._rendezvous.patience_seconds else None
