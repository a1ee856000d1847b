"""Leaving a job: together when all went well, and at once when this process failed."""

import atexit
import inspect
import logging
import multiprocessing
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from hvdgluon.errors import JobError

LOST_A_PEER = 113
"""The status of a rank that fails because another has gone. The launcher does not blame it."""
_has_lost_a_peer = False


def lost_peer_error(message: str) -> JobError:
    """However the script reports this error, a failure of the process is then `LOST_A_PEER`."""
    global _has_lost_a_peer
    _has_lost_a_peer = True
    return JobError(message)


def exit_now(status: int) -> NoReturn:
    """End the process without the engines' exit handlers, which wait for the other ranks."""
    if _has_lost_a_peer and 0 < status < 128:
        status = LOST_A_PEER
    for child in multiprocessing.active_children():
        child.terminate()
    logging.shutdown()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


class _NotedExit(SystemExit):
    """An exit handler has no other way to learn the status that sys.exit was given."""

    final_status = 0

    @property
    def code(self) -> Any:  # type: ignore[override]
        code = self.args[0]
        frame = inspect.currentframe()
        if frame and frame.f_back is None:  # the interpreter asks, so nothing has caught it
            _NotedExit.final_status = code if isinstance(code, int) else int(code is not None)
        return code


def _noted_exit(status: Any = None, /) -> NoReturn:
    raise _NotedExit(status)


def note_exit_status() -> None:
    sys.exit = _noted_exit


def exit_status() -> int:
    """For an exit handler: the status with which the process is ending."""
    return _NotedExit.final_status or _status_of_uncaught_error()


def leave_at_exit(leave_together: Callable[[], None]) -> None:
    """Call it after the engine has started, so that it runs before the engine's handlers."""
    pid = os.getpid()

    def leave() -> None:
        if os.getpid() != pid:
            return
        if status := exit_status():
            exit_now(status)
        try:
            leave_together()
        except JobError as error:
            print(error, file=sys.stderr)
            exit_now(1)

    note_exit_status()
    atexit.register(leave)


def _status_of_uncaught_error() -> int:
    error = getattr(sys, "last_value", None)
    trace = error.__traceback__ if error else None
    # pytest and IPython set last_value too, for errors that they caught below the main module.
    if trace is None or trace.tb_frame.f_globals.get("__name__") not in ("__main__", "runpy"):
        return 0
    return 130 if isinstance(error, KeyboardInterrupt) else 1
