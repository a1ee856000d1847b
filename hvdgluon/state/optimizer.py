"""A trainer's whole optimizer state, in one form wherever it lives."""

import warnings
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import mxnet as mx
from mxnet.gluon import Parameter, Trainer

from hvdgluon.errors import UsageError
from hvdgluon.internals import optimizers as internals
from hvdgluon.state import attributes, codec
from hvdgluon.updates.plain import States, copy_state
from hvdgluon.updates.settings import NOT_STATE


class OptimizerState:
    """Any rank may capture or restore alone.

    Restored arrays wait here for the next step, because the live ones may be shared with other
    ranks or lie on the servers.
    """

    def __init__(
        self,
        trainer: Trainer,
        parameters: Sequence[Parameter],
        order: Sequence[int],
        export: Callable[[], tuple[States, dict[str, Any]]],
    ) -> None:
        self.parameters = parameters
        self.order = order
        """The parameters' numbers, in the order of the net's layers."""
        self.waiting: States | None = None
        self.waiting_checksum = 0
        self._trainer = trainer
        self._export = export

    def capture(self, with_live_arrays: bool = True) -> dict[str, Any]:
        optimizer = self._trainer.optimizer
        snapshot = attributes.capture(optimizer, NOT_STATE)
        states = self.waiting
        if states is None and with_live_arrays:
            states, changed_elsewhere = self._export()
            snapshot["attributes"].update(changed_elsewhere)
        return self.describe(snapshot, internals.update_counts(optimizer), states)

    def describe(
        self, optimizer: dict[str, Any], counts: dict[int, int], states: States | None
    ) -> dict[str, Any]:
        scaler = internals.loss_scaler(self._trainer)
        entries = [(n, self.parameters[n].name, _shape(self.parameters[n])) for n in self.order]
        return describe_state(optimizer, scaler, entries, counts, states)

    def restore(self, saved: dict[str, Any]) -> None:
        self.prepare(saved)()

    def prepare(self, saved: dict[str, Any]) -> Callable[[], None]:
        """Check `saved`, and return the function that restores it."""
        optimizer = self._trainer.optimizer
        kind = attributes.class_name(saved["optimizer"])
        if kind != type(optimizer).__name__:
            raise UsageError(
                f"The state is that of {kind}, but this trainer uses {type(optimizer).__name__}. "
                "Build the trainer with the same optimizer."
            )
        for name in ("momentum", "centered", "multi_precision"):  # these decide the state's arrays
            theirs, own = saved["optimizer"]["attributes"].get(name), vars(optimizer).get(name)
            if bool(theirs) != bool(own):
                raise UsageError(
                    f"The state was saved with {name}={theirs}, but this trainer has {name}={own}. "
                    "Build the trainer with the same optimizer settings."
                )
        entries = self._match(saved["parameters"])
        assignments = attributes.prepare(optimizer, saved["optimizer"])
        scaler = internals.loss_scaler(self._trainer)
        if scaler and saved["loss_scaler"]:
            assignments += attributes.prepare(scaler, saved["loss_scaler"])
        elif saved["loss_scaler"]:
            warnings.warn(
                "The saved loss scale is not restored. Call amp.init_trainer before loading.",
                RuntimeWarning,
                stacklevel=2,
            )

        def restore() -> None:
            attributes.assign(assignments)
            counts = {n: entry["updates"] for n, entry in entries.items() if "updates" in entry}
            internals.set_update_counts(optimizer, counts)
            if saved["has_arrays"]:
                states = {n: entry["state"] for n, entry in entries.items() if "state" in entry}
                self.waiting = copy_state(states, mx.cpu())
                self.waiting_checksum = _checksum(states)

        return restore

    def take_waiting(self) -> States | None:
        states, self.waiting, self.waiting_checksum = self.waiting, None, 0
        return states

    def _match(self, entries: list[dict[str, Any]]) -> dict[int, dict[str, Any]]:
        """By name if the names agree, else in order: Gluon numbers layers as it creates them."""
        if len(entries) != len(self.order):
            raise _other_model(
                f"it has {len(entries)} parameters and the trainer {len(self.order)}"
            )
        by_name = {entry["name"]: entry for entry in entries}
        names = [self.parameters[number].name for number in self.order]
        if len(by_name) == len(entries) and set(by_name) == set(names):
            entries = [by_name[name] for name in names]
        for number, entry in zip(self.order, entries, strict=True):
            parameter = self.parameters[number]
            if not shapes_fit(_shape(parameter), entry["shape"]):
                raise _other_model(
                    f"{parameter.name} has shape {tuple(entry['shape'])} there "
                    f"and {parameter.shape} here"
                )
        return dict(zip(self.order, entries, strict=True))


def describe_state(
    optimizer: dict[str, Any],
    scaler: Any,
    entries: Sequence[tuple[int, str, list[int] | None]],
    counts: dict[int, int],
    states: States | None,
) -> dict[str, Any]:
    """The stored form. `entries` has each parameter's number, name and shape."""
    return {
        "optimizer": optimizer,
        "loss_scaler": attributes.capture(scaler) if scaler else None,
        "has_arrays": states is not None,
        "parameters": [
            {"name": name, "shape": shape}
            | ({"updates": counts[number]} if number in counts else {})
            | ({"state": states[number]} if states and number in states else {})
            for number, name, shape in entries
        ],
    }


def shapes_fit(one: Sequence[int] | None, other: Sequence[int] | None) -> bool:
    """A deferred shape has zeros where it is not known yet."""
    if one is None or other is None:
        return True
    pairs = zip(one, other, strict=False)
    return len(one) == len(other) and all(a == b or min(a, b) <= 0 for a, b in pairs)


def _shape(parameter: Parameter) -> list[int] | None:
    return None if parameter.shape is None else [int(length) for length in parameter.shape]


def _checksum(states: States) -> int:
    checksum = 1
    for number in sorted(states):
        checksum = zlib.crc32(codec.to_bytes(states[number]), checksum)
    return checksum


def _other_model(difference: str) -> UsageError:
    return UsageError(
        f"The optimizer state belongs to another model: {difference}. "
        "Build the same net and pass the trainer the same parameters."
    )
