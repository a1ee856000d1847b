"""`BaseTrainer`: what synchronous, asynchronous and elastic training share."""

import math
import os
import time
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from mxnet import gluon
from mxnet.optimizer import Optimizer

from hvdgluon.comm.group import Group
from hvdgluon.comm.job import solo_group
from hvdgluon.comm.stopping import listen_for_sigterm
from hvdgluon.errors import JobError, UsageError
from hvdgluon.optim.state import Snapshot
from hvdgluon.tensors import optimizers
from hvdgluon.tensors.parameters import let_biases_train, rest_of_net
from hvdgluon.tensors.randomness import seed_mxnet_for
from hvdgluon.tensors.tables import detach_table, replace_trainer
from hvdgluon.trainers import states_file
from hvdgluon.trainers.batch_norm.convert import convert_gluons_own
from hvdgluon.trainers.optimizer_state import OptimizerState
from hvdgluon.trainers.options import check_parameters, check_ranks_agree
from hvdgluon.trainers.replicas import equalize, in_common_order, index_parameters, named
from hvdgluon.trainers.servers import refuse_optimizer_of_servers
from hvdgluon.trainers.stats import Stats

MAX_SKIPS_IN_A_ROW = 50
"""AMP's scaler needs about 30 to come down from its highest scale."""


@dataclass
class TrainerContext:
    """What a trainer's parts need of it. None holds the trainer, so a dropped one is freed."""

    trainer: gluon.Trainer
    """A weak proxy."""
    trainer_id: int
    group: Group
    parameters: Sequence[gluon.Parameter]
    """By the optimizer's index."""
    order: Sequence[int]
    """Those indices, in the order of the net's layers."""
    optimizer: Optimizer
    stats: Stats
    skips_in_a_row: int = 0
    keeps_stock_meaning: bool = False
    noise_seed: int | None = None
    """The same on all ranks, for an optimizer that draws random numbers."""

    @property
    def names(self) -> list[str]:
        return [parameter.name for parameter in self.parameters]

    def note_update(self, is_applied: bool, sample_count: float, scaler: Any = None) -> None:
        """For a synchronous update of that global weight."""
        if is_applied:
            self.stats.steps += 1
            self.stats.samples += sample_count
        self.note_outcome(is_applied, scaler)

    def note_outcome(self, is_finite: bool, scaler: Any) -> None:
        """Count a gradient that was applied, or skipped as not finite. `scaler` is AMP's."""
        if scaler is not None:
            optimizers.report_overflow(scaler, not is_finite)
        self.skips_in_a_row = 0 if is_finite else self.skips_in_a_row + 1
        if is_finite:
            return
        self.stats.skipped += 1
        if self.skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise JobError(
                f"The gradient was not finite in {self.skips_in_a_row} updates in a row, so "
                "training has stopped. Lower the learning rate, or look for NaN in the data."
            )
        if scaler is None:  # AMP overflows on purpose, to find its scale
            warnings.warn(
                "Skipped an update: the gradient is non-finite (NaN or infinity) "
                f"after {self.optimizer.num_update} updates.",
                RuntimeWarning,
                stacklevel=2,
            )


