"""`AsyncTrainer`: push this worker's gradient, and pull the shared weights."""

import copy
import weakref
from typing import TYPE_CHECKING, Any

from mxnet.optimizer import Optimizer

from hvdgluon.comm.job import current_group, solo_group
from hvdgluon.data.batching import whole_number
from hvdgluon.errors import UsageError
from hvdgluon.optim import settings
from hvdgluon.optim.model import FlatModel, detached
from hvdgluon.optim.state import Snapshot
from hvdgluon.tensors.layout import Layout
from hvdgluon.tensors.parameters import places_in_net, set_weight
from hvdgluon.trainers.asynchronous import description
from hvdgluon.trainers.asynchronous.base import IndependentTrainer
from hvdgluon.trainers.asynchronous.model_store import GradientStore, LocalStore, Push
from hvdgluon.trainers.asynchronous.on_servers import ServerStore
from hvdgluon.trainers.statistics import is_statistic

if TYPE_CHECKING:
    from hvdgluon.trainers.asynchronous.in_redis import Membership
    from kvstore import RedisStore


class AsyncTrainer(IndependentTrainer[GradientStore]):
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
        self._pull_every = whole_number("pull_every", pull_every, 1)
        self._max_staleness = (
            None if max_staleness is None else whole_number("max_staleness", max_staleness, 0)
        )
        group = current_group() if store is None else solo_group()
        if group.backend.name != "local" and not group.backend.asynchronous:
            raise UsageError(
                'AsyncTrainer needs asynchronous servers. Call init(kvstore="dist_async") first '
                "and launch with `hvdgluon run --backend kvstore`, or pass store=REDIS_URL."
            )
        if store is not None:  # the model comes from Redis, and the net may be initialised later
            self._equalize = lambda *_: []
        super().__init__(params, optimizer, optimizer_params, group, {})
        self._since_pull = 0
        self._started_from_shared = True
        self._pushed_settings = self._settings()
        self._member = None if store is None else self._enrol(store, params)
        self.worker_id: int = self._member.worker if self._member else group.rank
        self._seed_rank = self.worker_id
        self._open_if_shapes_are_known()

    def _take_step(self, sample_count: float, ignore_stale_grad: bool) -> None:
        """Push this worker's mean gradient, and pull."""
        has_just_joined = self._store is None
        store = self._open()
        param_indices = self._gather_gradient(sample_count, ignore_stale_grad)
        if param_indices and has_just_joined and not self._started_from_shared:
            param_indices = []  # it belongs to initial weights that nobody shares
            self._stats.dropped += 1
        current = self._settings()
        changes = {
            name: v for name, v in current.items() if (name, v) not in self._pushed_settings.items()
        }
        self._since_pull += 1
        pull = self._since_pull >= self._pull_every or not param_indices
        with self._communicating():
            has_pulled = store.push(
                Push(self._replica.gradient, param_indices, sample_count, changes), pull
            )
        if has_pulled:
            self._take_pulled_weights(store)
        else:
            self._step_alone(param_indices)
            current = self._settings()  # an optimizer's changes to itself are not the user's
        self._pushed_settings = current

    def _take_pulled_weights(self, store: GradientStore) -> None:
        super()._take_pulled_weights(store)
        self.optimizer.num_update = store.num_update
        self._since_pull = 0

    def _adopt(self, weights: dict[int, Any], leads: bool) -> None:
        super()._adopt(weights, leads)
        self._pushed_settings = self._settings()

    def _settings(self) -> dict[str, Any]:
        optimizer = self.optimizer
        rate = {} if optimizer.lr_scheduler else {"lr": float(optimizer.lr)}
        multipliers = {"multipliers": settings.plain_multipliers(optimizer, len(self._parameters))}
        return settings.hyperparameters(optimizer) | rate | multipliers

    def _snapshot_in(self, store: GradientStore) -> Snapshot:
        return store.snapshot()

    def _open_store(self, layout: Layout) -> GradientStore:
        if self._member:
            return self._open_redis_store(layout, self._member)
        if client := self._group.backend.servers(self._call):
            return ServerStore(layout, self._stats, self._context, client, self._max_staleness)
        names = self._context.names
        optimizer = detached(copy.deepcopy(self.optimizer), names)
        return LocalStore(FlatModel(optimizer, len(names), layout.specs), self._stats)

    def _enrol(self, store: Any, params: Any) -> "Membership":
        # Only now is redis-py needed.
        from hvdgluon.trainers.asynchronous.in_redis import Membership

        # Described now, because a checkpoint that is loaded later changes the optimizer.
        self._described = description.of_optimizer(self.optimizer, len(self._parameters))
        self._places = places_in_net(self._parameters, getattr(params, "prefix", None))
        member = Membership(store)
        weakref.finalize(self, member.vanish)
        return member

    def _open_redis_store(self, layout: Layout, member: "Membership") -> GradientStore:
        from hvdgluon.trainers.asynchronous.in_redis import RedisModelStore

        parameters, own = self._parameters, self._own_weights()
        model = description.of_model(parameters, self._places, self._context.order, layout)
        first = self._own_state(own)
        described = self._described | model
        store = RedisModelStore(layout, self._stats, member, described, first, self._max_staleness)
        self._started_from_shared = all(
            (segment.values(store.weights) == own[index]).all()
            for index, segment in layout.segments.items()
        )
        for index, values in store.untrained.items():
            if not is_statistic(parameters[index]):
                set_weight(parameters[index], values)
        return store
