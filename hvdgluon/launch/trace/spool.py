"""The file in which one process's spans wait for the launcher, or for its host's agent."""

import os
import tempfile
import time
from collections.abc import Iterator

from kvstore.trace import FILE_VARIABLE, LIMIT_VARIABLE

_READ_BYTES = 1 << 18
_PAUSE_SECONDS = 0.5


class Spool:
    """Not a pipe, which would wake the launcher for each span, and block the process when full."""

    def __init__(self, limit_bytes: int) -> None:
        # With no name, it goes when we do. Through /proc, it opens even under a wrapper script
        # that closes inherited descriptors.
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (`close` does)
        self.variables = {
            FILE_VARIABLE: f"/proc/{os.getpid()}/fd/{self._file.fileno()}",
            LIMIT_VARIABLE: str(limit_bytes),
        }
        self._unfinished = b""
        self._read_at = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() > self._read_at + _PAUSE_SECONDS

    def read(self) -> Iterator[list[str]]:
        """The lines that have come since the last call, in batches."""
        self._read_at = time.monotonic()
        end = os.fstat(self._file.fileno()).st_size
        while self._file.tell() < end and (data := self._file.read(_READ_BYTES)):
            *lines, self._unfinished = (self._unfinished + data).split(b"\n")
            yield [line.decode(errors="replace") for line in lines]

    def close(self) -> None:
        self._file.close()
