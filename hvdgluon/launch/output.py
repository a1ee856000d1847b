"""Turning the bytes that processes write into whole, prefixed lines."""

import codecs
import contextlib
import io
import os
import re
import sys
from collections.abc import Callable
from typing import TextIO

from hvdgluon.launch.channel import Channel
from hvdgluon.launch.placement import Slot
from hvdgluon.launch.trace.timeline import Timeline

_LONGEST_LINE = 1 << 22  # output that never ends a line must not fill the launcher's memory
# Cursor moves and erasures would damage the prefix and other ranks' lines. Colours (m) may stay.
_CURSOR_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-ln-z]")
_CLEAR_LINE = "\r\x1b[2K"
_WRAP_OFF, _WRAP_ON = "\x1b[?7l", "\x1b[?7h"


class LineSplitter:
    """Splits one stream into lines. Of a line redrawn with carriage returns, the last counts."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""

    def feed(self, data: bytes) -> list[str]:
        *lines, rest = (self._unfinished + self._decoder.decode(data)).split("\n")
        if "\r" in rest:
            rest = "\r" + _last_frame(rest) + ("\r" if rest.endswith("\r") else "")
        if len(rest) > _LONGEST_LINE:
            lines, rest = [*lines, rest], ""
        self._unfinished = rest
        return [_last_frame(line) for line in lines]

    def finish(self) -> list[str]:
        """The last line, if the stream ended without a newline."""
        line = _last_frame(self._unfinished + self._decoder.decode(b"", final=True))
        self._unfinished = ""
        return [line] if line else []

    @property
    def progress(self) -> str:
        """The line that is being redrawn, or nothing."""
        return _last_frame(self._unfinished) if "\r" in self._unfinished else ""


def _last_frame(line: str) -> str:
    return _CURSOR_CONTROL.sub("", line).rstrip("\r").rpartition("\r")[2]


class Output:
    """Where a job's lines go: to a function, or else to the launcher's own two streams."""

    def __init__(self, receive: Callable[[str], None] | None) -> None:
        self.timeline: Timeline | None = None
        self.channel: Channel | None = None
        self._receive = receive
        self._on_terminal = receive is None and sys.stderr.isatty()
        self._progress = ""
        for stream in () if receive else (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")  # the ranks may print any character

    @property
    def progress_columns(self) -> int | None:
        """The room for a progress bar after its prefix, or None without a terminal."""
        if not self._on_terminal:
            return None
        columns = 80
        with contextlib.suppress(OSError):
            columns = os.get_terminal_size(sys.stderr.fileno()).columns or columns
        return max(20, columns - len("[worker 0] "))

    def show_lines(self, slot: Slot, lines: list[str], is_stderr: bool) -> None:
        prefixed = [f"[{slot.name}] {line}" for line in lines]
        if self._receive is not None:
            for line in prefixed:
                self._receive(line)
        elif prefixed:
            progress = self._progress
            self._draw("")
            _write(sys.stderr if is_stderr else sys.stdout, "\n".join(prefixed) + "\n")
            self._draw(progress)

    def add_spans(self, slot: Slot, lines: list[str], clock_offset: float = 0.0) -> None:
        if self.timeline is not None:
            self.timeline.add(slot, lines, clock_offset)

    def announce(self, text: str) -> None:
        """The launcher's own words."""
        self._draw("")
        for line in text.split("\n"):
            if self._receive is None:
                _write(sys.stderr, f"[launcher] {line}\n")
            else:
                self._receive(f"[launcher] {line}")

    def show_progress(self, slot: Slot, text: str) -> None:
        """Keep rank 0's bar on the terminal's last line. Other bars appear once finished."""
        if self._on_terminal and slot.role == "worker" and slot.rank == 0:
            self._draw(text and f"[{slot.name}] {text}")

    def _draw(self, progress: str) -> None:
        if progress != self._progress:
            # A bar that wrapped could not be erased by one carriage return.
            _write(sys.stderr, _CLEAR_LINE + (progress and _WRAP_OFF + progress + _WRAP_ON))
            self._progress = progress


def _write(stream: TextIO, text: str) -> None:
    print(text, end="", file=stream, flush=True)
