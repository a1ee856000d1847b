"""The launcher's hold on one running process: its keeper, its output and its status."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from hvdgluon.errors import JobError
from hvdgluon.launch.keeper import ASK_TO_STOP, GRACE_SECONDS
from hvdgluon.launch.output import LineSplitter, Output
from hvdgluon.launch.placement import Slot
from hvdgluon.launch.processes import ProcessSpec
from hvdgluon.launch.slurm import stop_signals
from hvdgluon.launch.trace.spool import Spool

_KEEPER = str(Path(__file__).with_name("keeper.py"))
_LINES_KEPT = 100
_LONGEST_LINE_KEPT = 2000
_PIPE_BYTES = 1 << 16
_TICK_SECONDS = 0.2
STOP_SECONDS = GRACE_SECONDS + 3.0


class Supervised(Protocol):
    """A `Child`, or a process on another host that answers like one."""

    slot: Slot
    status: int | None

    @property
    def descriptors(self) -> list[int]: ...
    @property
    def last_lines(self) -> list[str]: ...
    def poll(self) -> None: ...
    def pass_on_spans(self) -> None: ...
    def ask_to_stop(self) -> None: ...
    def stop(self) -> None: ...
    def close(self, patience_seconds: float) -> None: ...


class Child:
    """Starts the process. Call `poll` as `descriptors` become readable, then `stop`, `close`."""

    def __init__(self, process: ProcessSpec, output: Output) -> None:
        self.slot = process.slot
        self.status: int | None = None
        self._output = output
        self._last_lines: deque[str] = deque(maxlen=_LINES_KEPT)
        self._spool = None if process.trace_bytes is None else Spool(process.trace_bytes)
        self._report, report_writer = os.pipe()
        cores = ",".join(map(str, process.cores))
        namespace = [] if process.network_namespace is None else [process.network_namespace]
        settings = [str(report_writer), cores, "".join(map(str, namespace))]
        # Slurm signals every process. The keeper unblocks these once it has its handlers.
        blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
        try:
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", _KEEPER, *settings, *process.command],
                env={**process.env, **(self._spool.variables if self._spool else {})},
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[report_writer, *namespace],
                start_new_session=True,  # Ctrl-C reaches only the launcher: one message, not N
            )
        except BaseException:
            os.close(self._report)
            if self._spool:
                self._spool.close()
            raise
        finally:
            os.close(report_writer)
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before)
        assert self._keeper.stdin and self._keeper.stdout and self._keeper.stderr
        self._lifeline = self._keeper.stdin
        self._pipes = (self._keeper.stdout, self._keeper.stderr)
        self._stderr = self._keeper.stderr.fileno()
        self._open_streams = {pipe.fileno(): LineSplitter() for pipe in self._pipes}
        for descriptor in self.descriptors:
            os.set_blocking(descriptor, False)

    @property
    def descriptors(self) -> list[int]:
        """The pipes that may still bring news."""
        return [*self._open_streams, *([self._report] if self.status is None else [])]

    @property
    def last_lines(self) -> list[str]:
        return list(self._last_lines)

    def poll(self) -> None:
        """Pass on waiting output, and note an exit. Never blocks."""
        # The status first: whatever the process wrote before its exit is then in the pipes.
        exited = self.status is None and self._read_status()
        for descriptor in list(self._open_streams):
            self._read_stream(descriptor, flush=exited)

    def pass_on_spans(self) -> None:
        """Call it often: no descriptor tells of new spans."""
        if self._spool and self._spool.is_due:
            self._read_spans(self._spool)

    def ask_to_stop(self) -> None:
        """Send SIGTERM to the process alone, unless its keeper already has."""
        with contextlib.suppress(BrokenPipeError):
            self._lifeline.write(ASK_TO_STOP)

    def stop(self) -> None:
        """Ask the keeper to end the process and all its descendants."""
        # Closing alone would not do if the launcher's process has forked since the start.
        with contextlib.suppress(BrokenPipeError), self._lifeline:
            self._lifeline.write(b"\n")

    def close(self, patience_seconds: float) -> None:
        """Wait for the keeper, and do its work if it was killed or is stuck."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._keeper.wait(patience_seconds)
        if self._keeper.returncode != 0:
            self._kill_group()
            self._keeper.wait()
        os.close(self._report)
        for pipe in self._pipes:
            pipe.close()
        if self._spool:
            with contextlib.closing(self._spool):
                self._read_spans(self._spool)

    def _read_spans(self, spool: Spool) -> None:
        for lines in spool.read():
            self._output.add_spans(self.slot, lines)

    def _read_status(self) -> bool:
        try:
            report = os.read(self._report, 32)
        except BlockingIOError:
            return False
        if report:
            self.status = int(report)
        else:  # we stopped the process, or someone killed its keeper
            self._kill_group()
            self.status = -signal.SIGKILL
        return True

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._keeper.pid, signal.SIGKILL)

    def _read_stream(self, descriptor: int, flush: bool) -> None:
        splitter = self._open_streams[descriptor]
        progress_before = splitter.progress
        lines = []
        with contextlib.suppress(BlockingIOError):
            data = os.read(descriptor, 16 * _PIPE_BYTES)
            lines = splitter.feed(data)
            if not data:
                del self._open_streams[descriptor]
                flush = True
        if flush:
            lines += splitter.finish()
        self._last_lines.extend(line[:_LONGEST_LINE_KEPT] for line in lines if line.strip())
        if splitter.progress != progress_before:
            self._output.show_progress(self.slot, splitter.progress)
        self._output.show_lines(self.slot, lines, is_stderr=descriptor == self._stderr)


def start_children(processes: Sequence[ProcessSpec], output: Output) -> Iterator[Child]:
    """One at a time, so that the caller can end those that came before a failure."""
    for process in processes:
        try:
            yield Child(process, output)
        except OSError as error:
            raise JobError(
                f"Could not start {process.slot.name}: {error.strerror}. "
                "Use fewer processes, or raise this shell's limits (see `ulimit -a`)."
            ) from error


def poll_children(children: Sequence[Supervised]) -> list[Supervised]:
    """Wait a moment for news, and return the children whose exit it brought."""
    running = [child for child in children if child.status is None]
    owners = {descriptor: child for child in children for descriptor in child.descriptors}
    poller = select.poll()
    for descriptor in owners:
        poller.register(descriptor, select.POLLIN)
    for child in dict.fromkeys(owners[fd] for fd, _ in poller.poll(_TICK_SECONDS * 1000)):
        child.poll()
    for child in children:
        child.pass_on_spans()
    return [child for child in running if child.status is not None]


def end_children(children: Sequence[Supervised]) -> None:
    deadline = time.monotonic() + STOP_SECONDS
    # The stack closes every child even if the output function raises, or on a second Ctrl-C.
    with contextlib.ExitStack() as closing:
        for child in children:
            closing.callback(lambda c: c.close(max(0.0, deadline - time.monotonic())), child)
            child.stop()
        while any(child.descriptors for child in children) and time.monotonic() < deadline:
            poll_children(children)
