"""The thread that finishes steps and sums after their calls have returned, one after the other."""

import ctypes
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue

from mxnet.ndarray import waitall

from hvdgluon.launch.exits import finish_at_exit

# The thread needs the interpreter for a moment at every message. At Python's usual 5 ms a turn, a
# script that loads data in pure Python would leave the link idle.
_SWITCH_SECONDS = 0.0002

Work = Callable[[], None]
Abort = Callable[[BaseException], None]


@dataclass
class _Outcome:
    subject: int
    is_done: threading.Event = field(default_factory=threading.Event)
    error: BaseException | None = None


open_jobs = ctypes.c_int64()
"""Those that are not done, where the compiled batch norm can read it."""

_lock = threading.Lock()
_jobs: SimpleQueue[tuple[Work, Abort | None, _Outcome, _Outcome | None]] = SimpleQueue()
_outcomes: deque[_Outcome] = deque()
_thread: threading.Thread | None = None


def start(work: Work, subject: object = None, abort: Abort | None = None) -> None:
    """`subject` is what it changes or occupies. `abort` runs if it, or an earlier one, fails."""
    global _thread
    if _thread is None:
        finish_at_exit(_finish_last_step, "The last step has failed. ")
    if _thread is None or not _thread.is_alive():
        _thread = threading.Thread(target=_serve, name="hvdgluon-step", daemon=True)
        _thread.start()
    with _lock:
        open_jobs.value += 1
        earlier = _outcomes[-1] if _outcomes else None
        _outcomes.append(_Outcome(id(subject)))
        _jobs.put((work, abort, _outcomes[-1], earlier))


def finish(subject: object = None) -> None:
    """Wait for all work, or for that on `subject`, and raise what it has raised."""
    if not _outcomes or is_running_here():
        return
    with _lock:
        awaited = [one for one in _outcomes if subject is None or one.subject == id(subject)]
    if not awaited:
        return
    awaited[-1].is_done.wait()
    errors = []
    with _lock:
        while any(one is awaited[-1] for one in _outcomes):
            errors.append(_outcomes.popleft().error)
    for error in filter(None, errors):
        raise error


def is_running_here() -> bool:
    return threading.current_thread() is _thread


def _finish_last_step() -> None:
    finish()
    waitall()  # raises for an operator of the step that has failed


def _wait() -> None:
    if _outcomes and not is_running_here():
        _outcomes[-1].is_done.wait()


def _serve() -> None:
    while True:
        outcome = _run(*_jobs.get())  # so that nothing here keeps a dropped trainer alive
        with _lock:
            open_jobs.value -= 1
        outcome.is_done.set()
        del outcome


def _run(work: Work, abort: Abort | None, outcome: _Outcome, earlier: _Outcome | None) -> _Outcome:
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
    try:
        if earlier and earlier.error:
            raise earlier.error
        work()
    except BaseException as error:
        outcome.error = error
        if abort:
            abort(error)
    finally:
        sys.setswitchinterval(usual)
    return outcome


# At a fork MXNet waits for its operators, with the interpreter locked.
os.register_at_fork(before=_wait)
