"""Spans of time in this process, for `--trace`. Without it, nothing is kept.

Each span is appended at once to a file that the launcher reads, as one line of JSON. So none is
lost when the process is killed, or leaves through `os._exit`.
"""

import ctypes
import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

FILE_VARIABLE = "HVDGLUON_TRACE"
LIMIT_VARIABLE = "HVDGLUON_TRACE_BYTES"
ENABLED = FILE_VARIABLE in os.environ


class _Recorder:
    def __init__(self) -> None:
        self._encode = json.JSONEncoder(separators=(",", ":"), default=_plain).encode
        # os.write would give up the GIL, and may wait 5 ms to get it back from another thread.
        self._write = ctypes.PyDLL(None).write
        self._write.argtypes = (ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t)
        self._room = int(os.environ.get(LIMIT_VARIABLE, sys.maxsize))
        try:
            self._descriptor = os.open(os.environ[FILE_VARIABLE], os.O_WRONLY | os.O_APPEND)
        except OSError as error:
            self._room = -1
            print(
                f"This process is left out of the trace: {error}. It must run as the launcher's "
                "user, and not in a container of its own.",
                file=sys.stderr,
            )

    def record(self, *fields: Any) -> None:
        if self._room >= 0:  # one span goes over the limit, which tells the launcher of the cut
            line = self._encode(fields).encode() + b"\n"
            self._room -= len(line)
            self._write(self._descriptor, line, len(line))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


_recorder = _Recorder() if ENABLED else None


def add(track: str, name: str, start: float, stop: float, **details: Any) -> None:
    """The times are of `time.perf_counter`. Any thread may call it, and spans may overlap."""
    if _recorder is not None:
        _recorder.record(track, name, int(start * 1e6), int(stop * 1e6), details)


@contextmanager
def span(track: str, name: str, **details: Any) -> Iterator[None]:
    start = time.perf_counter()
    try:
        yield
    finally:
        add(track, name, start, time.perf_counter(), **details)
