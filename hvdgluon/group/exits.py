"""Leaving a job: together when all went well, and at once when this process failed."""

import atexit
import logging
import multiprocessing
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from hvdgluon.errors import JobError


def exit_now(status: int) -> NoReturn:
    """End the process without the engines' exit handlers, which wait for the other ranks."""
    for child in multiprocessing.active_children():
        child.terminate()
    logging.shutdown()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


class ExitHandler:
    """Create it after the engine has started, so that it runs before the engine's handlers."""

    def __init__(self, leave_together: Callable[[], None]) -> None:
        self._leave_together = leave_together
        self._pid = os.getpid()
        self._last_exit: SystemExit | None = None
        self._earlier_error = getattr(sys, "last_value", None)
        # An exit handler has no other way to learn the status.
        self._plain_exit, sys.exit = sys.exit, self._exit
        atexit.register(self._leave)

    def _exit(self, status: Any = None, /) -> NoReturn:
        try:
            self._plain_exit(status)
        except SystemExit as request:
            self._last_exit = request
            raise

    def _failure_status(self) -> int:
        error = getattr(sys, "last_value", None)
        # pytest and IPython set it too, for errors that they survive; those began below the top.
        if error is not self._earlier_error and _reached_the_top(error):
            return 130 if isinstance(error, KeyboardInterrupt) else 1
        if self._last_exit is not None and _reached_the_top(self._last_exit):
            code = self._last_exit.code
            return code if isinstance(code, int) else int(code is not None)
        return 0

    def _leave(self) -> None:
        if os.getpid() != self._pid:
            return
        if status := self._failure_status():
            exit_now(status)
        try:
            self._leave_together()
        except JobError as error:
            print(error, file=sys.stderr)
            exit_now(1)


def _reached_the_top(error: BaseException | None) -> bool:
    trace = error.__traceback__ if error else None
    return trace is not None and trace.tb_frame.f_back is None and _is_main(trace.tb_frame)


def _is_main(frame: Any) -> bool:
    return frame.f_globals.get("__name__") in ("__main__", "runpy")
