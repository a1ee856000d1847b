"""`row_sparse` weights on the servers, beside dense ones that the workers update."""

import copy
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.optimizer import Optimizer

from hvdgluon.comm import background
from hvdgluon.comm.headers import Flag
from hvdgluon.comm.watchdog import Watchdog
from hvdgluon.optim import settings
from hvdgluon.optim.flat import stays_finite
from hvdgluon.optim.model import detached
from hvdgluon.optim.state import Snapshot, States, configure, map_arrays
from hvdgluon.optim.tables import update_table
from hvdgluon.tensors.optimizers import update_counts
from hvdgluon.tensors.rows import Rows, SparseGradients
from hvdgluon.tensors.tables import Table
from hvdgluon.trainers import servers
from hvdgluon.trainers.stats import Stats
from hvdgluon.trainers.synchronous.on_workers import WorkerStrategy
from hvdgluon.trainers.synchronous.work.base import Plan, Work
from kvstore import trace
from kvstore.client import Client
from kvstore.native import as_ndarray
from kvstore.table import ShardedTable

_NO_ROWS = Rows(np.zeros(0, np.int64), np.zeros(0, np.float32))


class Shard(NamedTuple):
    param_index: int
    server: int
    rows: slice


class _Remote:
    """The parameter keeps it, so that the weight outlives its trainer."""

    def __init__(self, table: ShardedTable, watchdog: Watchdog, stats: Stats) -> None:
        self.table, self._watchdog, self._stats = table, watchdog, stats

    def pull(self, ids: np.ndarray) -> np.ndarray:
        background.finish()
        with self._watchdog.during("row_sparse_data"), trace.span("exchange", "pull rows"):
            values = self.table.pull(ids)
        self._stats.count_bytes(sent=ids.nbytes, received=values.nbytes)
        return values

    def push(self, rows: Rows) -> None:
        self.table.push(*rows)
        self._stats.count_bytes(sent=rows.ids.nbytes + rows.values.nbytes)


