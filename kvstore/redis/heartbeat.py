"""A sign of life, repeated from a thread."""

import threading
from collections.abc import Callable
from contextlib import suppress

from kvstore.redis.connection import StoreError
from kvstore.redis.queue import LEASE_SECONDS


class Heartbeat:
    def __init__(self, beat: Callable[[], object]) -> None:
        beat()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._repeat, args=[beat], daemon=True)
        self._thread.start()

    def stop(self, wait: bool = True) -> None:
        self._stopped.set()
        if wait:
            self._thread.join()

    def _repeat(self, beat: Callable[[], object]) -> None:
        while not self._stopped.wait(LEASE_SECONDS / 5):
            with suppress(StoreError):  # the main thread meets the same failure, and reports it
                beat()
