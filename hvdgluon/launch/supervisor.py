"""Running described processes as one job: all workers finish, or everything ends."""

import signal
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NoReturn

from hvdgluon.launch.child import Supervised, end_children, poll_children
from hvdgluon.launch.failures import (
    Exit,
    GraceOverError,
    JobStoppedError,
    JobTimeoutError,
    ProcessFailedError,
    find_culprit,
    own_failure,
    timed_out,
)
from hvdgluon.launch.rendezvous import Rendezvous

# After a rank dies of a lost peer, how long that peer may take to finish its own exit.
_CULPRIT_SECONDS = 5.0
# A worker with a trainer ends itself when its grace is over, and says why.
_LAST_WORDS_SECONDS = 1.0
_PAUSE_SECONDS = 0.1
_OBEYED_SIGTERM = (0, -signal.SIGTERM, 128 + signal.SIGTERM)

StartedJob = tuple[Iterable[Supervised], Rendezvous]


@dataclass(frozen=True)
class Limits:
    """What ends a healthy job: `timeout` seconds from the monotonic time `start`, or `stop`.

    `resize` stops an attempt in the same way, so that the next can start on other hosts.
    """

    timeout: float
    start: float
    stop: threading.Event
    grace_seconds: float
    resize: threading.Event = field(default_factory=threading.Event)

    def pause(self) -> None:
        """A moment of a wait for hosts."""
        if self.stop.wait(_PAUSE_SECONDS):
            raise JobStoppedError("Stopped by SIGTERM while waiting for hosts.")
        if time.monotonic() > self.start + self.timeout:
            raise JobTimeoutError(
                f"The job timed out after {self.timeout:g} seconds, without hosts."
            )


def supervise(children: Iterable[Supervised], rendezvous: Rendezvous, limits: Limits) -> None:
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
        self._children: list[Supervised] = []
        self._exits: list[Exit] = []  # in the order seen
        self._abandoned_since: float | None = None

    @property
    def _running(self) -> list[Supervised]:
        return [child for child in self._children if child.status is None]

    @property
    def _workers(self) -> list[Supervised]:
        return [child for child in self._running if child.slot.role == "worker"]

    def add(self, child: Supervised) -> None:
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
            if limits.resize.is_set() and not self._exits:  # a job that is finishing may do so
                self._stop_gracefully(limits.grace_seconds)
            if early_exit := self._find_early_exit():
                raise ProcessFailedError(early_exit)
            if time.monotonic() > limits.start + limits.timeout:
                slots = [child.slot for child in running]
                raise timed_out(limits.timeout, slots, running[0].last_lines)

    def end(self) -> None:
        end_children(self._children)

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
                raise GraceOverError(
                    f"Stopped by SIGTERM. Still running after {grace_seconds:g} seconds, and "
                    f"ended by force: {names}. If saving takes longer, raise --grace."
                )
            self._poll()

    def _poll(self) -> None:
        poll_children(self._children)
        # Not only this poll's exits: on another host, some may come before supervision starts.
        noted = {ended.slot for ended in self._exits}
        for child in self._children:
            if child.status is not None and child.slot not in noted:
                self._exits.append(Exit(child.slot, child.status, child.last_lines))

    def _await_culprit(self) -> Exit:
        deadline = time.monotonic() + _CULPRIT_SECONDS
        while not own_failure(self._exits) and self._running and time.monotonic() < deadline:
            self._poll()
        return find_culprit(self._exits, [child.slot for child in self._children])

    def _find_early_exit(self) -> Exit | None:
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
