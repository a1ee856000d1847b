"""`AsyncTrainer`: push this worker's gradient, and pull the shared weights."""

import copy
import weakref
from numbers import Integral
from typing import TYPE_CHECKING, Any

from mxnet.optimizer import Optimizer

from hvdgluon.asynchronous import description
from hvdgluon.asynchronous.base import IndependentTrainer
from hvdgluon.asynchronous.flat_model import FlatModel, Snapshot, detached, plain_multipliers
from hvdgluon.asynchronous.hub import GradientHub, OwnHub, Push
from hvdgluon.asynchronous.server_hub import ServerHub
from hvdgluon.errors import UsageError
from hvdgluon.gradients.layout import Layout
from hvdgluon.internals.parameters import places_in_net
from hvdgluon.job import current_group
from hvdgluon.state.statistics import is_statistic
from hvdgluon.state.weights import set_weight
from hvdgluon.trainers.options import check_weight
from hvdgluon.updates import settings

if TYPE_CHECKING:
    from hvdgluon.asynchronous.redis_hub import Membership
    from kvstore import RedisStore


class AsyncTrainer(IndependentTrainer[GradientHub]):
    """Workers push to one shared optimizer, and never wait for each other.

    In a job, call `init(kvstore="dist_async")` first; all ranks then build it together, and call
    `finish()` together. With `store`, workers need no launcher, and come and go freely.

    Args:
        params, optimizer, optimizer_params: as for gluon.Trainer.
        max_staleness: drop a gradient if the others have made more updates since its weights.
        pull_every: pull once in this many steps, and follow own local updates in between.
        store: a Redis URL or a `kvstore.RedisStore`, which `hvdgluon serve` is serving.

    Attributes:
        worker_id: the rank, or through Redis a number that no other worker has had.
    """

    _call = "AsyncTrainer"

    def __init__(
        self,
        params: Any,
        optimizer: str | Optimizer,
        optimizer_params: dict[str, Any] | None = None,
        *,
        max_staleness: int | None = None,
        pull_every: int = 1,
        store: "str | RedisStore | None" = None,
    ) -> None:
        _check_arguments(max_staleness, pull_every)
        group = current_group() if store is None else None
        if group and group.backend.name != "local" and not group.backend.asynchronous:
            raise UsageError(
                'AsyncTrainer needs asynchronous servers. Call init(kvstore="dist_async") first '
                "and launch with `hvdgluon run --backend kvstore`, or pass store=REDIS_URL."
            )
        super().__init__(params, optimizer, optimizer_params, group, {})
        self._max_staleness = None if max_staleness is None else int(max_staleness)
        self._pull_every = pull_every
        self._since_pull = 0
        self._first_gradient_fits = True
        self._told = self._settings()
        self._member = None if store is None else self._enrol(store, params)
        self.worker_id: int = self._member.worker if self._member else current_group().rank
        self._open_if_shapes_are_known()

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Push the mean gradient of this worker's `batch_size` samples, and pull."""
        samples = check_weight(batch_size)
        has_just_joined = self._hub is None
        hub = self._open()
        numbers = self._gather_gradient(samples, ignore_stale_grad)
        if numbers and has_just_joined and not self._first_gradient_fits:
            numbers = []  # it belongs to initial weights that nobody shares
            self._stats.dropped += 1
        current = self._settings()
        changes = {name: v for name, v in current.items() if (name, v) not in self._told.items()}
        self._since_pull += 1
        pull = self._since_pull >= self._pull_every or not numbers
        with self._communicating():
            has_pulled = hub.push(Push(self._replica.gradient, numbers, samples, changes), pull)
        if has_pulled:
            self._take_pulled_weights(hub)
        else:
            self._step_alone(numbers)
            current = self._settings()  # an optimizer's changes to itself are not the user's
        self._told = current

    def _take_pulled_weights(self, hub: GradientHub) -> None:
        super()._take_pulled_weights(hub)
        self.optimizer.num_update = hub.num_update
        self._since_pull = 0

    def _adopt(self, weights: dict[int, Any], leads: bool) -> None:
        super()._adopt(weights, leads)
        self._told = self._settings()

    def _settings(self) -> dict[str, Any]:
        optimizer = self.optimizer
        rate = {} if optimizer.lr_scheduler else {"lr": float(optimizer.lr)}
        multipliers = {"multipliers": plain_multipliers(optimizer)}
        return settings.hyperparameters(optimizer) | rate | multipliers

    def _open_snapshot(self, hub: GradientHub) -> Snapshot:
        return hub.snapshot()

    def _make_hub(self, layout: Layout) -> GradientHub:
        if self._member:
            return self._make_redis_hub(layout, self._member)
        group, names = current_group(), self._names()
        if client := group.backend.servers(self._call):
            limit = self._max_staleness
            return ServerHub(layout, self._stats, self.optimizer, names, group, client, limit)
        optimizer = detached(copy.deepcopy(self.optimizer), names)
        return OwnHub(FlatModel(optimizer, layout.specs), self._stats)

    def _enrol(self, store: Any, params: Any) -> "Membership":
        from hvdgluon.asynchronous.redis_hub import Membership  # only now is redis-py needed

        # As it was built: workers that have since loaded a checkpoint are still of one kind.
        self._described = description.of_optimizer(self.optimizer)
        self._places = places_in_net(self._parameters, getattr(params, "prefix", None))
        member = Membership(store)
        weakref.finalize(self, member.vanish)
        return member

    def _make_redis_hub(self, layout: Layout, member: "Membership") -> GradientHub:
        from hvdgluon.asynchronous.redis_hub import RedisHub

        parameters, own = self._parameters, self._own_weights()
        model = description.of_model(parameters, self._places, self._order, layout)
        first = Snapshot.of(self.optimizer, own, self._state.waiting or {})
        described = self._described | model
        hub = RedisHub(layout, self._stats, member, described, first, self._max_staleness)
        self._first_gradient_fits = all(
            (slot.values(hub.weights) == own[number]).all() for number, slot in layout.slots.items()
        )
        for number, values in hub.untrained.items():
            if not is_statistic(parameters[number]):
                set_weight(parameters[number], values)
        return hub


def _check_arguments(max_staleness: Any, pull_every: Any) -> None:
    if not isinstance(pull_every, Integral) or pull_every < 1:
        raise UsageError(f"pull_every must be a whole number from 1, not {pull_every!r}.")
    if max_staleness is not None and (not isinstance(max_staleness, Integral) or max_staleness < 0):
        raise UsageError(
            f"max_staleness must be a whole number from 0, or None, not {max_staleness!r}."
        )
