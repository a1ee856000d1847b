"""The shared model on asynchronous ps-lite servers."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from mxnet.optimizer import Optimizer

from hvdgluon.asynchronous import service
from hvdgluon.asynchronous.flat_model import Snapshot
from hvdgluon.asynchronous.hub import AsyncStats, Centre, GradientHub, Push
from hvdgluon.asynchronous.service import HEAD, AsyncService, Share, tail_of, tail_values
from hvdgluon.errors import UsageError
from hvdgluon.gradients.layout import Layout, allocate
from hvdgluon.group.group import Group
from hvdgluon.updates.settings import server_homes
from kvstore.client import Client, ServerError
from kvstore.placement import Chunk


class ServerHub(GradientHub, Centre):
    """All ranks build it together. One push a worker is in flight at most."""

    name = "kvstore-async"

    def __init__(
        self,
        layout: Layout,
        stats: AsyncStats,
        optimizer: Optimizer,
        names: Sequence[str],
        group: Group,
        client: Client,
        max_staleness: int | None = None,
    ) -> None:
        super().__init__(layout, stats)
        self._client = client
        self._watchdog = group.watchdog
        self._number = group.next_number()
        self._limit = math.inf if max_staleness is None else max_staleness
        self._seen = 0
        """The updates that this worker's weights include: those pulled, and its own since."""
        homes = server_homes(optimizer, layout.specs, client.servers)
        self._ticket = client.array(allocate(4), [Chunk(0, 0, 4)])
        self._messages, self._routes, shares = [], [], {}
        for server in sorted(set(homes)):
            own = Layout(s for s, home in zip(layout.specs, homes, strict=True) if home == server)
            length = own.length + tail_values(len(names))
            message = client.array(allocate(length), [Chunk(server, 0, length)])
            shares[server] = Share(own.specs, message.keys[0])
            self._messages.append(message)
            self._routes += [
                (layout.slots[n].span, message.values[slot.span]) for n, slot in own.slots.items()
            ]
        self._tails = [tail_of(message.values, len(names)) for message in self._messages]

        def install() -> None:
            try:
                build = partial(AsyncService, optimizer, names, shares, self._ticket.keys[0])
                client.install(self._number, build)
            except (ServerError, TypeError) as error:
                raise UsageError(
                    f"The optimizer could not be sent to the servers: {error}. It and its "
                    "scheduler must be picklable, and their modules importable there."
                ) from None

        group.on_root(install, "AsyncTrainer")

    def push(self, push: Push, pull: bool) -> bool:
        with self._watchdog.during("step"):
            self._wait()
            if push.changes:
                self._client.tell(self._number, "configure", push.changes)
            # Where the first server's verdict binds no other, it needs no round trip of its own.
            if push.numbers and pull and (len(self._messages) == 1 or self._limit == math.inf):
                self._fill(push.gradient, service.UPDATE, numbers=push.numbers)
                self._tails[0][0] = service.UPDATE_IF_FRESH
                self._round_trip(self.weights)
                self.stats.count_push(int(self._tails[0][2]), bool(self._tails[0][3]))
                return True
            if not push.numbers or not self._get_ticket():
                self.pull()
                return True
            self._fill(push.gradient, service.UPDATE, numbers=push.numbers)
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
            first, *others = filter(None, self._client.ask(self._number, "snapshot"))
        for other in others:
            first.weights.update(other.weights)
            first.states.update(other.states)
        return first

    def restore(self, snapshot: Snapshot) -> None:
        with self._watchdog.during("load_checkpoint"):
            self._wait()
            self._client.tell(self._number, "restore", snapshot)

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
        self, flat: np.ndarray, action: int, alpha: float = 0, numbers: Sequence[int] = ()
    ) -> None:
        for place, part in self._routes:
            part[:] = flat[place]
        for message, tail in zip(self._messages, self._tails, strict=True):
            tail[:HEAD], tail[HEAD:] = (action, alpha, self._seen, self._limit), 0
            tail[HEAD:][list(numbers)] = 1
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
