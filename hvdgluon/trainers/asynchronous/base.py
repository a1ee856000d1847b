"""What the asynchronous and the elastic trainer share: a worker that steps by itself."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import numpy as np
from mxnet import gluon
from mxnet.optimizer import Optimizer

from hvdgluon.comm.group import Group
from hvdgluon.comm.stopping import stop_is_requested
from hvdgluon.errors import UsageError
from hvdgluon.optim.flat import stays_finite
from hvdgluon.optim.state import Snapshot, snapshot_of
from hvdgluon.tensors import optimizers
from hvdgluon.tensors.layout import Layout
from hvdgluon.tensors.parameters import is_initialized, read_weight, storage_types
from hvdgluon.trainers.asynchronous.model_store import AsyncStats, ModelStore
from hvdgluon.trainers.asynchronous.replica import Replica
from hvdgluon.trainers.base import BaseTrainer, stored_trainer
from hvdgluon.trainers.replicas import gather_summaries, share_weights
from hvdgluon.trainers.statistics import average_statistics, is_statistic, repair_own_statistics

Store = TypeVar("Store", bound=ModelStore)


class IndependentTrainer(BaseTrainer, Generic[Store]):
    """The shared model is in a `ModelStore`, and this worker's own copy in a `Replica`."""

    _stats: AsyncStats

    def __init__(
        self,
        params: Any,
        optimizer: str | Optimizer,
        optimizer_params: dict[str, Any] | None,
        group: Group,
        common_options: dict[str, Any],
    ) -> None:
        super().__init__(params, optimizer, optimizer_params, group, AsyncStats(), common_options)
        self._parameters = self._context.parameters
        self._store: Store | None = None

    @property
    def stats(self) -> dict[str, Any]:
        """This worker's counters. `staleness` counts the pushes by their age in updates."""
        return super().stats | {"staleness": dict(sorted(self._stats.staleness.items()))}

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
        average_statistics(self._group, self._parameters, "finish")
        self._pull()
        self._group.barrier("finish")  # no rank pushes again while another still pulls

    def allreduce_grads(self) -> None:
        raise UsageError(f"{self._call} has no global gradient. Edit grad(), then call step().")

    def load_states(self, fname: Any, allow_pickle: bool = False) -> None:
        """Read a file of `save_states`. One worker's call replaces a shared optimizer's state."""
        super().load_states(fname, allow_pickle)
        if self._store:
            self._adopt({}, leads=True)

    def state_dict(self, until: float | None = None) -> dict[str, Any]:
        """Of the shared model. One worker takes it, while the others train on."""
        state, parameters, order = self._snapshot(), self._parameters, self._context.order
        shared = {parameters[index]: values for index, values in state["weights"].items()}
        return {
            # Only the workers gather batch-norm statistics.
            "weights": {p: values for p, values in shared.items() if not is_statistic(p)},
            "optimizer": self._optimizer_state.state_dict(state),
            "trainer": stored_trainer(
                [state["multipliers"][index] for index in order],
                [parameters[index].grad_req for index in order],
            ),
        }

    def check_state_dict(self, state: dict[str, Any]) -> None:
        super().check_state_dict(state)
        if (window := state["trainer"]["window"]) and window["batches"]:
            raise UsageError(
                "The checkpoint was saved inside an accumulation window, which only Trainer can "
                "finish. Load it there, call flush(), and save again."
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._batches = 0  # the workers' generators are no part of the state
        if self._store is None:
            self._open()
        else:
            self._store.pull()
            self._share_own_model()

    def _resume_grad_req(self, parameter: gluon.Parameter, grad_req: str | None) -> None:
        if grad_req and parameter.grad_req != "null":  # the shared model cannot thaw one
            parameter.grad_req = grad_req

    @abstractmethod
    def _open_store(self, layout: Layout) -> Store: ...

    @abstractmethod
    def _snapshot_in(self, store: Store) -> Snapshot:
        """The shared weights, and the optimizer that a checkpoint holds."""

    def _check_parameters(self, parameters: list[gluon.Parameter]) -> None:
        super()._check_parameters(parameters)
        trained = [parameter for parameter in parameters if parameter.grad_req != "null"]
        if not trained:
            raise UsageError("All parameters are frozen. Thaw some before you build the trainer.")
        for parameter in parameters:
            if storage_types(parameter)[0] != "default":
                raise UsageError(
                    f"{parameter.name} is stored sparsely, but {self._call} needs whole weights. "
                    "Use nn.Embedding(..., sparse_grad=True), or Trainer."
                )
        for parameter in trained:
            if np.dtype(parameter.dtype) != np.float32:
                raise UsageError(
                    f"{self._call} needs float32 weights, unlike {parameter.name}. "
                    "Cast the net to float32, or use Trainer."
                )

    def _open_if_shapes_are_known(self) -> None:
        if all(self._group.allgather(all(map(is_initialized, self._parameters)), self._call)):
            self._open()

    def _open(self) -> Store:
        """In a job, all ranks do it together: at the first step, if shapes are deferred."""
        if self._store is not None:
            return self._store
        parameters, group = self._parameters, self._group
        summaries = gather_summaries(group, parameters, range(len(parameters)), self._call)
        share_weights(group, parameters, summaries, 0, self._call)
        for parameter in parameters:
            if not is_initialized(parameter):
                raise UsageError(
                    f"{parameter.name} has no value yet. Initialise the net, and run one forward "
                    "pass if its shapes are deferred."
                )
        self._replica = Replica(parameters, self._context.order, self.optimizer)
        group.reclaim_buffers(self._call)
        self._store = store = self._open_store(self._replica.layout)
        self._stats.path = store.name
        if store.starts_empty or self._optimizer_state.loaded is not None:
            self._share_own_model()
        else:
            self._pull()
        return store

    def _share_own_model(self) -> None:
        group = self._group
        group.barrier(self._call)
        self._adopt(self._own_weights(), leads=group.rank == 0)
        group.barrier(self._call)
        self._pull()
        group.barrier(self._call)  # no rank pushes before all have the starting weights

    def _adopt(self, weights: dict[int, np.ndarray], leads: bool) -> None:
        """Take over this trainer's optimizer, any loaded state, and `weights`."""
        state = self._own_state(weights)
        self._optimizer_state.take_loaded()
        if leads or self._open().is_on_every_rank:
            self._open().restore(state)
        self._replica.model.restore(state | {"weights": {}})

    def _own_weights(self) -> dict[int, np.ndarray]:
        return {index: read_weight(self._parameters[index]) for index in self._context.order}

    def _own_state(self, weights: dict[int, np.ndarray]) -> Snapshot:
        loaded = self._optimizer_state.loaded or {}
        return snapshot_of(self.optimizer, len(self._parameters), loaded, weights)

    def _snapshot(self) -> Snapshot:
        return self._own_state({}) if self._store is None else self._snapshot_in(self._store)

    def _gather_gradient(self, samples: float, ignore_stale_grad: bool) -> list[int]:
        """Leave the mean gradient in the replica, and return the parameters to update."""
        scale = optimizers.gradient_scale(self) / (samples or 1)
        param_indices = self._replica.gather_gradient(scale, ignore_stale_grad or not samples)
        self._stats.steps += 1
        if not samples:
            return []
        if is_finite := stays_finite(self._replica.gradient):
            self._stats.samples += samples
        else:
            repair_own_statistics(self._parameters)
        self._context.note_outcome(is_finite, optimizers.loss_scaler(self))
        return param_indices if is_finite else []

    def _step_alone(self, param_indices: list[int]) -> None:
        started = time.perf_counter()
        self._replica.step_alone(param_indices)
        self._stats.update_seconds += time.perf_counter() - started

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._stats.communicate_seconds += time.perf_counter() - started

    def _pull(self) -> None:
        store = self._open()
        store.pull()
        self._take_pulled_weights(store)

    def _take_pulled_weights(self, store: Store) -> None:
        self._replica.write_weights(store.weights)
