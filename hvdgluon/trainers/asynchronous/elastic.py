"""`ElasticTrainer`: elastic averaging SGD (Zhang, Choromanska and LeCun, 2015)."""

import warnings
from numbers import Real
from typing import Any

import numpy as np
from mxnet.optimizer import Optimizer

from hvdgluon.comm.group import Group
from hvdgluon.comm.job import current_group
from hvdgluon.data.batching import whole_number
from hvdgluon.errors import UsageError
from hvdgluon.optim.state import Snapshot
from hvdgluon.tensors.layout import Layout
from hvdgluon.trainers.asynchronous.base import IndependentTrainer
from hvdgluon.trainers.asynchronous.model_store import AsyncStats, Centre
from hvdgluon.trainers.asynchronous.on_servers import ServerStore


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
        if not isinstance(alpha, Real) or not 0 < alpha <= 1:
            raise UsageError(f"alpha must be above 0 and at most 1, not {alpha!r}. Try 0.9 / size.")
        self._period: int = whole_number("period", period, 1)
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

    def _take_step(self, sample_count: float, ignore_stale_grad: bool) -> None:
        """A local step, and perhaps an exchange."""
        centre = self._open()
        if param_indices := self._gather_gradient(sample_count, ignore_stale_grad):
            self._step_alone(param_indices)
        if self._stats.steps % self._period == 0:
            with self._communicating():
                self._exchange(centre)

    def _exchange(self, centre: Centre) -> None:
        own = self._replica.read_weights()
        if not np.isfinite(own).all():
            message = "This rank's weights are non-finite, so it starts again from the centre."
            warnings.warn(message, RuntimeWarning, stacklevel=4)
            centre.pull()
            own[:] = centre.weights
        own -= centre.exchange(own, self._alpha)
        self._replica.write_weights(own)

    def _open_store(self, layout: Layout) -> Centre:
        group = current_group()
        client = group.backend.servers(self._call) if group.backend.asynchronous else None
        if client is None:
            return ReplicatedCentre(layout, self._stats, group)
        return ServerStore(layout, self._stats, self._context, client)

    def _snapshot_in(self, store: Centre) -> Snapshot:
        return self._replica.model.snapshot() | {"weights": store.snapshot()["weights"]}


class ReplicatedCentre(Centre):
    """Every rank holds the centre, and adds the sum of all ranks' moves to it."""

    is_on_every_rank = True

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
        """A rank that has finished takes part in the others' exchanges, with a move of zero."""
        while any(self._group.allgather(False, "ElasticTrainer")):
            self._move(np.zeros_like(self.weights))

    def pull(self) -> None:
        """This rank's copy is always current."""

    def snapshot(self) -> Snapshot:
        weights = {
            n: segment.values(self.weights).copy() for n, segment in self.layout.segments.items()
        }
        return Snapshot(weights=weights, states={}, counts={}, optimizer={}, multipliers=[])

    def restore(self, state: Snapshot) -> None:
        for index in self.layout.segments.keys() & state["weights"].keys():
            self.layout.segments[index].values(self.weights)[:] = state["weights"][index]

    def _move(self, move: np.ndarray) -> None:
        self.weights += self._group.allreduce(move, "ElasticTrainer")
        if self._group.size > 1:
            self.stats.count_bytes(move.nbytes, move.nbytes)
