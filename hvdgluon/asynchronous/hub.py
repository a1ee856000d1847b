"""The contracts between an independent trainer and the place that holds the shared model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hvdgluon.asynchronous.flat_model import FlatModel, Snapshot
from hvdgluon.gradients.layout import Layout, allocate
from hvdgluon.stats import Stats


@dataclass
class AsyncStats(Stats):
    accepted: int = 0
    dropped: int = 0
    staleness: dict[int, int] = field(default_factory=dict)

    def count_push(self, staleness: int, accepted: bool) -> None:
        self.staleness[staleness] = self.staleness.get(staleness, 0) + 1
        self.accepted += accepted
        self.dropped += not accepted


class Push(NamedTuple):
    gradient: np.ndarray
    """Flat, and already the mean."""
    numbers: list[int]
    """The parameters to update: empty for a step that has no usable gradient."""
    samples: float
    changes: dict[str, Any]
    """What the user has changed in the optimizer since the last push."""


class Hub(ABC):
    name: str

    def __init__(self, layout: Layout, stats: AsyncStats) -> None:
        self.layout = layout
        self.stats = stats
        self.weights = allocate(layout.length)
        """The shared weights, as last pulled."""
        self.num_update = 0
        """The shared optimizer's count of updates, as last pulled."""

    @abstractmethod
    def pull(self) -> None:
        """Wait for this worker's pushes, then fetch the weights."""

    @abstractmethod
    def snapshot(self) -> Snapshot: ...

    @abstractmethod
    def restore(self, snapshot: Snapshot) -> None: ...

    @abstractmethod
    def finish(self) -> None:
        """This worker has nothing more to send, for now."""


class GradientHub(Hub):
    @abstractmethod
    def push(self, push: Push, pull: bool) -> bool:
        """True if `weights` are new, which they may be even without `pull`."""


class Centre(Hub):
    @abstractmethod
    def exchange(self, weights: np.ndarray, alpha: float) -> np.ndarray:
        """Move the shared weights towards `weights` by `alpha`, and return that move."""


class OwnHub(GradientHub):
    """A job of one holds the shared model itself."""

    name = "local"

    def __init__(self, model: FlatModel, stats: AsyncStats) -> None:
        super().__init__(model.layout, stats)
        self._model = model
        self.weights = model.weights

    def push(self, push: Push, pull: bool) -> bool:
        self._model.configure(push.changes)
        if push.numbers:
            self._model.apply(push.gradient, push.numbers)
            self.stats.count_push(0, accepted=True)
        self.pull()
        return pull

    def pull(self) -> None:
        self.num_update = self._model.optimizer.num_update

    def snapshot(self) -> Snapshot:
        return self._model.snapshot()

    def restore(self, snapshot: Snapshot) -> None:
        self._model.restore(snapshot)

    def finish(self) -> None:
        """Nothing is ever in flight."""
