"""What the workers tell the servers in each round.

Servers see only the sum of the pushes, so one worker writes the order and the others zeros.
"""

import struct
from enum import IntEnum
from typing import NamedTuple

import numpy as np

_FORMAT = struct.Struct("<qqddd")
ORDER_VALUES = _FORMAT.size // 2


class Action(IntEnum):
    LOAD_WEIGHTS = 1
    MEASURE = 2
    UPDATE = 3


class ServerOrder(NamedTuple):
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
    def read(cls, values: np.ndarray) -> "ServerOrder":
        return cls(*_FORMAT.unpack(values.astype(np.uint16).tobytes()))
