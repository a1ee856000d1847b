"""Keeps the flat buffer and the update path in step with parameters that may change."""

import operator
import os
import warnings
from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter

from hvdgluon.errors import JobError
from hvdgluon.gradients.layout import Layout, Spec
from hvdgluon.gradients.window import Window
from hvdgluon.group.roll_call import by_rank
from hvdgluon.internals import parameters as internals
from hvdgluon.state.weights import Summary, gather_summaries, share_weights
from hvdgluon.trainers.options import Options
from hvdgluon.updates.choose import open_path
from hvdgluon.updates.path import Path, Training
from hvdgluon.updates.plain import States


class Plan:
    """The layout only grows: a frozen parameter keeps its slot, so toggling costs nothing."""

    def __init__(
        self, training: Training, options: Options, order: Sequence[int], window: Window
    ) -> None:
        self.path: Path | None = None
        self.trainable: list[int] = []
        """The parameters that take a gradient and have been initialised."""
        self.frozen: tuple[int, ...] = ()
        self.unwritten_biases: list[int] = []
        self._training = training
        self._options = options
        self._order = order
        self._window = window
        self._seen: list[Any] | None = None
        self._fits = False
        self._verified = False
        self._initializations: list[object] = []
        self._slotless_states: States = {}
        self._carried: dict[str, np.ndarray] = {}

    def refresh(self) -> bool:
        """Follow what the user did to the parameters. False if the ranks must `agree` first."""
        parameters = self._training.parameters
        current = internals.gradient_lists(parameters)
        if self._seen is None or not all(map(operator.is_, current, self._seen)):
            self._window.set_grad_reqs()
            initializations = internals.initializations(parameters)
            self._verified &= all(map(operator.is_, initializations, self._initializations))
            self.frozen = tuple(n for n, p in enumerate(parameters) if p.grad_req == "null")
            self.trainable = [n for n, gradients in enumerate(current) if gradients is not None]
            self._warn_of_unwritten_biases()
            slots = self.path.local.layout.slots if self.path else {}
            self._fits = self.path is not None and all(
                n in slots and slots[n].spec == spec_of(n, parameters[n]) for n in self.trainable
            )
            if self.path and self._fits:
                self.path.local.attach()
            self._seen = internals.gradient_lists(parameters)
        return self._fits and self._verified

    def agree(self, leader: int, call: str) -> None:
        """Check that all ranks hold the same weights, and lay out the parameters that are new."""
        training = self._training
        summaries = self.check_equal_weights(call)
        share_weights(training.group, training.parameters, summaries, leader, call)
        self._verified = True
        self._initializations = internals.initializations(training.parameters)
        self.lay_out()

    def check_equal_weights(self, call: str) -> dict[int, dict[int, Summary]]:
        parameters = self._training.parameters
        numbers = [n for n in range(len(parameters)) if n not in self.frozen]
        summaries = gather_summaries(self._training.group, parameters, numbers, call)
        for number, held in summaries.items():
            if len({summary.checksum for summary in held.values()}) > 1:
                checksums = by_rank({rank: f"{s.checksum:08x}" for rank, s in held.items()})
                raise JobError(
                    f"The replicas have drifted: the ranks hold different values of "
                    f"{parameters[number].name} (checksums {checksums}). After loading, editing or "
                    "initialising weights, call hvdgluon.broadcast_parameters(params)."
                )
        return summaries

    def lay_out(self) -> None:
        """All ranks call it together, with the same parameters initialised."""
        self.refresh()
        if all(self._training.group.allgather(self._fits, "Trainer")):
            return
        parameters = self._training.parameters
        before = {spec.number: spec for spec in self.path.local.layout.specs} if self.path else {}
        specs = before | {number: spec_of(number, parameters[number]) for number in self.trainable}
        states, changed_elsewhere = self.export()
        vars(self._training.optimizer).update(changed_elsewhere)
        # Last layer first: that is the order in which backward produces them.
        layout = Layout(specs[number] for number in reversed(self._order) if number in specs)
        with self._training.group.watchdog.during("Trainer"):
            self.path = open_path(self._training, self._options, layout)
        self.carry_over(self._carried)
        self._training.stats.path = self.path.name
        # State of the old type would not fit a parameter that has been cast.
        cast = {number for number, spec in before.items() if spec.dtype != specs[number].dtype}
        self.restore({number: state for number, state in states.items() if number not in cast})
        self._seen = None
        self.refresh()

    def carried(self) -> dict[str, np.ndarray]:
        """A copy of what compression has still to send."""
        if self.path is None:  # all ranks hold the loaded sum, which must count once
            is_root = self._training.group.rank == 0
            return {
                name: values * (is_root or name != "residual")
                for name, values in self._carried.items()
            }
        memory = self.path.transfer.memory if self.path.transfer else {}
        return {name: values.copy() for name, values in memory.items()}

    def carry_over(self, memory: dict[str, np.ndarray]) -> None:
        self._carried = {} if self.path else memory
        if self.path and self.path.transfer:
            self.path.transfer.take_over(memory)

    def export(self) -> tuple[States, dict[str, Any]]:
        states, changed_elsewhere = self.path.export() if self.path else ({}, {})
        return self._slotless_states | states, changed_elsewhere

    def restore(self, states: States) -> None:
        assert self.path is not None
        slots = self.path.local.layout.slots
        self._slotless_states = {n: state for n, state in states.items() if n not in slots}
        self.path.restore({n: state for n, state in states.items() if n in slots})

    def _warn_of_unwritten_biases(self) -> None:
        parameters = self._training.parameters
        frozen = {parameters[n].name: parameters[n] for n in self.frozen}
        found = [n for n in self.trainable if _gets_no_gradient(parameters[n], frozen)]
        for number in set(found) - set(self.unwritten_biases):
            warnings.warn(
                f"{parameters[number].name} will not train: with oneDNN on, MXNet does not write "
                "the bias gradient of a Dense layer whose weight is frozen. Freeze the bias too, "
                "or set MXNET_MKLDNN_ENABLED=0.",
                RuntimeWarning,
                stacklevel=2,
            )
        self.unwritten_biases = found


def spec_of(number: int, parameter: Parameter) -> Spec:
    gradient, *others = parameter.list_grad()
    on_one_cpu = not others and gradient.context.device_type == "cpu"
    dtype = np.dtype(gradient.dtype).name
    return Spec(number, tuple(gradient.shape), dtype, gradient.stype != "default", on_one_cpu)


def _gets_no_gradient(bias: Parameter, frozen: dict[str, Parameter]) -> bool:
    weight = frozen.get(bias.name.removesuffix("bias") + "weight")
    return (
        weight is not None
        and len(weight.shape or ()) == 2
        and bias.list_ctx()[0].device_type == "cpu"
        and os.environ.get("MXNET_MKLDNN_ENABLED", "1") != "0"
        and mx.runtime.Features().is_enabled("MKLDNN")
    )
