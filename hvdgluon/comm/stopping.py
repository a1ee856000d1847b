"""SIGTERM as a request to stop, with time to save."""

import os
import signal
import sys
import threading
from types import FrameType

from hvdgluon.launch.exits import exit_now
from hvdgluon.launch.slurm import stop_signals
from hvdgluon.launch.spec import DEFAULT_GRACE_SECONDS, GRACE_VARIABLE

_requested = False


def stop_is_requested() -> bool:
    return _requested


def listen_for_sigterm() -> None:
    """A handler that the program has set is kept, and runs too. Under Slurm, also for SIGUSR1."""
    if threading.current_thread() is not threading.main_thread():
        return
    for number in stop_signals():
        earlier = signal.getsignal(number)
        if not isinstance(earlier, _Handler) and earlier not in (signal.SIG_IGN, None):
            handler = _Handler(number, earlier)
            signal.signal(number, handler)
            os.register_at_fork(after_in_child=handler.withdraw)


class _Handler:
    def __init__(self, number: int, earlier: "signal._HANDLER") -> None:
        self._number, self._earlier = number, earlier

    def __call__(self, number: int, frame: FrameType | None) -> None:
        global _requested
        if not _requested:
            _requested = True
            seconds = _grace_seconds()
            timer = threading.Timer(seconds, _give_up, [seconds])
            timer.daemon = True
            timer.start()
        if callable(self._earlier):
            self._earlier(number, frame)

    def withdraw(self) -> None:
        """A loader's worker must still end when it is told to."""
        if isinstance(signal.getsignal(self._number), _Handler):
            signal.signal(self._number, self._earlier)


def _grace_seconds() -> float:
    try:
        return float(os.environ[GRACE_VARIABLE])
    except (KeyError, ValueError):
        return DEFAULT_GRACE_SECONDS


def _give_up(seconds: float) -> None:
    print(
        f"Still running {seconds:g} s after SIGTERM. Check trainer.should_stop after each step, "
        f"and save and leave when it is set. {GRACE_VARIABLE} allows more time.",
        file=sys.stderr,
    )
    exit_now(128 + signal.SIGTERM)
