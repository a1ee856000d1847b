"""What a comparison trains, and the runs that train it."""

import math
from dataclasses import dataclass

from hvdgluon.errors import UsageError
from hvdgluon.launch.spec import Backend

# Rounding differences grow over a long run, so weights are compared early.
CHECKED_STEPS = 10


@dataclass(frozen=True)
class Training:
    """What all runs share.

    The optimizer is SGD with momentum. Adam divides by the gradient's size, which magnifies the
    rounding in a gradient near zero, and that would hide real differences between trainers.
    """

    model: str
    data: str
    epochs: int
    batch_size: int
    learning_rate: float
    seed: int
    momentum: float = 0.9

    def __post_init__(self) -> None:
        _require_positive("--epochs", self.epochs)
        _require_positive("--batch-size", self.batch_size)
        if not 0 < self.learning_rate < math.inf:
            raise UsageError(f"--lr must be a positive number, not {self.learning_rate}.")
        if not 0 <= self.seed < 2**31:
            raise UsageError(f"--seed must be from 0 to {2**31 - 1}, not {self.seed}.")


@dataclass(frozen=True)
class Run:
    name: str
    backend: Backend
    stock: bool
    workers: int
    servers: int
    shared_memory: bool = False


REFERENCE = Run("reference", "local", stock=True, workers=1, servers=0)


def standard_runs(workers: int, servers: int, *, one_host: bool = True) -> list[Run]:
    """The runs to set beside the reference. Only ranks on `one_host` can share memory."""
    _require_positive("--workers", workers)
    _require_positive("--servers", servers)
    runs = [
        Run("stock-horovod", "horovod", True, workers, 0),
        Run("stock-kvstore", "kvstore", True, workers, servers),
        Run("hvdgluon-horovod", "horovod", False, workers, 0),
        Run("hvdgluon-kvstore", "kvstore", False, workers, servers),
    ]
    if one_host:
        runs.append(Run("hvdgluon-shared", "horovod", False, workers, 0, shared_memory=True))
    return runs


def _require_positive(option: str, value: int) -> None:
    if value < 1:
        raise UsageError(f"{option} must be at least 1, not {value}.")
