"""What the engine carries for a gradient: the contract, and the uncompressed way."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
from mxnet.ndarray import NDArray

from hvdgluon import migrations
from hvdgluon.comm.backends.base import Backend, Channel
from hvdgluon.tensors.layout import Layout
from hvdgluon.trainers.stats import Stats
from kvstore import trace

Wait = Callable[[int], None]
"""Returns once the buffer is filled up to this place."""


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

    def as_messages(self) -> "Uncompressed | None":
        """Itself, if parts of the gradient can travel before the whole is there."""
        return None

    def take_over(self, memory: dict[str, np.ndarray]) -> None:
        """From a checkpoint, whose residual is the sum over the ranks that saved it."""
        memory = migrations.compression_memory(memory, self._layout)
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
        with trace.span("exchange", "compressed gradient", bytes=channel.values.nbytes):
            channel.wait()
        self._peers.stats.count_bytes(sent=channel.values.nbytes, received=channel.values.nbytes)
        return channel.values


class Uncompressed(Transfer):
    """One channel for each of the layout's messages."""

    def __init__(
        self, peers: Peers, layout: Layout, flat: np.ndarray, on_device: Sequence[NDArray] = ()
    ) -> None:
        """The engine sums the arrays `on_device`, one a message, in place of `flat`."""
        super().__init__(peers, layout, flat)
        self._started = [0.0] * len(layout.messages)
        self._channels += map(peers.backend.open_on_device, on_device)
        for _, start, stop in () if on_device else layout.messages:
            self._open(flat[start:stop])

    def send(self, wait: Wait) -> None:
        for number, message in enumerate(self._layout.messages):
            wait(message.stop)
            self.start(number)

    def receive(self, param_indices: Collection[int]) -> None:
        for number in range(len(self._channels)):
            self.finish(number)

    def as_messages(self) -> "Uncompressed":
        return self

    def start(self, number: int) -> Channel:
        self._started[number] = time.perf_counter()
        self._channels[number].start()
        return self._channels[number]

    def finish(self, number: int, arrived_at: float | None = None) -> None:
        self._channels[number].wait()
        if self._peers.backend.rank in self._peers.ranks:
            bucket, start, stop = self._layout.messages[number]
            size, end = 4 * (stop - start), arrived_at or time.perf_counter()
            self._peers.stats.count_bytes(sent=size, received=size)
            trace.add("exchange", f"bucket {bucket}", self._started[number], end, bytes=size)
