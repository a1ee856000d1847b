"""Weights in one buffer, with their optimizer: on a server, in the Redis primary or in a worker."""

from collections.abc import Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.optimizer import Optimizer

from hvdgluon.fused import kernel
from hvdgluon.fused.kernel import Pieces
from hvdgluon.fused.optimizers import FusedOptimizer, can_fuse
from hvdgluon.gradients.layout import Layout, Spec, allocate
from hvdgluon.internals.optimizers import set_update_counts, update_counts
from hvdgluon.state import attributes
from hvdgluon.updates import settings
from hvdgluon.updates.plain import PlainUpdate, States
from kvstore.native import as_ndarray


class Snapshot(NamedTuple):
    """A model at one moment. The dicts and `multipliers` go by parameter number."""

    weights: dict[int, np.ndarray]
    states: States
    counts: dict[int, int]
    optimizer: dict[str, Any]
    multipliers: list[tuple[float, float]]

    @classmethod
    def of(cls, optimizer: Optimizer, weights: dict[int, np.ndarray], states: States) -> "Snapshot":
        captured = attributes.capture(optimizer, settings.NOT_STATE)
        counts = dict(update_counts(optimizer))
        return cls(weights, states, counts, captured, plain_multipliers(optimizer))

    @property
    def num_update(self) -> int:
        return int(self.optimizer["attributes"]["num_update"])


def plain_multipliers(optimizer: Optimizer) -> list[tuple[float, float]]:
    return [(float(lr), float(wd)) for lr, wd in settings.multipliers(optimizer)]


def detached(optimizer: Optimizer, names: Sequence[str]) -> Optimizer:
    """For a process that has no net: stand-ins hold the parameters' multipliers."""
    optimizer.param_dict = {
        number: SimpleNamespace(name=name, lr_mult=1.0, wd_mult=1.0)
        for number, name in enumerate(names)
    }
    return optimizer


class FlatModel:
    def __init__(
        self, optimizer: Optimizer, specs: Sequence[Spec], elsewhere: Sequence[Spec] = ()
    ) -> None:
        """Those `elsewhere` are on other servers, and only advance the optimizer's counts here."""
        self.optimizer = optimizer
        self.layout = Layout(specs)
        self.weights = allocate(self.layout.length)
        fusable = can_fuse(optimizer) and self.layout.is_dense_float32 and kernel.library()
        self._update = _Fused(self) if fusable else _Plain(self, elsewhere)

    def configure(self, changes: Mapping[str, Any]) -> None:
        """Set some of the optimizer's scalar attributes, and perhaps "multipliers"."""
        scalars = dict(changes)
        parameters = self.optimizer.param_dict.values()
        for parameter, pair in zip(parameters, scalars.pop("multipliers", ()), strict=False):
            parameter.lr_mult, parameter.wd_mult = pair
        vars(self.optimizer).update(scalars)

    def apply(self, gradient: np.ndarray, numbers: Sequence[int]) -> None:
        """Update these parameters, given in order, with a mean gradient in this layout."""
        self._update.apply(gradient, numbers)

    def snapshot(self) -> Snapshot:
        weights = {n: slot.values(self.weights).copy() for n, slot in self.layout.slots.items()}
        return Snapshot.of(self.optimizer, weights, self._update.export())

    def restore(self, snapshot: Snapshot) -> None:
        """Weights that the snapshot lacks stay as they are."""
        slots = self.layout.slots
        for number in slots.keys() & snapshot.weights.keys():
            slots[number].values(self.weights)[:] = snapshot.weights[number]
        attributes.assign(attributes.prepare(self.optimizer, snapshot.optimizer))
        set_update_counts(self.optimizer, dict(snapshot.counts))
        self.configure({"multipliers": snapshot.multipliers})
        self._update.restore({n: state for n, state in snapshot.states.items() if n in slots})


class _Plain:
    def __init__(self, model: FlatModel, elsewhere: Sequence[Spec]) -> None:
        self._optimizer = model.optimizer
        self._gradient = allocate(model.layout.length)
        slots = model.layout.slots
        self._views = {n: as_ndarray(slot.values(model.weights)) for n, slot in slots.items()}
        self._stand_ins = {spec.number: mx.nd.ones((1,) * len(spec.shape)) for spec in elsewhere}
        self._update = PlainUpdate(model.optimizer, model.layout, self._gradient, seed=None)

    def apply(self, gradient: np.ndarray, numbers: Sequence[int]) -> None:
        self._gradient[:] = gradient
        self._optimizer.rescale_grad = 1.0
        self._update.apply(_among(self._views, numbers), _among(self._stand_ins, numbers))
        mx.nd.waitall()

    def export(self) -> States:
        return self._update.export(list(self._views))

    def restore(self, states: States) -> None:
        self._update.restore(states)


class _Fused:
    def __init__(self, model: FlatModel) -> None:
        self._optimizer, self._slots = model.optimizer, model.layout.slots
        self._fused = FusedOptimizer(model.optimizer)
        self._states = [allocate(model.layout.length) for _ in range(self._fused.state_count)]
        self._addresses = np.zeros(len(self._fused.rates), np.uintp)
        for number, slot in self._slots.items():
            self._addresses[number] = slot.values(model.weights).ctypes.data
        self._all = self._chosen = Pieces.of(model.layout)
        self._numbers: Sequence[int] = ()

    def apply(self, gradient: np.ndarray, numbers: Sequence[int]) -> None:
        if numbers != self._numbers:
            self._numbers, self._chosen = numbers, self._all.only(numbers)
        fused = self._fused
        rule = fused.advance(numbers, 1.0)
        factors = (self._addresses.ctypes.data, fused.rates.ctypes.data, fused.decays.ctypes.data)
        buffers = (gradient.ctypes.data, kernel.addresses(self._states, 3), False)
        self._chosen.run(kernel.required().update, rule, *factors, *buffers)

    def export(self) -> States:
        return {
            number: self._fused.as_state([slot.values(state) for state in self._states])
            for number, slot in _among(self._slots, update_counts(self._optimizer)).items()
        }

    def restore(self, states: States) -> None:
        for state in self._states:
            state[:] = 0
        for number, saved in states.items():
            slot = self._slots[number]
            arrays = self._fused.from_state(saved, slot.spec.shape)
            for state, values in zip(self._states, arrays, strict=True):
                slot.values(state)[:] = values


def _among(items: Mapping[int, Any], numbers: Collection[int]) -> dict[int, Any]:
    return {number: items[number] for number in numbers if number in items}
