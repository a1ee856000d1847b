"""A job of one process."""

import numpy as np

from hvdgluon.comm.backends.base import Backend, Channel, IdleChannel


class LocalBackend(Backend):
    name = "local"
    rank = 0
    size = 1

    def open(self, values: np.ndarray) -> Channel:
        return IdleChannel(values)

    def close(self) -> None:
        """There is nobody to leave."""

    def servers(self, wanted_by: str) -> None:
        return None
