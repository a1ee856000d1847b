"""The trace file: a JSON array of events, written while the job runs."""

import itertools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hvdgluon.errors import UsageError

LIMIT_BYTES = 250_000_000  # Perfetto loads the whole file into a browser tab


class TraceFile:
    """Perfetto needs no closing bracket, so even a killed launcher leaves a file that it opens."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.room = LIMIT_BYTES - len("[\n]\n")
        self.ids = itertools.count(1)  # of processes and tracks
        self.spans = 0
        self.cut_processes = 0
        self._is_new = not os.path.lexists(path)
        self._has_begun = False
        self._writing = threading.Lock()  # jobs that take turns share the file
        self._failure: OSError | None = None
        try:
            # Not emptied yet: a mistake in the command must not cost the trace before.
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o666)
        except OSError as error:
            raise UsageError(
                f"Cannot write the trace to {path}: {error.strerror}. "
                "Give --trace a file in a folder that exists and that you may write to."
            ) from None
        os.set_blocking(descriptor, True)
        self._file = os.fdopen(descriptor, "w")

    def write(self, events: list[str]) -> None:
        if events:
            with self._writing:
                text = ("," if self._has_begun else "[") + "\n" + ",\n".join(events)
                self.room -= len(text)
                self._append(text)

    def close(self, has_failed: bool) -> str | None:
        """Returns what to tell the user. A failure before any span leaves the path as it was."""
        is_kept = self._has_begun or not has_failed
        if is_kept:
            self._append("\n]\n" if self._has_begun else "[]\n")
        with suppress(OSError):  # `_append` has noted it
            self._file.close()
        if not is_kept and self._is_new:
            self.path.unlink(missing_ok=True)
        return self._summary() if is_kept else None

    def _append(self, text: str) -> None:
        try:
            if not self._has_begun and self.path.is_file():
                self._file.truncate(0)
            if self._failure is None:
                self._file.write(text)
                self._file.flush()
        except OSError as error:  # a full disk must not end the training
            self._failure = error
        self._has_begun = True

    def _summary(self) -> str:
        if self._failure:
            return (
                f"The trace {self.path} is incomplete: {self._failure.strerror}. "
                "Give --trace a file on a disk with room."
            )
        if not self.spans:
            return (
                f"The trace {self.path} is empty. Only hvdgluon's trainers, loader and servers "
                "record spans. Run a stock script with --drop-in."
            )
        summary = f"Wrote {self.spans:,} spans to {self.path}. Open it at https://ui.perfetto.dev."
        if self.cut_processes:
            summary += (
                f" It lacks the later spans of {self.cut_processes} of the processes, because a "
                f"trace holds {LIMIT_BYTES / 1e6:g} MB at most. Trace a shorter run to see all."
            )
        return summary


@contextmanager
def open_trace(path: Path | None, say: Callable[[str], None]) -> Iterator[TraceFile | None]:
    """However the block ends, the file is complete, and `say` is told what it holds."""
    if path is None:
        yield None
        return
    file, has_failed = TraceFile(path), True
    try:
        yield file
        has_failed = False
    finally:
        if summary := file.close(has_failed):
            say(summary)
