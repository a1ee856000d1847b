"""The contract that each engine fills: it sums buffers, and nothing more."""

from abc import ABC, abstractmethod

import numpy as np

from hvdgluon.errors import UsageError
from kvstore.client import Client


class Channel(ABC):
    """A flat buffer that all ranks sum in place: each calls `start`, then `wait`.

    Several channels may be in flight. Ranks may start them in any order, but wait in one order.
    """

    values: np.ndarray

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def wait(self) -> None: ...


class Backend(ABC):
    name: str
    rank: int
    size: int
    host_label: str = ""
    """What the engine's launcher calls this rank's host."""

    @abstractmethod
    def open(self, values: np.ndarray) -> Channel:
        """A channel over `values`. All ranks open the same channels, in the same order."""

    @abstractmethod
    def close(self) -> None:
        """Leave the job, together with all other ranks."""

    def servers(self, wanted_by: str) -> Client | None:
        """The way to servers that can run an optimizer. None means that this process does."""
        raise UsageError(
            f"{wanted_by} needs parameter servers, and a {self.name} job has none. Leave it out, "
            "or launch with `hvdgluon run --backend kvstore`."
        )
