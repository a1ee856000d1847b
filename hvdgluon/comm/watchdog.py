"""Ends a process that has waited too long. No wait in either engine has a time-out."""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType

from mxnet.base import MXNetError

from hvdgluon.comm.backends.stall_log import StallLog
from hvdgluon.comm.headers import name_ranks
from hvdgluon.launch.exits import exit_now, lost_peer_error

_ENGINE_WORDS = ("gloo", "horovod")
_STALL_LOG_SECONDS = 3.0


class Watchdog:
    """Use as `with watchdog.during("step"):` around whatever waits for other ranks."""

    def __init__(self, timeout: float, stall_log: StallLog, rank: int) -> None:
        self.timeout = timeout
        self.stall_log = stall_log
        self.rank = rank
        self.calls = 0
        """The collective calls that this rank has entered."""
        self.late_ranks: Callable[[], list[int]] = list
        """Those known to be late without reading the stall log."""
        self.interrupted: str | None = None
        """The call that Ctrl-C or an exit broke off, if any."""
        self._call = "init"
        self._since: float | None = None
        self._depth = 0
        threading.Thread(target=self._watch, name="hvdgluon-watchdog", daemon=True).start()

    def during(self, call: str) -> "Watchdog":
        self._call = call
        return self

    def __enter__(self) -> None:
        self._depth += 1
        self._since = time.monotonic()

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._depth -= 1
        self._since = time.monotonic() if self._depth else None
        if error is not None and not isinstance(error, Exception):
            self.interrupted = self._call
        if isinstance(error, MXNetError) and any(w in str(error).lower() for w in _ENGINE_WORDS):
            raise lost_peer_error(
                f"The connection to another rank broke during {self._call}(): that rank has "
                "probably died, and its own output says why."
            ) from error

    def _watch(self) -> None:
        posted = None
        while True:
            time.sleep(min(0.5, self.timeout / 8))
            since = self._since
            waited = 0.0 if since is None else time.monotonic() - since
            if waited > self.timeout:
                print(self._describe_stall(), file=sys.stderr)
                exit_now(1)
            if waited > min(5.0, self.timeout / 4) and posted != since:
                posted = since
                _attempt(lambda: self.stall_log.post(self.rank, self.calls))

    def _describe_stall(self) -> str:
        late = self.late_ranks()
        notes = None if late else _attempt(self.stall_log.read)
        late = late or [rank for rank, call in (notes or {}).items() if call != self.calls]
        start = f"Timed out: rank {self.rank} has waited {self.timeout:g} s in {self._call}()"
        cure = "If it just needs longer, raise init(timeout=...)."
        if late:
            return f"{start} for {name_ranks(late)}. Look at the missing rank's output. {cure}"
        return f"{start}. A server has stalled, or a rank that does not print this message. {cure}"


def _attempt(work: Callable[[], dict | None]) -> dict | None:
    """The stall log may be what has stalled, so it gets a thread and a time limit."""
    results = []

    def run() -> None:
        with suppress(Exception):
            results.append(work())

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(_STALL_LOG_SECONDS)
    return results[0] if results else None
