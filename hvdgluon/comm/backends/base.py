"""The contract that each engine fills: it sums buffers, and may offer servers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from mxnet.ndarray import NDArray

from hvdgluon.comm.backends.stall_log import StallLog
from hvdgluon.errors import UsageError
from kvstore.client import Client


class Channel(ABC):
    """A flat buffer that all ranks sum in place: each calls `start`, then `wait`.

    Several channels may be in flight. Ranks may start them in any order, but wait in one order.
    """

    values: np.ndarray
    arrays: Sequence[NDArray] = ()
    """What the engine writes. Once they can be read, `wait` returns at once."""

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def wait(self) -> None: ...


class IdleChannel(Channel):
    """For a rank whose values stay as they are."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    def start(self) -> None:
        """There is nothing to send."""

    def wait(self) -> None:
        """Nothing is in flight."""


class Backend(ABC):
    name: str
    rank: int
    size: int
    host_label: str = ""
    """What the engine's launcher calls this rank's host."""
    stall_log: StallLog | None = None
    """Where waiting ranks can leave a note, if that takes a running engine."""
    asynchronous = False
    """Whether its servers apply each push as it comes."""
    sums_among_some = False
    """Whether `open_among` works in this job."""
    own_servers: Client | None = None
    """The way to synchronous servers that can run our services, if the job has such."""
    sums_on_gpus = False
    """Whether `open_on_device` takes arrays on a GPU."""
    sums_float16 = True
    """Whether it does that without mistakes."""
    sums_in_rounds = False
    """Whether a sum that starts while another is under way waits for its end."""

    def note_latency(self, seconds: float) -> None:  # noqa: B027 (for an engine that can adapt)
        """What a sum of next to nothing takes."""

    @abstractmethod
    def open(self, values: np.ndarray) -> Channel:
        """A channel over `values`. All ranks open the same channels, in the same order."""

    def open_small(self, values: np.ndarray) -> Channel:
        """Like `open`, for a control message, whose latency matters more than its bytes."""
        return self.open(values)

    def open_among(self, values: np.ndarray, ranks: Sequence[int]) -> Channel:
        """A channel that sums only these ranks' values. The others run it too, but move no data."""
        raise NotImplementedError

    def open_on_device(self, array: NDArray) -> Channel:
        """A channel that sums `array` where it is, and has no `values`."""
        raise NotImplementedError

    def unused_buffers(self) -> list[int] | None:
        """Those that the engine keeps for channels that are gone. None if it never keeps any."""
        return None

    def reuse_buffers(self, buffers: list[int]) -> None:
        """All ranks call it with the buffers that are unused on all of them."""
        raise NotImplementedError

    @abstractmethod
    def close(self) -> None:
        """Leave the job, together with all other ranks."""

    def servers(self, wanted_by: str) -> Client | None:
        """The way to servers that can run an optimizer. None means that this process does."""
        raise UsageError(
            f"{wanted_by} needs parameter servers, and a {self.name} job has none. Leave it out, "
            "or launch with `hvdgluon run --backend kvstore`."
        )
