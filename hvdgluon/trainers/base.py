"""`BaseTrainer`: what synchronous, asynchronous and elastic training share."""

import math
import os
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from mxnet import gluon
from mxnet.optimizer import Optimizer

from hvdgluon.comm.group import Group
from hvdgluon.comm.stopping import listen_for_sigterm
from hvdgluon.data.activity import data_seconds, note_training_step
from hvdgluon.errors import JobError, UsageError
from hvdgluon.tensors import optimizers
from hvdgluon.tensors.tables import detach_table, replace_trainer
from hvdgluon.trainers import states_file
from hvdgluon.trainers.batch_norm.convert import warn_of_gluons_own
from hvdgluon.trainers.noise import NoiseSeeds
from hvdgluon.trainers.optimizer_state import OptimizerState
from hvdgluon.trainers.options import check_parameters, check_ranks_agree
from hvdgluon.trainers.replicas import equalize, in_common_order, index_parameters, named
from hvdgluon.trainers.servers import refuse_optimizer_of_servers
from hvdgluon.trainers.state import TrainerState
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
    """All ranks of `group` build it together, which gives them rank 0's weights."""

    _call: str
    """Its name in messages."""
    _state: TrainerState
    _noise_kind = NoiseSeeds
    _listen_for_sigterm = staticmethod(listen_for_sigterm)
    _equalize = staticmethod(equalize)
    _handle_sync_batch_norm = staticmethod(warn_of_gluons_own)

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
        self._equalize(group, [parameter for _, parameter in pairs], 0, self._call)
        for parameter in parameters:
            detach_table(parameter)
        super().__init__(parameters, optimizer, optimizer_params, kvstore=None)
        for parameter in parameters:
            replace_trainer(parameter)
        check_ranks_agree(group, self._call, common_options, self.optimizer, parameters)
        self._handle_sync_batch_norm(group, [parameter for _, parameter in pairs])
        proxy, trainer_id = weakref.proxy(self), group.next_trainer_id()
        self._stats, self._data_seconds_before = stats, data_seconds()
        self._context = TrainerContext(
            proxy, trainer_id, group, parameters, order, self.optimizer, stats
        )
        self._optimizer_state = OptimizerState(proxy, parameters, order)
        self._noise = self._noise_kind(group.rank, parameters[0])
        self._listen_for_sigterm()

    @property
    def stats(self) -> dict[str, Any]:
        """This rank's counters so far. Any rank may read them alone."""
        return asdict(self._stats) | {"data_seconds": data_seconds() - self._data_seconds_before}

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Take a step with the gradients of `backward`.

        Args:
            batch_size: the samples that this rank saw, or any other weight, zero included.
            ignore_stale_grad: leave alone the parameters that backward has not reached.
        """
        sample_count = check_sample_count(batch_size)
        self._take_step(sample_count, ignore_stale_grad)
        note_training_step(self._is_cut_short())
        self._noise.advance()

    def update(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """The same as `step`, which also takes the gradients of `allreduce_grads` and edits."""
        BaseTrainer.step(self, batch_size, ignore_stale_grad)

    def save_states(self, fname: str | os.PathLike) -> None:
        """Write the optimizer's state, wherever it lives. Any rank may call it alone."""
        states_file.save(self._optimizer_state.describe(self._state.live_state()), fname)

    def load_states(self, fname: str | os.PathLike, allow_pickle: bool = False) -> None:
        """Read a file of `save_states`: on every rank, or on one and `broadcast_optimizer_state`.

        Args:
            allow_pickle: also accept a file of the stock trainers, which can run any code.
        """
        states_file.load(self._optimizer_state, fname, allow_pickle)

    @abstractmethod
    def _take_step(self, sample_count: float, ignore_stale_grad: bool) -> None: ...

    def _is_cut_short(self) -> bool:
        """Whether a loop that ends now has been interrupted."""
        return False

    def _check_parameters(self, parameters: list[gluon.Parameter]) -> None:
        check_parameters(parameters)


def state_of_trainer(trainer: Any) -> TrainerState:
    if not isinstance(trainer, BaseTrainer):
        raise UsageError(
            f"This needs one of hvdgluon's trainers, not a {type(trainer).__module__}."
            f"{type(trainer).__name__}. Replace it with hvdgluon.Trainer."
        )
    return trainer._state  # noqa: SLF001 (our own attribute, kept out of the public API)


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
