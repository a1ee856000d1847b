"""What the asynchronous and the elastic trainer share: a worker that steps by itself."""

import os
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, Generic, TypeVar

import numpy as np
from mxnet import gluon
from mxnet.optimizer import Optimizer

from hvdgluon.asynchronous.flat_model import Snapshot
from hvdgluon.asynchronous.hub import AsyncStats, Hub
from hvdgluon.asynchronous.replica import Replica
from hvdgluon.data.activity import note_training_step
from hvdgluon.errors import JobError, UsageError
from hvdgluon.gradients.layout import Layout
from hvdgluon.group.group import Group
from hvdgluon.group.stopping import listen_for_sigterm, stop_is_requested
from hvdgluon.internals import optimizers
from hvdgluon.internals import parameters as internals
from hvdgluon.state import states_file
from hvdgluon.state.initial_weights import equalize
from hvdgluon.state.optimizer import OptimizerState
from hvdgluon.state.statistics import average_statistics, is_statistic, repair_own_statistics
from hvdgluon.state.weights import (
    gather_summaries,
    in_common_order,
    named,
    number_parameters,
    share_weights,
)
from hvdgluon.trainers.options import check_parameters, check_ranks_agree
from hvdgluon.trainers.step import MAX_SKIPS_IN_A_ROW

HubKind = TypeVar("HubKind", bound=Hub)


