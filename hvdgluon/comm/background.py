"""The thread that finishes a step after step() has returned. There is at most one at a time.

Every collective call waits for it first, so the engines never serve two threads at once.
"""

import os
import sys
import threading
from collections.abc import Callable

from mxnet.ndarray import waitall

from hvdgluon.launch.exits import finish_at_exit

# The thread needs the interpreter for a moment at every message. At Python's usual 5 ms a turn, a
# script that loads data in pure Python would leave the link idle.
_SWITCH_SECONDS = 0.0002

_idle = threading.Event()
_idle.set()
_thread: threading.Thread | None = None
_errors: list[BaseException] = []


def start(work: Callable[[], None]) -> None:
    global _thread
    finish()
    if _thread is None:
        finish_at_exit(_finish_last_step, "The last step has failed. ")
    _idle.clear()
    _thread = threading.Thread(target=_run, args=([work],), name="hvdgluon-step", daemon=True)
    _thread.start()


def finish() -> None:
    """Wait for the work, and raise what it has raised."""
    _wait()
    if _errors:
        raise _errors.pop()


def is_running_here() -> bool:
    return threading.current_thread() is _thread


def _finish_last_step() -> None:
    finish()
    waitall()  # raises for an operator of the step that has failed


def _wait() -> None:
    if not _idle.is_set() and not is_running_here():
        _idle.wait()


def _run(work: list[Callable[[], None]]) -> None:
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
    try:
        work.pop()()  # once it is done, nothing here keeps a dropped trainer alive
    except BaseException as error:
        _errors.append(error)
    finally:
        sys.setswitchinterval(usual)
        _idle.set()


# At a fork MXNet waits for its operators, with the interpreter locked.
os.register_at_fork(before=_wait)