class TableStrategy(WorkerStrategy):
    """Each worker pushes its own rows. To clip, the workers need the sum, and one pushes that."""

    def __init__(self, client: Client, table_indices: Collection[int], *common: Any) -> None:
        super().__init__(*common)
        context, specs = self.context, self.buffer.layout.sparse
        self.name += "+tables"
        self._client = client
        self._tables: dict[int, Table] = {i: Table.of(context.parameters[i]) for i in table_indices}
        self._remotes = {
            i: _Remote(ShardedTable(client, specs[i].shape), context.group.watchdog, context.stats)
            for i in table_indices
        }
        self._shards = {
            key: Shard(index, server, slice(start, stop))
            for index, remote in self._remotes.items()
            for key, (server, start, stop) in zip(
                remote.table.keys, remote.table.shards, strict=True
            )
        }
        # An earlier strategy's service may still hold a weight that is being asked for.
        self._service_id = context.group.next_service_id()
        self._is_counted = threading.Event()
        self._told: dict[str, Any] = {}

    def begin(
        self, param_indices: Collection[int], updates: bool, may_send: bool
    ) -> tuple[int, int]:
        flags, row_count = super().begin(param_indices, updates, may_send)
        return flags | (Flag.NONE if self._are_served() else Flag.EDITED_WEIGHTS), row_count

    def can_queue(self) -> bool:
        return self._are_served() and super().can_queue()

    def rows_to_sum(self, param_indices: Collection[int], updates: bool) -> set[int]:
        pushed = self._tables if updates and self.clip_norm is None else ()
        return super().rows_to_sum(param_indices, updates).difference(pushed)

    def inspect_rows(
        self, rows: SparseGradients, param_indices: Collection[int], updates: bool
    ) -> tuple[int, int]:
        flags, row_count = super().inspect_rows(rows, param_indices, updates)
        pushed = (self._tables.keys() & param_indices) - self.rows_to_sum(param_indices, updates)
        if not all(stays_finite(rows.rows(i).values, self.context.group.size) for i in pushed):
            flags |= Flag.NOT_FINITE
        return flags, row_count

    def update(self, plan: Plan) -> Work:
        self._is_counted.clear()
        return super().update(plan)

    @contextmanager
    def counting(self) -> Iterator[None]:
        optimizer = self.context.optimizer
        self._counts_before = self._table_counts()
        try:
            yield
            self._settings = settings.hyperparameters(optimizer) | {
                "lr": float(optimizer.learning_rate),
                "multipliers": settings.plain_multipliers(optimizer, len(self.context.parameters)),
                "counts": self._table_counts(),
            }
        finally:
            self._is_counted.set()

    def update_elsewhere(self, plan: Plan, rows: SparseGradients, scale: float) -> None:
        leads = self.context.group.rank == plan.leader
        if plan.flags & Flag.EDITED_WEIGHTS:
            self._load_weights(leads)
        self._is_counted.wait()
        self._configure(scale, leads)
        is_summed = plan.already_summed or self.clip_norm is not None
        for index in sorted(self._tables.keys() & plan.param_indices):
            self._remotes[index].push(rows.rows(index) if leads or not is_summed else _NO_ROWS)

    def snapshot(self) -> Snapshot:
        state = super().snapshot()
        self._wait()
        by_key = {k: s for part in self._client.ask(self._service_id, "export") for k, s in part}
        for index, remote in self._remotes.items():
            if remote.table.keys[0] in by_key:
                parts = [by_key[key] for key in remote.table.keys]
                state["states"][index] = map_arrays(partial(mx.nd.concat, dim=0), *parts)
        return state

    def import_states(self, states: States) -> None:
        context = self.context
        own = {index: states.pop(index) for index in self._tables.keys() & states.keys()}
        super().import_states(states)

        def build() -> Any:
            optimizer = copy.copy(context.optimizer)
            optimizer.lr_scheduler = None
            return partial(TableService, optimizer, context.names, self._shards, own)

        self._wait()
        servers.install(context.group, self._client, self._service_id, build)
        self._told = {}

    def _load_weights(self, leads: bool) -> None:
        for index, remote in self._remotes.items():
            rows = _NO_ROWS
            if leads:
                values = self._tables[index].whole().asnumpy()
                rows = Rows(np.arange(len(values)), values)
                self._tell("expect_weights", remote.table.keys)
            remote.table.push(*rows)
            self._tables[index].move_to_servers(remote.pull)

    def _are_served(self) -> bool:
        return all(self._tables[i].is_served_by(r.pull) for i, r in self._remotes.items())

    def _table_counts(self) -> dict[int, int]:
        counts = update_counts(self.context.optimizer)
        return {index: counts[index] for index in self._tables if index in counts}

    def _configure(self, scale: float, leads: bool) -> None:
        """With a constant rate and batch, a step has nothing to tell."""
        after = self._settings | {"rescale_grad": scale}
        current = after | {"counts": self._counts_before}
        changes = {name: v for name, v in current.items() if (name, v) not in self._told.items()}
        if changes and leads:
            self._tell("configure", changes)
        self._told = after

    def _tell(self, method: str, *arguments: Any) -> None:
        """The last round is over by then, and the next needs this rank's push."""
        self._wait()
        self._client.tell(self._service_id, method, *arguments)

    def _wait(self) -> None:
        for remote in self._remotes.values():
            remote.table.wait()


class TableService:
    """Runs on a server. Each shard has an optimizer of its own, which counts its rounds."""

    def __init__(
        self,
        optimizer: Optimizer,
        names: Sequence[str],
        shards: dict[int, Shard],
        states: States,
        server: int,
    ) -> None:
        self._shards = {key: shard for key, shard in shards.items() if shard.server == server}
        self._updaters = {}
        self._loading: set[int] = set()
        for key, (index, _, rows) in self._shards.items():
            updater = mx.optimizer.get_updater(detached(copy.deepcopy(optimizer), names))
            if index in states:
                updater.states[index] = map_arrays(
                    lambda a, rows=rows: a[rows].copy(), states[index]
                )
                updater.states_synced[index] = True
            self._updaters[key] = updater

    def served_keys(self) -> Iterable[int]:
        return self._shards

    def configure(self, changes: dict[str, Any]) -> None:
        for updater in self._updaters.values():
            configure(updater.optimizer, changes)

    def expect_weights(self, keys: list[int]) -> None:
        self._loading.update(keys)

    def export(self) -> list[tuple[int, Any]]:
        return [
            (key, s) for key, updater in self._updaters.items() for s in updater.states.values()
        ]

    def receive(self, key: int, pushed: Any, stored: np.ndarray) -> None:
        weight = as_ndarray(stored.reshape(pushed.shape))
        if key in self._loading:
            self._loading.remove(key)
            pushed.data.copyto(weight)
        else:
            update_table(self._updaters[key], self._shards[key].param_index, pushed, weight)
