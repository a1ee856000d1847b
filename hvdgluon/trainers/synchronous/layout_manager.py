"""Keeps the flat buffer and the update strategy in step with parameters that may change."""

import operator
import os
import warnings

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter

from hvdgluon.comm.headers import by_rank
from hvdgluon.errors import JobError
from hvdgluon.optim import attributes
from hvdgluon.optim.settings import may_draw_random_numbers
from hvdgluon.optim.state import StateDict, States, map_arrays, state_of
from hvdgluon.tensors import parameters as internals
from hvdgluon.tensors.layout import spec_of
from hvdgluon.tensors.randomness import draw_seed
from hvdgluon.trainers.base import TrainerContext
from hvdgluon.trainers.replicas import Summary, gather_summaries, share_weights
from hvdgluon.trainers.synchronous.accumulator import Accumulator
from hvdgluon.trainers.synchronous.choose import choose_strategy
from hvdgluon.trainers.synchronous.options import Options
from hvdgluon.trainers.synchronous.strategy import UpdateStrategy
from kvstore.heap import release_freed_memory


class LayoutManager:
    """The layout only grows: a frozen parameter keeps its segment, so toggling costs nothing."""

    def __init__(self, context: TrainerContext, options: Options, accumulator: Accumulator) -> None:
        self.strategy: UpdateStrategy | None = None
        self.trainable: list[int] = []
        """The parameters that take a gradient and have been initialised."""
        self.frozen: tuple[int, ...] = ()
        self.unwritten_biases: list[int] = []
        self._context = context
        self._options = options
        self._accumulator = accumulator
        self._changes = internals.ChangeDetector(context.parameters)
        self._fits = False
        self._weights_were_compared = False
        self._initializations: list[object] = []
        self._states_without_segment: States = {}
        self._loaded_residuals: dict[str, np.ndarray] = {}

    def refresh(self) -> bool:
        """Follow what the user did to the parameters. False if the ranks must `agree` first."""
        if self._changes.has_changed():
            parameters, strategy = self._context.parameters, self.strategy
            self._accumulator.set_grad_reqs()
            current = internals.initializations(parameters)
            self._weights_were_compared &= all(map(operator.is_, current, self._initializations))
            self.frozen = tuple(i for i, p in enumerate(parameters) if p.grad_req == "null")
            self.trainable = [i for i, p in enumerate(parameters) if internals.gradient_arrays(p)]
            self._warn_of_unwritten_biases()
            self._fits = strategy is not None and all(
                strategy.buffer.layout.holds(index, parameters[index]) for index in self.trainable
            )
            if strategy and self._fits:
                strategy.buffer.attach()
            self._changes.accept()
        return self._fits and self._weights_were_compared

    def agree(self, leader: int, call: str) -> None:
        """Check that all ranks hold the same weights, and lay out the parameters that are new."""
        context, group = self._context, self._context.group
        share_weights(group, context.parameters, self._compare_weights(call), leader, call)
        self._weights_were_compared = True
        self._initializations = internals.initializations(context.parameters)
        if (
            group.size > 1
            and context.noise_seed is None
            and may_draw_random_numbers(context.optimizer)
        ):
            context.noise_seed = group.broadcast(draw_seed(), leader, call)
        self.lay_out()
        release_freed_memory()

    def check_drift(self, call: str) -> None:
        period = self._options.check_drift
        if period and self._context.stats.steps % period == 0:
            self._compare_weights(call)

    def lay_out(self) -> None:
        """All ranks call it together, with the same parameters initialised."""
        context = self._context
        self.refresh()
        if all(context.group.allgather(self._fits, "Trainer")):
            return
        before = self.strategy.buffer.layout.spec_by_index if self.strategy else {}
        specs = before | {i: spec_of(i, context.parameters[i]) for i in self.trainable}
        state = self.state_dict()
        if self.strategy:  # the servers may have changed some of the optimizer's attributes
            attributes.assign(attributes.prepare(context.optimizer, state["optimizer"]))
        # Last layer first: that is the order in which backward produces them.
        in_order = [specs[index] for index in reversed(context.order) if index in specs]
        with context.group.watchdog.during("Trainer"):
            self.strategy = choose_strategy(context, self._options, in_order)
        self.import_residuals(self._loaded_residuals)
        context.stats.path = self.strategy.name
        # State of the old type would not fit a parameter that has been cast.
        cast = {index for index, spec in before.items() if spec.dtype != specs[index].dtype}
        self.import_states({i: own for i, own in state["states"].items() if i not in cast})
        self._changes.forget()
        self.refresh()

    def state_dict(self) -> StateDict:
        context = self._context
        if self.strategy is None:
            return state_of(context.optimizer, len(context.parameters), {})
        state = self.strategy.state_dict()
        state["states"] = self._states_without_segment | state["states"]
        return state

    def import_states(self, states: States) -> None:
        assert self.strategy is not None
        parameters = self._context.parameters
        for index in [i for i in states if internals.storage_types(parameters[i])[0] != "default"]:
            # A stock trainer's file has these sparse, and our copy of the weight is dense.
            states = states | {index: map_arrays(lambda a: a.tostype("default"), states[index])}
        placed = self.strategy.buffer.layout.spec_by_index
        self._states_without_segment = {i: s for i, s in states.items() if i not in placed}
        self.strategy.import_states({i: s for i, s in states.items() if i in placed})

    def export_residuals(self) -> dict[str, np.ndarray]:
        """A copy of what compression has still to send."""
        if self.strategy is None:  # all ranks hold the loaded sum, which must count once
            is_root = self._context.group.rank == 0
            loaded = self._loaded_residuals.items()
            return {name: values * (is_root or name != "residual") for name, values in loaded}
        memory = self.strategy.transfer.memory if self.strategy.transfer else {}
        return {name: values.copy() for name, values in memory.items()}

    def import_residuals(self, memory: dict[str, np.ndarray]) -> None:
        self._loaded_residuals = {} if self.strategy else memory
        if self.strategy and self.strategy.transfer:
            self.strategy.transfer.take_over(memory)

    def _compare_weights(self, call: str) -> dict[int, dict[int, Summary]]:
        parameters = self._context.parameters
        indices = [index for index in range(len(parameters)) if index not in self.frozen]
        summaries = gather_summaries(self._context.group, parameters, indices, call)
        for index, held in summaries.items():
            if len({summary.checksum for summary in held.values()}) > 1:
                checksums = by_rank({rank: f"{s.checksum:08x}" for rank, s in held.items()})
                raise JobError(
                    f"The replicas have drifted: the ranks hold different values of "
                    f"{parameters[index].name} (checksums {checksums}). After loading, editing or "
                    "initialising weights, call hvdgluon.broadcast_parameters(params)."
                )
        return summaries

    def _warn_of_unwritten_biases(self) -> None:
        parameters = self._context.parameters
        frozen = {parameters[index].name: parameters[index] for index in self.frozen}
        found = [index for index in self.trainable if _gets_no_gradient(parameters[index], frozen)]
        for index in set(found) - set(self.unwritten_biases):
            warnings.warn(
                f"{parameters[index].name} will not train: with oneDNN on, MXNet does not write "
                "the bias gradient of a Dense layer whose weight is frozen. Freeze the bias too, "
                "or set MXNET_MKLDNN_ENABLED=0.",
                RuntimeWarning,
                stacklevel=2,
            )
        self.unwritten_biases = found


def _gets_no_gradient(bias: Parameter, frozen: dict[str, Parameter]) -> bool:
    weight = frozen.get(bias.name.removesuffix("bias") + "weight")
    return (
        weight is not None
        and len(weight.shape or ()) == 2
        and bias.list_ctx()[0].device_type == "cpu"
        and os.environ.get("MXNET_MKLDNN_ENABLED", "1") != "0"
        and mx.runtime.Features().is_enabled("MKLDNN")
    )
