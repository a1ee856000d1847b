"""The shared model on asynchronous ps-lite servers."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from hvdgluon.optim.state import Snapshot
from hvdgluon.tensors.layout import Layout, allocate
from hvdgluon.trainers import servers
from hvdgluon.trainers.asynchronous import service
from hvdgluon.trainers.asynchronous.model_store import AsyncStats, Centre, GradientStore, Push
from hvdgluon.trainers.asynchronous.service import HEAD, AsyncService, tail_of, tail_values
from hvdgluon.trainers.base import TrainerContext
from kvstore.client import Client
from kvstore.placement import Chunk


class ServerStore(GradientStore, Centre):
    """All ranks build it together. One push a worker is in flight at most."""

    name = "kvstore-async"

    def __init__(
        self,
        layout: Layout,
        stats: AsyncStats,
        context: TrainerContext,
        client: Client,
        max_staleness: int | None = None,
    ) -> None:
        super().__init__(layout, stats)
        group, optimizer, names = context.group, context.optimizer, context.names
        self._client = client
        self._watchdog = group.watchdog
        self._service_id = context.trainer_id
        self._limit = math.inf if max_staleness is None else max_staleness
        self._seen = 0
        """The updates that this worker's weights include: those pulled, and its own since."""
        shards = servers.shard_by_tensor(optimizer, layout, client.servers)
        self._ticket = client.array(allocate(4), [Chunk(0, 0, 4)])
        self._messages, self._routes, keys = [], [], {}
        for server, specs in shards.items():
            own = Layout(specs)
            length = own.length + tail_values(len(names))
            message = client.array(allocate(length), [Chunk(server, 0, length)])
            keys[server] = message.keys[0]
            self._messages.append(message)
            self._routes += [
                (layout.segments[n].span, message.values[segment.span])
                for n, segment in own.segments.items()
            ]
        self._tails = [tail_of(message.values, len(names)) for message in self._messages]
        build = partial(AsyncService, optimizer, names, shards, keys, self._ticket.keys[0])
        servers.install(group, client, self._service_id, lambda: build)

    def push(self, push: Push, pull: bool) -> bool:
        with self._watchdog.during("step"):
            self._wait()
            if push.changes:
                self._client.tell(self._service_id, "configure", push.changes)
            # Where the first server's verdict binds no other, it needs no round trip of its own.
            if (
                push.param_indices
                and pull
                and (len(self._messages) == 1 or self._limit == math.inf)
            ):
                self._fill(push.gradient, service.UPDATE, param_indices=push.param_indices)
                self._tails[0][0] = service.UPDATE_IF_FRESH
                self._round_trip(self.weights)
                self.stats.count_push(int(self._tails[0][2]), bool(self._tails[0][3]))
                return True
            if not push.param_indices or not self._get_ticket():
                self.pull()
                return True
            self._fill(push.gradient, service.UPDATE, param_indices=push.param_indices)
            if pull:
                self._round_trip(self.weights)
                return True
            for message in self._messages:
                message.push()
            self._seen += 1
            return False

    def pull(self) -> None:
        with self._watchdog.during("step"):
            self._wait()
            # What a plain pull would read is the answer to the last push, which may be a move.
            self._fill(self.weights, service.PULL)
            self._round_trip(self.weights)

    def exchange(self, weights: np.ndarray, alpha: float) -> np.ndarray:
        with self._watchdog.during("step"):
            self._fill(weights, service.EXCHANGE, alpha)
            move = np.zeros_like(weights)
            self._round_trip(move)
            return move

    def snapshot(self) -> Snapshot:
        with self._watchdog.during("save_checkpoint"):
            self._wait()
            first, *others = filter(None, self._client.ask(self._service_id, "snapshot"))
        for other in others:
            first["weights"].update(other["weights"])
            first["states"].update(other["states"])
        return first

    def restore(self, state: Snapshot) -> None:
        with self._watchdog.during("load_checkpoint"):
            self._wait()
            self._client.tell(self._service_id, "restore", state)

    def finish(self) -> None:
        with self._watchdog.during("finish"):
            self._wait()

    def _get_ticket(self) -> bool:
        ticket = self._ticket.values.view(np.float64)
        ticket[:] = self._seen, self._limit
        self._ticket.push_and_pull()
        self._ticket.wait()
        self.stats.count_push(int(ticket[0]), bool(ticket[1]))
        return bool(ticket[1])

    def _fill(
        self, flat: np.ndarray, action: int, alpha: float = 0, param_indices: Sequence[int] = ()
    ) -> None:
        for place, part in self._routes:
            part[:] = flat[place]
        for message, tail in zip(self._messages, self._tails, strict=True):
            tail[:HEAD], tail[HEAD:] = (action, alpha, self._seen, self._limit), 0
            tail[HEAD:][list(param_indices)] = 1
            self.stats.count_bytes(sent=message.values.nbytes)

    def _round_trip(self, into: np.ndarray) -> None:
        for message in self._messages:
            message.push_and_pull()
            self.stats.count_bytes(received=message.values.nbytes)
        self._wait()
        for place, part in self._routes:
            into[place] = part
        self._seen = int(min(tail[0] for tail in self._tails))
        self.num_update = int(min(tail[1] for tail in self._tails))

    def _wait(self) -> None:
        for message in self._messages:
            message.wait()
