"""What the engine carries for a gradient: the contract, and the uncompressed way."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hvdgluon.comm.backends.base import Backend, Channel
from hvdgluon.tensors.layout import Layout
from hvdgluon.trainers.stats import Stats

Wait = Callable[[int], None]
"""Returns once the buffer is filled up to this place."""

# Several buckets, so that one travels while backward fills the next, but not so small that the
# cost of a message shows.
_BUCKETS = 8
_SMALLEST_BUCKET, _LARGEST_BUCKET = 1 << 17, 1 << 20


@dataclass(frozen=True)
class Peers:
    """The ranks between which the engine carries a sum: all, or the first of each host."""

    backend: Backend
    ranks: Sequence[int]
    stats: Stats


class Transfer(ABC):
    """Sums a flat gradient in place."""

    def __init__(self, peers: Peers, layout: Layout, flat: np.ndarray) -> None:
        self.flat = flat
        self.memory: dict[str, np.ndarray] = {}
        """What a lossy transfer carries from one step to the next."""
        self._peers = peers
        self._layout = layout
        self._channels: list[Channel] = []

    @abstractmethod
    def send(self, wait: Wait) -> None: ...

    @abstractmethod
    def receive(self, param_indices: Collection[int]) -> None:
        """Finish the sum. Only these parameters' gradients will be used."""

    def take_over(self, memory: Mapping[str, np.ndarray]) -> None:
        """From a checkpoint, whose residual is the sum over the ranks that saved it."""
        for name, own in self.memory.items():
            if name in memory and memory[name].shape == own.shape:
                own[:] = memory[name]
        if "residual" in self.memory and "residual" in memory:
            sends = self._peers.backend.rank in self._peers.ranks
            self.memory["residual"] *= sends / len(self._peers.ranks)

    def stand_by(self) -> None:
        """What a rank that is no peer does in place of both. Each channel runs once a step."""
        for channel in self._channels:
            channel.start()
        for channel in self._channels:
            channel.wait()

    def _open(self, values: np.ndarray) -> Channel:
        backend, ranks = self._peers.backend, self._peers.ranks
        channel = (
            backend.open(values)
            if len(ranks) == backend.size
            else backend.open_among(values, ranks)
        )
        self._channels.append(channel)
        return channel

    def _complete(self, channel: Channel) -> np.ndarray:
        channel.wait()
        self._peers.stats.count_bytes(sent=channel.values.nbytes, received=channel.values.nbytes)
        return channel.values


class Uncompressed(Transfer):
    def __init__(self, peers: Peers, layout: Layout, flat: np.ndarray) -> None:
        super().__init__(peers, layout, flat)
        self._buckets = layout.buckets(
            min(max(_SMALLEST_BUCKET, layout.length // _BUCKETS), _LARGEST_BUCKET)
        )
        for start, stop in self._buckets:
            self._open(flat[start:stop])

    def send(self, wait: Wait) -> None:
        for (_, stop), channel in zip(self._buckets, self._channels, strict=True):
            wait(stop)
            channel.start()

    def receive(self, param_indices: Collection[int]) -> None:
        for channel in self._channels:
            self._complete(channel)
