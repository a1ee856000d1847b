"""What a script may rely on if it was written for a stock trainer."""

import os
import sys
from dataclasses import dataclass
from typing import Any

import mxnet as mx
from mxnet import gluon

from hvdgluon.errors import UsageError
from hvdgluon.hooks import Hook
from hvdgluon.optim.state import Snapshot, copy_state, snapshot_of
from hvdgluon.tensors import optimizers
from hvdgluon.tensors import parameters as internals
from hvdgluon.trainers.replicas import copy_from_root
from hvdgluon.trainers.synchronous import sums
from hvdgluon.trainers.synchronous.trainer import Trainer
from hvdgluon.users_code import is_mentioned

_HOOKS = ("_allreduce_grads", "_update")
_NOT_THE_SCRIPT = ("hvdgluon.", "mxnet.gluon.parameter", "mxnet.gluon.trainer")


@dataclass
class _Gradients:
    are_read: bool
    """The script looks at them, so a step must leave the sum there."""
    hold_shares: bool = False
    """The last step has not."""


class _BeforeGrad(Hook):
    method = "grad"

    def __init__(self, parameter: gluon.Parameter, gradients: _Gradients) -> None:
        super().__init__(parameter)
        self._gradients = gradients

    def __call__(self, *args: Any, **options: Any) -> Any:
        found, gradients = self.call_original(*args, **options), self._gradients
        if not sys._getframe(1).f_globals["__name__"].startswith(_NOT_THE_SCRIPT):  # noqa: SLF001
            if gradients.hold_shares and not any(internals.freshness(self.owner)):
                raise UsageError(
                    "A library reads grad() after step() for the first time, and the sum has not "
                    "been kept. Call grad() of any parameter once before the loop."
                )
            gradients.are_read = True
        return found


class _BeforeListGrad(_BeforeGrad):
    method = "list_grad"


class StockCompatibleTrainer(Trainer):
    """Deferred shapes and MXNet's generators are left to Gluon, so a seed gives the stock run.

    Each rank keeps its own running statistics, and may clip its own gradient. Rank 0's weights are
    copied again at the first step, as the stock kvstore does.

    A step is ours until the script reaches into it: with `update()`, a subclass's hooks or the
    updaters. From then on we only sum, and Gluon's own code updates on each rank.
    """

    _equalize = staticmethod(copy_from_root)
    _keeps_stock_meaning = True

    def __init__(self, *args: Any, **options: Any) -> None:
        self._has_copied_again = self._gluon_updates = False
        super().__init__(*args, **options)
        own = [is_mentioned(r"\.(list_)?grad\b"), is_mentioned(r"\._updaters\b")]
        reads_gradients, reads_states = map(any, zip(*self._group.allgather(own), strict=True))
        self._gradients = _Gradients(reads_gradients)
        self._followed_from = 0
        for parameter in self.parameters:
            _BeforeGrad(parameter, self._gradients)
            _BeforeListGrad(parameter, self._gradients)
        self._group.followers.append(self)
        if reads_states and self._gluon_can_update:
            self._hand_over_states()

    def allreduce_grads(self) -> None:
        self._copy_again()
        self._allreduce_grads()

    def update(self, batch_size: Any, ignore_stale_grad: bool = False) -> None:
        """With the gradients as they are. It does not communicate."""
        if not self._gluon_can_update:
            super().update(batch_size, ignore_stale_grad)
            return
        self._hand_over_states()
        self._optimizer_state.note_first_use()
        total = batch_size * self._counting.ranks_in_total(self._group.size)
        self._optimizer.rescale_grad = self._scale / total
        self._update(ignore_stale_grad)
        self._context.note_update(True, total if isinstance(total, int) else 0)
        self._note_batch()

    def load_states(self, fname: str | os.PathLike, allow_pickle: bool = True) -> None:
        """Also reads the pickles of the stock trainers, as the script has always done."""
        super().load_states(fname, allow_pickle)

    def may_follow(self) -> bool:
        """Whether this rank's shard has ended, and another may still be a batch an epoch longer."""
        followed = self._stats.steps - self._followed_from
        is_idle = self._batches and not self._gluon_updates and not self._layouts.fresh()
        return bool(is_idle) and followed < self._batches

    @property
    def _gluon_can_update(self) -> bool:
        """Not with hvdgluon's own options, nor a sparse weight, which Gluon leaves to a store."""
        options = self._options
        has_own = options.accumulate > 1 or options.clip_norm or options.update_on_kvstore
        return not has_own and not self._contains_sparse_weight

    @property
    def _updaters(self) -> list[Any]:
        if not self._gluon_updates or self._optimizer_state.loaded is not None:
            states = self._snapshot()["states"]
            for updater, ctx in zip(self._gluons_updaters, self._contexts, strict=True):
                updater.states = copy_state(states, ctx)
                updater.states_synced = dict.fromkeys(states, True)
            if self._gluon_updates:
                self._optimizer_state.take_loaded()
        return self._gluons_updaters

    @_updaters.setter
    def _updaters(self, updaters: list[Any]) -> None:
        self._gluons_updaters = updaters

    def _hand_over_states(self) -> None:
        if not self._gluon_updates:
            _ = self._updaters
            optimizers.count_on_devices(self._optimizer, [c.device_id for c in self._contexts])
            self._gluon_updates, self._gradients.hold_shares = True, False

    def _take_step(self, sample_count: float, ignore_stale_grad: bool) -> None:
        self._copy_again()
        if self._gluon_can_update and any(map(self._is_overridden, _HOOKS)):
            self._hand_over_states()
        if self._gluon_updates:
            counts = dict(enumerate(self._group.allgather(sample_count, "step")))
            total = self._counting.total(counts, {})
            self._optimizer.rescale_grad = self._scale / total
            self._allreduce_grads()
            self._update(ignore_stale_grad)
            self._context.note_update(True, total)
            return
        # The first step shows whether a library reads them afterwards.
        keeps_sum = self._gradients.are_read or not self._batches
        self._step.keeps_sum = keeps_sum and self._gluon_can_update and self._group.size > 1
        super()._take_step(sample_count, ignore_stale_grad)
        self._gradients.hold_shares = not keeps_sum and self._group.size > 1
        self._followed_from = self._stats.steps

    def _allreduce_grads(self) -> None:
        super().allreduce_grads()
        self._gradients.hold_shares = False

    def _update(self, ignore_stale_grad: bool = False) -> None:
        self._hand_over_states()
        self._watch.restore_freshness()
        for index, known in sums.sums_among(self.parameters).items():
            sums.forget(self.parameters[index])
            if known.is_unused:
                internals.mark_fresh(self.parameters[index], everywhere=True)
        self._edits.is_paused = True
        try:
            gluon.Trainer._update(self, ignore_stale_grad)  # noqa: SLF001
        finally:
            self._edits.is_paused = False
        self._watch.forget()

    def _snapshot(self) -> Snapshot:
        if not self._gluon_updates or self._optimizer_state.loaded is not None:
            return super()._snapshot()
        states = copy_state(self._gluons_updaters[0].states, mx.cpu())
        return snapshot_of(self._optimizer, len(self.parameters), states)

    def _is_overridden(self, name: str) -> bool:
        return name in vars(self) or getattr(type(self), name) is not _OURS[name]

    def _copy_again(self) -> None:
        group = self._context.group
        if not self._has_copied_again and not group.open_joins:  # a joined rank could not follow
            copy_from_root(group, self._context.parameters, 0, self._call)
        self._has_copied_again = True


_OURS = {name: getattr(StockCompatibleTrainer, name) for name in _HOOKS}
