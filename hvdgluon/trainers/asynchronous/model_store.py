"""The contracts between an independent trainer and the place that holds the shared model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hvdgluon.optim.model import FlatModel
from hvdgluon.optim.state import Snapshot, configure
from hvdgluon.tensors.layout import Layout, allocate
from hvdgluon.trainers.stats import Stats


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
    param_indices: list[int]
    """The parameters to update: empty for a step that has no usable gradient."""
    samples: float
    changes: dict[str, Any]
    """What the user has changed in the optimizer since the last push."""


class ModelStore(ABC):
    name: str
    starts_empty = True
    """Whether the trainer that opens it must give it a model."""
    is_on_every_rank = False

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
    def restore(self, state: Snapshot) -> None: ...

    @abstractmethod
    def finish(self) -> None:
        """This worker has nothing more to send, for now."""


class GradientStore(ModelStore):
    @abstractmethod
    def push(self, push: Push, pull: bool) -> bool:
        """True if `weights` are new, which they may be even without `pull`."""


class Centre(ModelStore):
    @abstractmethod
    def exchange(self, weights: np.ndarray, alpha: float) -> np.ndarray:
        """Move the shared weights towards `weights` by `alpha`, and return that move."""


class LocalStore(GradientStore):
    """A job of one holds the shared model itself."""

    name = "local"

    def __init__(self, model: FlatModel, stats: AsyncStats) -> None:
        super().__init__(model.layout, stats)
        self._model = model
        self.weights = model.weights

    def push(self, push: Push, pull: bool) -> bool:
        configure(self._model.optimizer, push.changes)
        if push.param_indices:
            self._model.update(push.gradient, push.param_indices)
            self.stats.count_push(0, accepted=True)
        self.pull()
        return pull

    def pull(self) -> None:
        self.num_update = self._model.optimizer.num_update

    def snapshot(self) -> Snapshot:
        return self._model.snapshot()

    def restore(self, state: Snapshot) -> None:
        self._model.restore(state)

    def finish(self) -> None:
        """Nothing is ever in flight."""
