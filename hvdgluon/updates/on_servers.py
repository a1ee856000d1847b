"""Updates on our own servers: the workers push gradients and pull weights."""

import copy
import math
import time
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
from mxnet.optimizer import Optimizer

from hvdgluon.errors import JobError, UsageError
from hvdgluon.gradients.layout import Layout, allocate
from hvdgluon.gradients.local import LocalGradients
from hvdgluon.gradients.norms import clipped_scale
from hvdgluon.gradients.reducers import EngineReducer
from hvdgluon.gradients.transfers import Link, Uncompressed
from hvdgluon.group import roll_call as marks
from hvdgluon.internals.optimizers import count_update
from hvdgluon.state.weights import set_weight
from hvdgluon.updates import settings
from hvdgluon.updates.path import Order, Path, Training
from hvdgluon.updates.plain import States
from hvdgluon.updates.server_orders import ORDER_VALUES, Action, ServerOrder
from hvdgluon.updates.whole_tensors import Share, WholeTensorService
from kvstore.client import Client, ServerError
from kvstore.placement import Chunk, equal_chunks
from kvstore.server import Service


class ServerPath(Path):
    """Keeps the servers' optimizer and weights in step with what the user does between steps."""

    name = "kvstore-servers"

    def __init__(self, training: Training, local: LocalGradients, client: Client) -> None:
        self.local = local
        self._training = training
        self._client = client
        self._configuration: tuple | None = None
        self._told: dict[str, Any] = {}
        self._servers_have_weights = False

    @abstractmethod
    def _service(self, optimizer: Optimizer, states: States) -> Callable[[int], Service]: ...

    @abstractmethod
    def _assemble(self, parts: list[Any]) -> tuple[States, dict[str, Any]]:
        """The state and the optimizer's attributes, from what each server exported."""

    @abstractmethod
    def _holds(self, number: int, weight: np.ndarray) -> bool:
        """Whether the servers' weight, as last pulled, equals `weight`."""

    @abstractmethod
    def _load_weights(self, weights: dict[int, np.ndarray] | None) -> None:
        """The leader passes the weights, and the other ranks None."""

    @abstractmethod
    def _update(self, order: Order) -> bool: ...

    def begin(self, numbers: Collection[int], may_send: bool) -> int:
        self.local.wait()
        return marks.EDITED_WEIGHTS if self._weights_are_edited() else 0

    def discard(self) -> None:
        """Nothing is sent before the roll call, because a server's update cannot be undone."""

    def reduce(self, numbers: Collection[int]) -> None:
        self._reducer.finish(numbers)

    def apply(self, order: Order) -> bool:
        started = time.perf_counter()
        leads = self._training.group.rank == order.leader
        self._configure(sorted(order.numbers), leads)
        if order.flags & marks.EDITED_WEIGHTS or not self._servers_have_weights:
            self._load_weights(dict(self._weights()) if leads else None)
            self._servers_have_weights = True
        applied = self._update(order)
        self._training.stats.communicate_seconds += time.perf_counter() - started
        return applied

    def export(self) -> tuple[States, dict[str, Any]]:
        try:
            parts = [part for part in self._client.ask(self._training.number, "export") if part]
        except ServerError as error:
            raise JobError(f"Could not read the optimizer state: {error}.") from None
        states, theirs = self._assemble(parts)
        changed_here = self._changed_hyperparameters()
        return states, {name: value for name, value in theirs.items() if name not in changed_here}

    def restore(self, states: States) -> None:
        def install() -> None:
            optimizer = copy.copy(self._training.optimizer)
            optimizer.lr_scheduler = None  # the workers send its values, so it can be any code
            try:
                self._client.install(self._training.number, self._service(optimizer, states))
            except (ServerError, TypeError) as error:
                raise UsageError(
                    f"The optimizer could not be sent to the servers: {error}. Its module must be "
                    "importable there, and its attributes picklable. update_on_kvstore=False has "
                    "no such needs."
                ) from None

        self._training.group.on_root(install, "Trainer")
        self._told = settings.hyperparameters(self._training.optimizer)
        self._configuration = None
        self._servers_have_weights = False

    @cached_property
    def _reducer(self) -> EngineReducer:
        group, layout = self._training.group, self.local.layout
        link = Link(group.backend, range(group.size), self._training.stats)
        return EngineReducer(self.name, self.local, Uncompressed(link, layout, self.local.flat))

    def _weights_are_edited(self) -> bool:
        return not all(self._holds(number, weight) for number, weight in self._weights())

    def _names(self) -> list[str]:
        return [parameter.name for parameter in self._training.parameters]

    def _weights(self) -> Iterator[tuple[int, np.ndarray]]:
        for number in self.local.layout.slots:
            parameter = self._training.parameters[number]
            if parameter.grad_req != "null":
                yield number, parameter.list_data()[0].asnumpy()

    def _changed_hyperparameters(self) -> dict[str, Any]:
        current = settings.hyperparameters(self._training.optimizer)
        return {
            name: value
            for name, value in current.items()
            if (name, value) not in self._told.items()
        }

    def _configure(self, numbers: list[int], leads: bool) -> None:
        optimizer = self._training.optimizer
        scheduled = optimizer.lr_scheduler is not None
        multipliers = settings.multipliers(optimizer)
        changed = self._changed_hyperparameters()
        if changed or self._configuration != (numbers, multipliers, scheduled):
            # No round can complete before the leader's push, so the servers have this in time.
            if leads:
                arguments = (numbers, multipliers, changed, scheduled)
                self._client.tell(self._training.number, "configure", *arguments)
            self._configuration = (numbers, multipliers, scheduled)
            self._told.update(changed)

    def _count(self, order: Order, scale: float) -> ServerOrder:
        """Advance this rank's optimizer as the servers' is about to."""
        optimizer = self._training.optimizer
        num_update, before = optimizer.num_update, settings.current_rate(optimizer)
        count_update(optimizer, order.numbers)
        after = float(optimizer.learning_rate)
        optimizer.rescale_grad = scale
        return ServerOrder(
            Action.UPDATE, num_update, scale, after if before is None else before, after
        )


