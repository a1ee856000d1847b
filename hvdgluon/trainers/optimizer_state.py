"""Saving a trainer's optimizer, and loading a saved one into it."""

import warnings
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from mxnet.gluon import Parameter, Trainer

from hvdgluon.errors import UsageError
from hvdgluon.optim import attributes, settings
from hvdgluon.optim.state import Snapshot, States
from hvdgluon.optim.stored import Named, by_index, to_stored
from hvdgluon.storage import codec
from hvdgluon.tensors import optimizers
from hvdgluon.trainers.synchronous.accumulator import users_grad_req
from kvstore.matching import match_by_name, shapes_fit

_DECIDE_THE_ARRAYS = ("momentum", "centered", "multi_precision")
_AT_FIRST_TRAINER: weakref.WeakKeyDictionary[Parameter, dict] = weakref.WeakKeyDictionary()


def parameter_settings(parameter: Parameter) -> dict[str, Any]:
    multipliers = {"lr_mult": parameter.lr_mult, "wd_mult": parameter.wd_mult}
    return multipliers | {"grad_req": users_grad_req(parameter)}


class OptimizerState:
    """Any rank may load alone.

    Loaded arrays wait here for the next step, because the live ones may be shared with other
    ranks or lie on the servers.

    A setting resumes only if the script has it as the saving run had it at its beginning: when it
    built the trainer, or first used it. Any other value is the user's change, and holds.
    """

    def __init__(
        self, trainer: Trainer, parameters: Sequence[Parameter], order: Sequence[int]
    ) -> None:
        self.parameters = parameters
        self.order = order
        """The parameters' indices, in the order of the net's layers."""
        self.loaded: States | None = None
        self.loaded_checksum = 0
        self._trainer = trainer
        self._as_built = {name: vars(trainer.optimizer).get(name) for name in _DECIDE_THE_ARRAYS}
        self._initial = [built := self._settings()]
        # A resumed run may skip the phase in which an earlier trainer's loop changed them.
        first = [
            _AT_FIRST_TRAINER.setdefault(parameters[index], own)
            for index, own in zip(order, built["parameters"], strict=True)
        ]
        if first != built["parameters"]:
            self._initial.insert(0, built | {"parameters": first})
        self._is_used = False

    def note_first_use(self) -> None:
        if not self._is_used:
            self._is_used = True
            self._initial.append(self._settings())

    def state_dict(self, state: Snapshot) -> dict[str, Any]:
        parameters = [(index, self.parameters[index]) for index in self.order]
        named = [Named(index, parameter.name, _shape(parameter)) for index, parameter in parameters]
        stored = to_stored(state, named, optimizers.loss_scaler(self._trainer))
        return stored | {
            "built_with_momentum": bool(self._as_built["momentum"]),
            "initial": self._initial,
        }

    def check_state_dict(self, saved: dict[str, Any]) -> None:
        optimizer = self._trainer.optimizer
        kind = attributes.class_name(saved["optimizer"])
        if kind != type(optimizer).__name__:
            raise UsageError(
                f"The state is that of {kind}, but this trainer uses {type(optimizer).__name__}. "
                "Build the trainer with the same optimizer."
            )
        has_arrays = any(entry.get("state") is not None for entry in saved["parameters"])
        had_momentum = has_arrays or saved["built_with_momentum"]
        for name, as_built in self._as_built.items():
            theirs, own = saved["optimizer"]["attributes"].get(name), vars(optimizer).get(name)
            # A script may switch the momentum off for a while, and its buffer stays.
            paused = name == "momentum" and bool(as_built) and (theirs or had_momentum)
            if bool(theirs) != bool(own) and not paused:
                raise UsageError(
                    f"The state was saved with {name}={theirs}, but this trainer has {name}={own}. "
                    "Build the trainer with the same optimizer settings."
                )
        self._match(saved["parameters"])
        self._assignments(saved)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.note_first_use()
        if saved["loss_scaler"] and not optimizers.loss_scaler(self._trainer):
            warnings.warn(
                "The saved loss scale is not restored. Call amp.init_trainer before loading.",
                RuntimeWarning,
                stacklevel=2,
            )
        entries = self._match(saved["parameters"])
        attributes.assign(self._assignments(saved))
        optimizers.set_update_counts(self._trainer.optimizer, by_index(entries, "updates"))
        settings.catch_up_scheduler(self._trainer.optimizer)
        if saved["has_arrays"]:
            self.loaded = by_index(entries, "state")
            self.loaded_checksum = _checksum(self.loaded)

    def resumed_settings(
        self, saved: dict[str, Any], stored: Sequence[dict[str, Any]]
    ) -> dict[int, dict[str, Any]]:
        """By index, those of the parameters' `stored` settings that the user has not changed."""
        then = [one["parameters"] for one in saved["initial"] if "parameters" in one]
        return {
            index: {
                name: stored[place][name]
                for name, now in self._initial[-1]["parameters"][place].items()
                if not then or now in (one[place][name] for one in then)
            }
            for place, index in enumerate(self.order)
        }

    def take_loaded(self) -> States:
        states, self.loaded, self.loaded_checksum = self.loaded or {}, None, 0
        return states

    def _settings(self) -> dict[str, Any]:
        with warnings.catch_warnings():  # of attributes that cannot be saved: a save will say so
            warnings.simplefilter("ignore")
            optimizer = attributes.capture(
                self._trainer.optimizer, (*settings.NOT_STATE, "rescale_grad")
            )
        in_order = [parameter_settings(self.parameters[index]) for index in self.order]
        return {"optimizer": optimizer, "parameters": in_order}

    def _assignments(self, saved: dict[str, Any]) -> list[Any]:
        then, now = [one["optimizer"] for one in saved["initial"]], self._initial[-1]["optimizer"]
        resumed = attributes.without_changed(saved["optimizer"], then, now)
        assignments = attributes.prepare(self._trainer.optimizer, resumed)
        if saved["loss_scaler"] and (scaler := optimizers.loss_scaler(self._trainer)):
            assignments += attributes.prepare(scaler, saved["loss_scaler"])
        return assignments

    def _match(self, entries: list[dict[str, Any]]) -> dict[int, dict[str, Any]]:
        if len(entries) != len(self.order):
            raise _other_model(
                f"it has {len(entries)} parameters and the trainer {len(self.order)}"
            )
        names = [self.parameters[index].name for index in self.order]
        positions = match_by_name(names, [entry["name"] for entry in entries])
        matched = {i: entries[position] for i, position in zip(self.order, positions, strict=True)}
        for index, entry in matched.items():
            parameter = self.parameters[index]
            if not shapes_fit(parameter.shape, entry["shape"]):
                raise _other_model(
                    f"{parameter.name} has shape {tuple(entry['shape'])} there "
                    f"and {parameter.shape} here"
                )
        return matched


def _shape(parameter: Parameter) -> list[int] | None:
    return None if parameter.shape is None else [int(length) for length in parameter.shape]


def _checksum(states: States) -> int:
    arrays = codec.Uncopied()
    checksum = zlib.crc32(repr(codec.flatten(sorted(states.items()), arrays)).encode(), 1)
    for array in arrays.values():
        checksum = zlib.crc32(np.ascontiguousarray(codec.values_of(array)).data, checksum)
    return checksum


def _other_model(difference: str) -> UsageError:
    return UsageError(
        f"The optimizer state belongs to another model: {difference}. "
        "Build the same net and pass the trainer the same parameters."
    )
