"""Leaving a job: together when all went well, and at once when this process failed."""

import atexit
import ctypes
import inspect
import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from hvdgluon.errors import JobError
from hvdgluon.hooks import replace

LOST_A_PEER = 113
"""The status of a rank that fails because another has gone. The launcher does not blame it."""
_SECONDS_TO_EXIT = 10
_has_lost_a_peer = False


class LeftEarlyError(JobError):
    """This rank's script has ended while other ranks wait for it."""


def lost_peer_error(message: str) -> JobError:
    """However the script reports this error, a failure of the process is then `LOST_A_PEER`."""
    global _has_lost_a_peer
    _has_lost_a_peer = True
    return JobError(message)


def exit_now(status: int) -> NoReturn:
    """End the process without the engines' exit handlers, which wait for the other ranks."""
    if _has_lost_a_peer and 0 < status < 128:
        status = LOST_A_PEER
    _end_children_and_flush()
    os._exit(status)


def _end_children_and_flush() -> None:
    for child in multiprocessing.active_children():
        child.terminate()
    logging.shutdown()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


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


def _noted_exit(_: Any, status: Any = None, /) -> NoReturn:
    raise _NotedExit(status)


def leave_at_exit(leave_together: Callable[[], None]) -> None:
    """Call it after the engine has started, so that it runs before the engine's handlers."""

    def leave() -> None:
        if status := _NotedExit.final_status or _status_of_uncaught_error():
            exit_now(status)
        try:
            leave_together()
        except LeftEarlyError as error:
            print(error, file=sys.stderr)
            _exit_alone(leave_together)

    replace(sys, "exit", _noted_exit)
    finish_at_exit(leave)


def finish_at_exit(finish: Callable[[], None], failure: str = "") -> None:
    """If `finish` raises, the process fails. Python ignores the errors of exit handlers."""
    pid = os.getpid()

    def run() -> None:
        try:
            if os.getpid() == pid:
                finish()
        except Exception as error:
            print(f"{failure}{error}", file=sys.stderr)
            exit_now(1)

    atexit.register(run)


def _exit_alone(engine: object) -> None:
    """Let Python end with its own status, which may be that of a SystemExit we have not seen.

    The engines' exit handlers and destructors would wait for the other ranks, so none may run.
    """
    _end_children_and_flush()
    libc = ctypes.CDLL(None)
    libc.on_exit(libc["_exit"], None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    atexit._clear()  # noqa: SLF001 (there is no public way)
    signal.alarm(_SECONDS_TO_EXIT)


def _status_of_uncaught_error() -> int:
    error = getattr(sys, "last_value", None)
    trace = error.__traceback__ if error else None
    # pytest and IPython set last_value too, for errors that they caught below the main module.
    if trace is None or trace.tb_frame.f_globals.get("__name__") not in ("__main__", "runpy"):
        return 0
    return 130 if isinstance(error, KeyboardInterrupt) else 1