class BaseTrainer(gluon.Trainer, ABC):
    """All ranks of `group` build it together, which gives them rank 0's weights.

    Every kind stores the same `state_dict`, and loads that of any other.
    """

    _call: str
    """Its name in messages."""
    _is_synchronous = False
    _keeps_stock_meaning = False
    """For a script that was written for a stock trainer, and may rely on what that does."""
    _listen_for_sigterm = staticmethod(listen_for_sigterm)
    _equalize = staticmethod(equalize)

    def __init__(
        self,
        params: Any,
        optimizer: str | Optimizer,
        optimizer_params: dict[str, Any] | None,
        group: Group,
        stats: Stats,
        common_options: dict[str, Any],
    ) -> None:
        """`common_options` must be the same on all ranks."""
        pairs = named(params)
        self._check_parameters([parameter for _, parameter in pairs])
        optimizer = optimizers.unwrap(optimizer)
        refuse_optimizer_of_servers(optimizer)
        pairs = in_common_order(group, pairs, self._call)
        parameters, order = index_parameters(params, pairs)
        in_order = [parameters[index] for index in order]
        self._equalize(group, in_order, 0, self._call)
        for parameter in parameters:
            detach_table(parameter)
        super().__init__(parameters, optimizer, optimizer_params, kvstore=None)
        for parameter in parameters:
            replace_trainer(parameter)
        check_ranks_agree(group, self._call, common_options, self.optimizer, parameters)
        convert_gluons_own(group, in_order, self._is_synchronous and not group.backend.asynchronous)
        self._rest_of_net = rest_of_net(parameters)
        let_biases_train(parameters, self._rest_of_net)
        proxy, trainer_id = weakref.proxy(self), group.next_trainer_id()
        self._group, self._stats, self._data_seconds_before = group, stats, group.loading.seconds
        self._context = TrainerContext(
            proxy,
            trainer_id,
            group,
            parameters,
            order,
            self.optimizer,
            stats,
            0,
            self._keeps_stock_meaning,
        )
        self._optimizer_state = OptimizerState(proxy, parameters, order)
        self._seed_rank = 0 if self._keeps_stock_meaning else group.rank
        self._batches = 0
        """The calls of step() so far, in this run and in those that it resumes."""
        self._stepped_at = 0.0
        self._listen_for_sigterm()

    @property
    def stats(self) -> dict[str, Any]:
        """This rank's counters so far. Any rank may read them alone."""
        data_seconds = self._group.loading.seconds - self._data_seconds_before
        return asdict(self._stats) | {"data_seconds": data_seconds}

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Take a step with the gradients of `backward`.

        Args:
            batch_size: the samples that this rank saw, or any other weight, zero included.
            ignore_stale_grad: leave alone the parameters that backward has not reached.
        """
        sample_count = check_sample_count(batch_size)
        if not self._stepped_at:
            self._optimizer_state.note_first_use()
        self._take_step(sample_count, ignore_stale_grad)
        self._note_batch()

    def _note_batch(self) -> None:
        self._group.loading.loops.clear()
        self._batches, self._stepped_at = self._batches + 1, time.monotonic()
        if self._batches == 1:  # until now, equal seeds have given equal initial weights
            seed_mxnet_for(self._seed_rank)

    def update(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """The same as `step`, which also takes the gradients of `allreduce_grads` and edits."""
        BaseTrainer.step(self, batch_size, ignore_stale_grad)

    def save_states(self, fname: str | os.PathLike) -> None:
        """Write the optimizer's state, wherever it lives. Any rank may call it alone."""
        states_file.save(self._optimizer_state.state_dict(self._snapshot()), fname)

    def load_states(self, fname: str | os.PathLike, allow_pickle: bool = False) -> None:
        """Read a file of `save_states`: on every rank, or on one and `broadcast_optimizer_state`.

        Args:
            allow_pickle: also accept a file of the stock trainers, which can run any code.
        """
        saved = states_file.read(self._optimizer_state, fname, allow_pickle)
        self._load_optimizer(saved | {"initial": []} if self._keeps_stock_meaning else saved)

    # For save_checkpoint, load_checkpoint and broadcast_optimizer_state

    @property
    def parameters(self) -> Sequence[gluon.Parameter]:
        return self._context.parameters

    def checkpoint_group(self, is_saving: bool) -> Group:
        """The ranks that call together. An asynchronous worker saves alone."""
        return solo_group() if is_saving and not self._is_synchronous else self._group

    @property
    def has_open_window(self) -> bool:
        return False

    def used_until(self) -> float:
        """A batch that the script got before this `time.monotonic` is part of the state."""
        return self._stepped_at

    @abstractmethod
    def state_dict(self, until: float | None = None) -> dict[str, Any]:
        """The "optimizer", the "trainer", and any "weights" that stand in for the net's own.

        With `until`, the run will resume at the start of a batch, and repeat the passes since then.
        Only the first rank's result is complete.
        """

    def check_state_dict(self, state: dict[str, Any]) -> None:
        """Raise `UsageError` unless `load_state_dict` would succeed."""
        if state["optimizer"] is None:
            raise UsageError("The checkpoint was saved without a trainer. Load it without one.")
        self._optimizer_state.check_state_dict(state["optimizer"])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The net has its weights already."""
        optimizer, stored = state["optimizer"], state["trainer"]["parameters"]
        self._optimizer_state.load_state_dict(optimizer)
        self._batches = state["trainer"]["batches"]
        for index, own in self._optimizer_state.resumed_settings(optimizer, stored).items():
            parameter = self.parameters[index]
            parameter.lr_mult = own.get("lr_mult", parameter.lr_mult)
            parameter.wd_mult = own.get("wd_mult", parameter.wd_mult)
            if "grad_req" in own and "served" not in state:  # a Redis primary has no net
                self._resume_grad_req(parameter, own["grad_req"])

    def broadcast_optimizer_state(self, root: int, call: str) -> None:
        if not self._is_synchronous:
            raise UsageError(f"{call} needs a synchronous trainer, such as hvdgluon.Trainer.")
        state = self._optimizer_state
        saved = self._group.on_root(lambda: state.state_dict(self._snapshot()), call, root)
        self._load_optimizer(saved | {"initial": []})

    @abstractmethod
    def _take_step(self, sample_count: float, ignore_stale_grad: bool) -> None: ...

    @abstractmethod
    def _snapshot(self) -> Snapshot:
        """The optimizer's state, from wherever it lives. Any rank may ask alone."""

    @abstractmethod
    def _resume_grad_req(self, parameter: gluon.Parameter, grad_req: str | None) -> None:
        """None stands for any that takes a gradient."""

    def _load_optimizer(self, saved: dict[str, Any]) -> None:
        self._optimizer_state.check_state_dict(saved)
        self._optimizer_state.load_state_dict(saved)

    def _check_parameters(self, parameters: list[gluon.Parameter]) -> None:
        check_parameters(parameters)


