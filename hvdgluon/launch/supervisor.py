"""Running described processes as one job: all workers finish, or everything ends."""

import contextlib
import math
import select
import time
from collections.abc import Sequence

from hvdgluon.errors import JobError
from hvdgluon.launch.child import Child
from hvdgluon.launch.failures import Exit, ProcessFailedError, find_culprit, own_failure, timed_out
from hvdgluon.launch.keeper import GRACE_SECONDS
from hvdgluon.launch.output import Output
from hvdgluon.launch.processes import ProcessSpec
from hvdgluon.launch.rendezvous import Rendezvous

_TICK_SECONDS = 0.2
# After a rank dies of a lost peer, how long that peer may take to finish its own exit.
_CULPRIT_SECONDS = 5.0
_STOP_SECONDS = GRACE_SECONDS + 3.0


def supervise(
    processes: Sequence[ProcessSpec], rendezvous: Rendezvous, output: Output, timeout: float | None
) -> None:
    """Return once every worker has exited with 0. However this ends, no process is left."""
    job = _RunningJob(rendezvous)
    try:
        for process in processes:
            job.start(process, output)
        job.watch(math.inf if timeout is None else timeout)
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

    def start(self, process: ProcessSpec, output: Output) -> None:
        try:
            self._children.append(Child(process, output))
        except OSError as error:
            raise JobError(
                f"Could not start {process.slot.name}: {error.strerror}. "
                "Use fewer processes, or raise this shell's limits (see `ulimit -a`)."
            ) from error

    def watch(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while True:
            self._poll()
            if any(ended.status for ended in self._exits):
                raise ProcessFailedError(self._await_culprit())
            running = self._running
            # Servers do not count: if the command never joined, they would wait for ever.
            if not any(child.slot.role == "worker" for child in running):
                return
            if deserter := self._find_deserter():
                raise ProcessFailedError(deserter)
            if time.monotonic() > deadline:
                raise timed_out(timeout, [child.slot for child in running], running[0].last_lines)

    def end(self) -> None:
        deadline = time.monotonic() + _STOP_SECONDS
        # The stack closes every child even if the output function raises, or on a second Ctrl-C.
        with contextlib.ExitStack() as closing:
            for child in self._children:
                closing.callback(lambda c: c.close(max(0.0, deadline - time.monotonic())), child)
                child.stop()
            while any(c.descriptors for c in self._children) and time.monotonic() < deadline:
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
