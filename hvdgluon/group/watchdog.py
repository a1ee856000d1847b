"""Ends a process that has waited too long. No wait in either engine has a time-out."""

import sys
import threading
import time
from collections.abc import Callable
from types import TracebackType

from mxnet.base import MXNetError

from hvdgluon.errors import JobError
from hvdgluon.group.exits import exit_now

_ENGINE_WORDS = ("gloo", "horovod")


class Watchdog:
    """Use as `with watchdog.during("step"):` around whatever waits for other ranks."""

    def __init__(self, timeout: float, describe_stall: Callable[[str], str]) -> None:
        self.timeout = timeout
        self._describe_stall = describe_stall
        self._call = "init"
        self._since: float | None = None
        threading.Thread(target=self._watch, name="hvdgluon-watchdog", daemon=True).start()

    def during(self, call: str) -> "Watchdog":
        self._call = call
        return self

    def __enter__(self) -> None:
        self._since = time.monotonic()

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._since = None
        if isinstance(error, MXNetError) and any(
            word in str(error).lower() for word in _ENGINE_WORDS
        ):
            raise JobError(
                f"The connection to another rank broke during {self._call}(): that rank has "
                "probably died, and its own output says why."
            ) from error

    def _watch(self) -> None:
        while True:
            time.sleep(min(1.0, self.timeout / 8))
            since = self._since
            if since is not None and time.monotonic() - since > self.timeout:
                print(self._describe_stall(self._call), file=sys.stderr)
                exit_now(1)
