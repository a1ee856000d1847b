"""A job of one process."""

import numpy as np

from hvdgluon.backends.base import Backend, Channel


class _OwnValues(Channel):
    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    def start(self) -> None:
        """One rank's values are their own sum."""

    def wait(self) -> None:
        """Nothing is in flight."""


class LocalBackend(Backend):
    name = "local"
    rank = 0
    size = 1

    def open(self, values: np.ndarray) -> Channel:
        return _OwnValues(values)

    def close(self) -> None:
        """There is nobody to leave."""

    def servers(self, wanted_by: str) -> None:
        return None
