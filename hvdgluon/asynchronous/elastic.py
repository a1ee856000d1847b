"""`ElasticTrainer`: elastic averaging SGD (Zhang, Choromanska and LeCun, 2015)."""

import warnings
from numbers import Integral, Real
from typing import Any

import numpy as np
from mxnet.optimizer import Optimizer

from hvdgluon.asynchronous.base import IndependentTrainer
from hvdgluon.asynchronous.flat_model import Snapshot
from hvdgluon.asynchronous.hub import AsyncStats, Centre
from hvdgluon.asynchronous.server_hub import ServerHub
from hvdgluon.errors import UsageError
from hvdgluon.gradients.layout import Layout
from hvdgluon.group.group import Group
from hvdgluon.job import current_group
from hvdgluon.trainers.options import check_weight


class ElasticTrainer(IndependentTrainer[Centre]):
    """Each rank takes its own steps, tied to a centre.

    After every `period` steps: d = alpha * (x - centre), x -= d, centre += d. On asynchronous
    servers each rank does so when it gets there. Elsewhere all do so at once, against the same
    centre, which then moves by the sum. All ranks build it together, and call `finish()` together.
    """

    _call = "ElasticTrainer"

    def __init__(
        self,
        params: Any,
        optimizer: str | Optimizer,
        optimizer_params: dict[str, Any] | None = None,
        *,
        period: int,
        alpha: float,
    ) -> None:
        if not isinstance(period, Integral) or period < 1:
            raise UsageError(f"period must be a whole number from 1, not {period!r}.")
        if not isinstance(alpha, Real) or not 0 < alpha <= 1:
            raise UsageError(f"alpha must be above 0 and at most 1, not {alpha!r}. Try 0.9 / size.")
        self._period: int = int(period)
        self._alpha: float = float(alpha)
        group = current_group()
        # An exchange multiplies the ranks' mean distance from the centre by 1 - alpha * (size + 1).
        if not group.backend.asynchronous and alpha * (group.size + 1) > 2:
            warnings.warn(
                f"alpha={alpha:g} overshoots further at each exchange of {group.size} ranks. "
                f"Keep it below {2 / (group.size + 1):.3g}, for example at 0.9 / size.",
                RuntimeWarning,
                stacklevel=2,
            )
        options = {"period": self._period, "alpha": self._alpha}
        super().__init__(params, optimizer, optimizer_params, group, options)
        self._open_if_shapes_are_known()

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """A local step on this rank's `batch_size` samples, and perhaps an exchange."""
        samples = check_weight(batch_size)
        centre = self._open()
        if numbers := self._gather_gradient(samples, ignore_stale_grad):
            self._step_alone(numbers)
        if self._stats.steps % self._period == 0:
            with self._communicating():
                self._exchange(centre)

    def _exchange(self, centre: Centre) -> None:
        own = self._replica.read_weights()
        if not np.isfinite(own).all():
            message = "This rank's weights are non-finite, so it starts again from the centre."
            warnings.warn(message, RuntimeWarning, stacklevel=3)
            centre.pull()
            own[:] = centre.weights
        own -= centre.exchange(own, self._alpha)
        self._replica.write_weights(own)

    def _make_hub(self, layout: Layout) -> Centre:
        group = current_group()
        client = group.backend.servers(self._call) if group.backend.asynchronous else None
        if client is None:
            return ReplicatedCentre(layout, self._stats, group)
        return ServerHub(layout, self._stats, self.optimizer, self._names(), group, client)

    def _adopt(self, weights: dict[int, np.ndarray], leads: bool) -> None:
        super()._adopt(weights, leads or isinstance(self._hub, ReplicatedCentre))

    def _open_snapshot(self, hub: Centre) -> Snapshot:
        return self._replica.model.snapshot()._replace(weights=hub.snapshot().weights)


class ReplicatedCentre(Centre):
    """Every rank holds the centre, and adds the sum of all ranks' moves to it."""

    def __init__(self, layout: Layout, stats: AsyncStats, group: Group) -> None:
        super().__init__(layout, stats)
        self.name = group.backend.name
        self._group = group

    def exchange(self, weights: np.ndarray, alpha: float) -> np.ndarray:
        move = np.float32(alpha) * (weights - self.weights)
        self._group.allgather(True, "ElasticTrainer")
        self._move(move)
        return move

    def finish(self) -> None:
        """Ranks with fewer steps keep the others company."""
        while any(self._group.allgather(False, "ElasticTrainer")):
            self._move(np.zeros_like(self.weights))

    def pull(self) -> None:
        """This rank's copy is always current."""

    def snapshot(self) -> Snapshot:
        weights = {n: slot.values(self.weights).copy() for n, slot in self.layout.slots.items()}
        return Snapshot(weights, {}, {}, {}, [])

    def restore(self, snapshot: Snapshot) -> None:
        for number in self.layout.slots.keys() & snapshot.weights.keys():
            self.layout.slots[number].values(self.weights)[:] = snapshot.weights[number]

    def _move(self, move: np.ndarray) -> None:
        self.weights += self._group.allreduce(move, "ElasticTrainer")
        if self._group.size > 1:
            self.stats.count_bytes(move.nbytes, move.nbytes)