class WholeTensorPath(ServerPath):
    """Each tensor lives whole on one server, so any optimizer works. It takes four rounds."""

    def __init__(self, training: Training, local: LocalGradients, client: Client) -> None:
        super().__init__(training, local, client)
        specs = local.layout.specs
        homes = settings.server_homes(training.optimizer, specs, client.servers)
        self._shares: dict[int, Share] = {}
        self._arrays, self._orders = [], []
        self._wire: dict[int, np.ndarray] = {}
        for server in sorted(set(homes)):
            layout = Layout(spec for spec, home in zip(specs, homes, strict=True) if home == server)
            array = client.array(
                allocate(layout.length), equal_chunks(layout.length, [server], client.chunk_size)
            )
            orders = client.array(allocate(ORDER_VALUES), [Chunk(server, 0, ORDER_VALUES)])
            ranges = {key: c[1:] for key, c in zip(array.keys, array.chunks, strict=True)}
            self._shares[server] = Share(layout.specs, ranges, orders.keys[0])
            self._arrays.append(array)
            self._orders.append(orders)
            self._wire |= {n: array.values[s.start : s.end] for n, s in layout.slots.items()}

    def _service(self, optimizer: Optimizer, states: States) -> Callable[[int], Service]:
        return partial(WholeTensorService, optimizer, self._names(), self._shares, states)

    def _assemble(self, parts: list[Any]) -> tuple[States, dict[str, Any]]:
        states = {number: state for own, _ in parts for number, state in own.items()}
        return states, parts[0][1] if parts else {}

    def _holds(self, number: int, weight: np.ndarray) -> bool:
        return np.array_equal(self._wire[number][: weight.size], weight.ravel())

    def _load_weights(self, weights: dict[int, np.ndarray] | None) -> None:
        if weights is None:
            self._clear_wire()
        for number, weight in (weights or {}).items():
            self._wire[number][: weight.size] = weight.ravel()
        self._push()
        self._give(ServerOrder(Action.LOAD_WEIGHTS), leads=weights is not None)

    def _update(self, order: Order) -> bool:
        training = self._training
        leads = training.group.rank == order.leader
        if order.summed and not leads:
            self._clear_wire()
        else:
            for number, slot in self.local.layout.slots.items():
                self._wire[number][:] = self.local.flat[slot.start : slot.end]
        self._push()
        squared = sum(self._give(ServerOrder(Action.MEASURE), leads))
        finite = math.isfinite(squared)
        if finite:
            scale = clipped_scale(order.scale, squared, training.clip_norm)
            # A user's optimizer need not count its updates, so the server's count holds.
            training.optimizer.num_update = int(self._give(self._count(order, scale), leads)[0])
        self._pull()
        for number in order.numbers if finite else ():
            spec = self.local.layout.slots[number].spec
            set_weight(
                training.parameters[number], self._wire[number][: spec.size].reshape(spec.shape)
            )
        return finite

    def _clear_wire(self) -> None:
        for array in self._arrays:
            array.values[:] = 0

    def _push(self) -> None:
        for array in self._arrays:
            array.push()
        for array in self._arrays:
            array.wait()
            self._training.stats.count_bytes(sent=array.values.nbytes)

    def _pull(self) -> None:
        for array in self._arrays:
            array.pull()
        for array in self._arrays:
            array.wait()
            self._training.stats.count_bytes(received=array.values.nbytes)

    def _give(self, order: ServerOrder, leads: bool) -> list[float]:
        """Returns each server's answer."""
        for array in self._orders:
            array.values[:] = 0
            if leads:
                order.write(array.values)
            array.push_and_pull()
        for array in self._orders:
            array.wait()
        return [float(array.values.view(np.float64)[0]) for array in self._orders]