def require_own_trainer(trainer: Any) -> None:
    if not hasattr(trainer, "checkpoint_group"):
        raise UsageError(
            f"This needs one of hvdgluon's trainers, not a {type(trainer).__module__}."
            f"{type(trainer).__name__}. Replace it with hvdgluon.Trainer."
        )


def stored_trainer(
    multipliers: Sequence[Sequence[float]], grad_reqs: Sequence[str]
) -> dict[str, Any]:
    """The "trainer" of a checkpoint between two updates. The lists are in the layers' order."""
    parameters = [
        {"lr_mult": lr, "wd_mult": wd, "grad_req": grad_req}
        for (lr, wd), grad_req in zip(multipliers, grad_reqs, strict=True)
    ]
    nothing_open: dict[str, Any] = {"window": None, "ignore_stale_grad": False, "compression": {}}
    return {"batches": 0, "parameters": parameters, **nothing_open}


def check_sample_count(count: Any) -> float:
    """A step's argument as a float. It may be a number or an array of one value."""
    try:
        sample_count = float(count.asscalar() if hasattr(count, "asscalar") else count)
    except (TypeError, ValueError):
        sample_count = math.nan
    if not 0 <= sample_count < math.inf:
        raise UsageError(f"step() takes the number of samples, zero or more, not {count!r}.")
    return sample_count


def stale_gradient_error(name: str, where: str = "") -> UserWarning:
    """Of the type that gluon.Trainer raises."""
    return UserWarning(
        f"Gradient of Parameter `{name}` has not been updated by backward{where} since the last "
        "step. If the model uses only some of its parameters on purpose, pass "
        "ignore_stale_grad=True, and they are left as they are."
    )
