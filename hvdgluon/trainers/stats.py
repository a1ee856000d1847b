"""The counters behind `trainer.stats`."""

import time
from dataclasses import dataclass


@dataclass
class Stats:
    path: str | None = None
    steps: int = 0
    skipped: int = 0
    samples: float = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    wait_seconds: float = 0.0
    communicate_seconds: float = 0.0
    update_seconds: float = 0.0

    def count_seconds(self, since: float, updating: float) -> None:
        """The time since a `perf_counter` that did not go into `updating` went into the sums."""
        self.update_seconds += updating
        self.communicate_seconds += max(0.0, time.perf_counter() - since - updating)

    def count_bytes(self, sent: int = 0, received: int = 0) -> None:
        self.bytes_sent += sent
        self.bytes_received += received