class IndependentTrainer(gluon.Trainer, ABC, Generic[HubKind]):
    """`group` is None for a worker that meets the others only in Redis."""

    _call: str
    _listen_for_sigterm = staticmethod(listen_for_sigterm)

    def __init__(
        self,
        params: Any,
        optimizer: str | Optimizer,
        optimizer_params: dict[str, Any] | None,
        group: Group | None,
        common_options: dict[str, Any],
    ) -> None:
        self._group = group
        pairs = named(params)
        self._check([parameter for _, parameter in pairs])
        if group:
            pairs = in_common_order(group, pairs, self._call)
            equalize(group, [parameter for _, parameter in pairs], 0, self._call)
        self._parameters, self._order = number_parameters(params, pairs)
        optimizer = optimizers.unwrap(optimizer)
        super().__init__(self._parameters, optimizer, optimizer_params, kvstore=None)
        if group:
            check_ranks_agree(group, self._call, common_options, self.optimizer, self._parameters)
        self._stats = AsyncStats()
        self._state = OptimizerState(self, self._parameters, self._order, lambda: ({}, {}))
        self._hub: HubKind | None = None
        self._skips_in_a_row = 0
        self._listen_for_sigterm()

    @property
    def stats(self) -> dict[str, Any]:
        """This worker's counters. `staleness` maps a number of updates to the pushes that old."""
        return asdict(self._stats) | {"staleness": dict(sorted(self._stats.staleness.items()))}

    @property
    def should_stop(self) -> bool:
        """True once this process has been sent SIGTERM."""
        return stop_is_requested()

    def finish(self) -> None:
        """Wait for the pushes, and leave the central weights in the net. Training may go on.

        In a job, all ranks call it together, and get the same weights. Through Redis it waits
        only for this worker's own pushes.
        """
        self._open().finish()
        if self._group:
            average_statistics(self._group, self._parameters, "finish")
        self._pull()
        if self._group:
            self._group.barrier("finish")  # no rank pushes again while another still pulls

    def allreduce_grads(self) -> None:
        raise UsageError(f"{self._call} has no global gradient. Edit grad(), then call step().")

    def update(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        self.step(batch_size, ignore_stale_grad)

    def save_states(self, fname: str | os.PathLike) -> None:
        """Write the optimizer's state. Any worker may call it alone."""
        states_file.save(self._describe(self._snapshot()), fname)

    def load_states(self, fname: str | os.PathLike, allow_pickle: bool = False) -> None:
        """Read a file of `save_states`. One worker's call replaces a shared optimizer's state."""
        states_file.load(self._state, fname, allow_pickle)
        if self._hub:
            self._adopt({}, leads=True)

    @abstractmethod
    def _make_hub(self, layout: Layout) -> HubKind: ...

    @abstractmethod
    def _open_snapshot(self, hub: HubKind) -> Snapshot:
        """The shared weights, and the optimizer that a checkpoint holds."""

    def _check(self, parameters: list[gluon.Parameter]) -> None:
        check_parameters(parameters)
        trained = [parameter for parameter in parameters if parameter.grad_req != "null"]
        if not trained:
            raise UsageError("All parameters are frozen. Thaw some before you build the trainer.")
        for parameter in trained:
            if np.dtype(parameter.dtype) != np.float32:
                raise UsageError(
                    f"{self._call} needs float32 weights, unlike {parameter.name}. "
                    "Cast the net to float32, or use Trainer."
                )

    def _open_if_shapes_are_known(self) -> None:
        known = all(map(internals.is_initialized, self._parameters))
        if all(self._group.allgather(known, self._call)) if self._group else known:
            self._open()

    def _open(self) -> HubKind:
        """In a job, all ranks do it together: at the first step, if shapes are deferred."""
        if self._hub is not None:
            return self._hub
        parameters, group = self._parameters, self._group
        if group:
            summaries = gather_summaries(group, parameters, range(len(parameters)), self._call)
            share_weights(group, parameters, summaries, 0, self._call)
        for parameter in parameters:
            if not internals.is_initialized(parameter):
                raise UsageError(
                    f"{parameter.name} has no value yet. Initialise the net, and run one forward "
                    "pass if its shapes are deferred."
                )
        self._replica = Replica(parameters, self._order, self.optimizer)
        self._hub = self._make_hub(self._replica.layout)
        self._stats.path = self._hub.name
        if group or self._state.waiting is not None:
            self._share_own_model()
        else:
            self._pull()
        return self._hub

    def _resume(self) -> None:
        """Go on from what a checkpoint has put into the net and the optimizer."""
        if self._hub is None:
            self._open()
        else:
            self._hub.pull()
            self._share_own_model()

    def _share_own_model(self) -> None:
        group = self._group
        if group:
            group.barrier(self._call)
        self._adopt(self._own_weights(), leads=group is None or group.rank == 0)
        if group:
            group.barrier(self._call)
        self._pull()
        if group:
            group.barrier(self._call)  # a first gradient may already exist, for just these weights

    def _adopt(self, weights: dict[int, np.ndarray], leads: bool) -> None:
        """Take over this trainer's optimizer, any loaded state, and `weights`."""
        snapshot = Snapshot.of(self.optimizer, weights, self._state.take_waiting() or {})
        if leads:
            self._open().restore(snapshot)
        self._replica.model.restore(snapshot._replace(weights={}))

    def _own_weights(self) -> dict[int, np.ndarray]:
        return {n: self._parameters[n].list_data()[0].asnumpy() for n in self._order}

    def _snapshot(self) -> Snapshot:
        if self._hub is None:
            return Snapshot.of(self.optimizer, {}, self._state.waiting or {})
        return self._open_snapshot(self._hub)

    def _describe(self, snapshot: Snapshot) -> dict[str, Any]:
        return self._state.describe(snapshot.optimizer, snapshot.counts, snapshot.states)

    def _gather_gradient(self, samples: float, ignore_stale_grad: bool) -> list[int]:
        """Leave the mean gradient in the replica. Returns its parameters: none if unusable."""
        scale = optimizers.gradient_scale(self) / (samples or 1)
        numbers = self._replica.gather_gradient(scale, ignore_stale_grad or not samples)
        note_training_step()
        self._stats.steps += 1
        if not samples:
            return []
        finite = bool(np.isfinite(self._replica.gradient).all())
        if scaler := optimizers.loss_scaler(self):
            optimizers.report_overflow(scaler, not finite)
        if not finite:
            self._note_skip(expected=scaler is not None)
            return []
        self._skips_in_a_row = 0
        self._stats.samples += samples
        return numbers

    def _note_skip(self, expected: bool) -> None:
        self._stats.skipped += 1
        self._skips_in_a_row += 1
        repair_own_statistics(self._parameters)
        if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise JobError(
                f"The gradient was not finite in {self._skips_in_a_row} steps in a row. "
                "Lower the learning rate, or look for NaN in the data."
            )
        if not expected:
            warnings.warn("Skipped a step: the gradient is non-finite.", RuntimeWarning, 4)

    def _step_alone(self, numbers: list[int]) -> None:
        started = time.perf_counter()
        self._replica.step_alone(numbers)
        self._stats.update_seconds += time.perf_counter() - started

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._stats.communicate_seconds += time.perf_counter() - started

    def _pull(self) -> None:
        hub = self._open()
        hub.pull()
        self._take_pulled_weights(hub)

    def _take_pulled_weights(self, hub: HubKind) -> None:
        self._replica.write_weights(hub.weights)

    def _names(self) -> list[str]:
        return [parameter.name for parameter in self._parameters]


class SharedProgress:
    """An independent trainer, as a checkpoint sees it."""

    # ruff: noqa: SLF001 (the trainer's own attributes, kept out of its public API)

    def __init__(self, trainer: IndependentTrainer) -> None:
        self.group = trainer._group
        self.optimizer = trainer._state
        self.resume = trainer._resume
        self._trainer = trainer

    def capture(self) -> tuple[dict[gluon.Parameter, np.ndarray], dict[str, Any], list[Any]]:
        """The shared weights, the optimizer's state, and the multipliers in the net's order."""
        snapshot, parameters = self._trainer._snapshot(), self.optimizer.parameters
        return (
            {
                parameters[number]: values
                for number, values in snapshot.weights.items()
                if not is_statistic(parameters[number])  # only the workers gather these
            },
            self._trainer._describe(snapshot),
            [snapshot.multipliers[number] for number in self.optimizer.order],
        )
