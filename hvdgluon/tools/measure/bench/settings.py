"""How a benchmark is run, checked before any job starts."""

import math
import re
from dataclasses import dataclass
from typing import Any

from hvdgluon.errors import UsageError, require_at_least
from hvdgluon.launch.spec import check_processes
from hvdgluon.tools.lists import split_names

# Small rates: the weights must stay in a normal range for any number of steps.
OPTIMIZERS = {
    "sgd": {"learning_rate": 1e-3, "momentum": 0.9},
    "adam": {"learning_rate": 1e-4},
}
SWEEP_SIZES = "1KB,4KB,16KB,64KB,256KB,1MB,4MB,16MB,64MB"
_BYTES = {"": 1, "B": 1, "KB": 1 << 10, "MB": 1 << 20}
_LARGEST_MESSAGE = 1 << 30  # a kvstore key must stay under 2 GiB


@dataclass(frozen=True)
class Settings:
    """A turn lasts `steps` steps, or else about `seconds`. It has the fields of a `Link`.

    A step sleeps for `load_ms` first, and ends with a wait for "all" of its work or for its "loss".
    """

    workers: int
    rounds: int
    steps: int | None
    seconds: float
    warm_up: int
    timeout: float
    bandwidth: float | None = None
    load_ms: float = 0
    wait: str = "all"
    latency: float = 0
    jitter: float = 0
    loss: float = 0

    def __post_init__(self) -> None:
        require_at_least("--workers", self.workers, 1)
        check_processes("workers", self.workers)
        require_at_least("--rounds", self.rounds, 0)
        require_at_least("--warm-up", self.warm_up, 1)
        if self.steps is not None:
            require_at_least("--steps", self.steps, 1)
        for option, value in (("--seconds", self.seconds), ("--timeout", self.timeout)):
            if not 0 < value < math.inf:
                raise UsageError(f"{option} must be a positive number of seconds, not {value}.")
        if self.wait not in ("all", "loss"):
            raise UsageError(f"--wait takes all or loss, not {self.wait!r}.")
        if not 0 <= self.load_ms < 1000 * self.timeout:
            raise UsageError(
                f"--load-ms takes milliseconds from 0 to below --timeout, not {self.load_ms:g}."
            )

    @property
    def overlaps(self) -> bool:
        """Whether a step's work may go on during the next."""
        return self.wait == "loss"

    def run_order(self, steps: int) -> dict[str, Any]:
        return {"do": "run", "steps": steps, "load_ms": self.load_ms, "wait": self.wait}


def parse_sizes(text: str) -> list[int]:
    sizes = []
    for word in split_names("--sizes", text):
        match = re.fullmatch(r"([0-9]+)([KM]?B|)", word.upper())
        size = int(match[1]) * _BYTES[match[2]] if match else 0
        if not 0 < size <= _LARGEST_MESSAGE or size % 4:
            raise UsageError(
                f"--sizes takes multiples of 4 bytes up to 1024MB, such as 1KB,4MB, not {word!r}."
            )
        sizes.append(size)
    return sizes
