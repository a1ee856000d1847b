"""Summing the ranks' flat gradients. The sum goes to a second buffer, so `grad()` stays local."""

from abc import ABC, abstractmethod

import mxnet as mx
import numpy as np

from hvdgluon.gradients.layout import allocate
from hvdgluon.gradients.local import LocalGradients
from hvdgluon.group.group import Group
from hvdgluon.stats import Stats

_BUCKET = 1 << 20


class Reducer(ABC):
    name: str
    total: np.ndarray

    def begin(self, may_send: bool) -> bool:
        """Runs before the roll call. True if it sent the gradients ahead."""
        mx.nd.waitall()
        return False

    def discard(self) -> None:  # noqa: B027 (only a reducer that sends ahead has work here)
        """Complete a round that some rank has begun, and ignore its result."""

    @abstractmethod
    def finish(self) -> None:
        """Leave the sum in `total`."""


class Alone(Reducer):
    name = "local"

    def __init__(self, local: LocalGradients) -> None:
        self.total = local.flat

    def finish(self) -> None:
        """One rank's gradient is the sum."""


class EngineReducer(Reducer):
    def __init__(self, group: Group, local: LocalGradients, stats: Stats) -> None:
        self.name = group.backend.name
        self.total = allocate(local.layout.length)
        self._local = local
        self._stats = stats
        self._sent = False
        self._buckets = [
            (bucket, group.backend.open(self.total[bucket.start : bucket.stop]))
            for bucket in local.layout.buckets(_BUCKET)
        ]

    def begin(self, may_send: bool) -> bool:
        if may_send:
            self._send()
        else:
            mx.nd.waitall()
        return may_send

    def discard(self) -> None:
        self.finish()

    def finish(self) -> None:
        if not self._sent:
            self._send()
        self._sent = False
        for _, channel in self._buckets:
            channel.wait()
        self._stats.count_bytes(sent=self.total.nbytes, received=self.total.nbytes)

    def _send(self) -> None:
        for bucket, channel in self._buckets:
            self._local.wait(bucket.numbers)
            channel.values[:] = self._local.flat[bucket.start : bucket.stop]
            channel.start()
        self._sent = True
