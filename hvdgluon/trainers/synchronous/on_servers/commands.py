"""What the workers tell the servers in each round.

Servers see only the sum of the pushes, so one worker writes the command and the others zeros.
"""

import struct
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from mxnet.optimizer import Optimizer

from hvdgluon.optim.state import configure

_FORMAT = struct.Struct("<qqddd")
COMMAND_VALUES = _FORMAT.size // 2


class Action(IntEnum):
    LOAD_WEIGHTS = 1
    MEASURE = 2
    UPDATE = 3
    UPDATE_ON_TRIAL = 4


class ServerCommand(NamedTuple):
    action: int
    num_update: int = 0
    scale: float = 0.0
    rate_before: float = 0.0
    """The learning rate at `num_update`."""
    rate_after: float = 0.0
    """The learning rate once this update is counted."""

    def write(self, values: np.ndarray) -> None:
        values[:] = np.frombuffer(_FORMAT.pack(*self), np.uint16)

    @classmethod
    def read(cls, values: np.ndarray) -> "ServerCommand":
        return cls(*_FORMAT.unpack(values.astype(np.uint16).tobytes()))

    def set_rate(self, optimizer: Optimizer, scheduled: bool) -> None:
        """On a server. The scheduler stays on the workers, so that it can be any code."""

        def schedule(num_update: int) -> float:
            return self.rate_after if num_update > self.num_update else self.rate_before

        optimizer.num_update = self.num_update
        optimizer.lr_scheduler = schedule if scheduled else None
        if not scheduled:
            optimizer.lr = self.rate_after


class OptimizerService:
    """What both services keep of the workers' settings."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.param_indices: list[int] = []
        self.scheduled = False

    def configure(self, param_indices: list[int], scheduled: bool, changes: dict[str, Any]) -> None:
        self.param_indices, self.scheduled = param_indices, scheduled
        configure(self.optimizer, changes)
