"""`Trainer`: a gluon.Trainer for any engine."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from mxnet.gluon import Parameter
from mxnet.optimizer import Optimizer

from hvdgluon.comm import background
from hvdgluon.comm.job import current_group
from hvdgluon.errors import UsageError
from hvdgluon.optim.state import Snapshot, snapshot_of
from hvdgluon.tensors.edits import EditLog
from hvdgluon.tensors.parameters import is_initialized
from hvdgluon.tensors.passes import ParameterWatch
from hvdgluon.tensors.randomness import seed_mxnet_for
from hvdgluon.trainers.base import BaseTrainer, stored_trainer
from hvdgluon.trainers.batch_norm.hooks import SharedStatistic
from hvdgluon.trainers.statistics import mean_over_ranks
from hvdgluon.trainers.stats import Stats
from hvdgluon.trainers.synchronous.accumulator import (
    Accumulator,
    set_users_grad_req,
    users_grad_req,
)
from hvdgluon.trainers.synchronous.compression import parse_compression
from hvdgluon.trainers.synchronous.decision import Counting
from hvdgluon.trainers.synchronous.joining import follow_until_all_have_joined, leave_join
from hvdgluon.trainers.synchronous.layout_manager import LayoutManager
from hvdgluon.trainers.synchronous.options import Options, check_store
from hvdgluon.trainers.synchronous.step import Step
from hvdgluon.trainers.synchronous.window import gather_window, load_window


class Trainer(BaseTrainer):
    """Takes the steps of one process on the global batch, on any engine.

    All ranks build it together, which gives them rank 0's weights. They also call `step`,
    `allreduce_grads`, `update` and `flush` together. A step divides the sum of all ranks'
    gradients by the sum of their counts.

    Args:
        params, optimizer, optimizer_params: as for gluon.Trainer.
        kvstore: any synchronous store or its name. The launcher decides the engine all the same.
        compression_params: gluon.Trainer's name for `compression`.
        update_on_kvstore: run the optimizer on the parameter servers. By default the workers do.
        accumulate: update, and communicate, once in this many calls of `step`.
        clip_norm: scale the global mean gradient down to at most this norm.
        compression: "fp16", "powersgd" or "2bit", or a dict with that "type" and its settings.
        shared_memory: whether ranks on one host meet in shared memory. By default they do.
        check_drift: compare the ranks' weights once in this many updates, and raise if they differ.
    """

    _call = "Trainer"
    _is_synchronous = True
    _counting = Counting()

    def __init__(
        self,
        params: Any,
        optimizer: str | Optimizer,
        optimizer_params: dict[str, Any] | None = None,
        kvstore: Any = "device",
        compression_params: dict[str, Any] | None = None,
        update_on_kvstore: bool | None = None,
        *,
        accumulate: int = 1,
        clip_norm: float | None = None,
        compression: Any = None,
        shared_memory: bool | None = None,
        check_drift: int | None = None,
    ) -> None:
        check_store(kvstore, type(self).__name__)
        if compression_params and compression is not None:
            raise UsageError("Pass compression or compression_params, not both.")
        compression = parse_compression(compression_params or compression)
        self._options = options = Options(
            accumulate, clip_norm, compression, shared_memory, bool(update_on_kvstore), check_drift
        )
        group = current_group()
        if options.update_on_kvstore:
            group.backend.servers("update_on_kvstore=True")
        common = {"what step() takes": type(self._counting).__name__, **asdict(options)}
        super().__init__(params, optimizer, optimizer_params, group, Stats(), common)

        context, parameters = self._context, self._context.parameters
        self._accumulator = Accumulator(parameters, accumulate)
        self._edits = EditLog(watches_gradients=not self._keeps_stock_meaning)
        self._layouts = layouts = LayoutManager(
            context, options, self._accumulator, self._rest_of_net
        )
        parts = (layouts, self._accumulator, self._optimizer_state, self._counting, self._edits)
        self._step = group.members[context.trainer_id] = Step(context, *parts)
        self._accumulator.set_grad_reqs()
        self._whole_net = [*parameters, *self._rest_of_net]
        edits = self._edits if group.size > 1 else None
        self._watch = ParameterWatch(
            layouts.watched, set(layouts.statistic_indices), accumulate > 1, edits
        )
        weakref.finalize(self, self._watch.close).atexit = False
        if all(map(is_initialized, parameters)):
            layouts.lay_out()

    @property
    def should_stop(self) -> bool:
        """True on all ranks from the same call on, once any of them has been sent SIGTERM."""
        return self._group.should_stop

    @property
    def stats(self) -> dict[str, Any]:
        """This rank's counters, once the last step is finished. Any rank may read them alone."""
        background.finish()
        return super().stats

    @property
    def optimizer(self) -> Optimizer:
        """Once the last step is finished: a skipped update takes its count back."""
        background.finish(super().optimizer)
        return super().optimizer

    @property
    def _amp_loss_scaler(self) -> Any:
        """amp.init_trainer sets it. Its next scale depends on the last step."""
        background.finish(super().optimizer)
        return self._scaler

    @_amp_loss_scaler.setter
    def _amp_loss_scaler(self, scaler: Any) -> None:
        self._scaler = scaler

    @property
    def learning_rate(self) -> float:
        if self._context.optimizer.lr_scheduler is not None:
            background.finish(self._context.optimizer)
        return super().learning_rate

    def allreduce_grads(self) -> None:
        """Leave the global gradient sum in every rank's `grad()`. Call `update` next."""
        if self._accumulator.length > 1:
            raise UsageError(
                "With accumulate, most steps have no global gradient to show. Use clip_norm, or "
                "leave accumulate out and set grad_req='add' yourself."
            )
        self._run("allreduce_grads")

    def flush(self) -> None:
        """Apply an accumulation window that is not full, at its true weight."""
        self._run("flush", self._accumulator.ignore_stale_grad)
        self._watch.gradients.clear()

    @contextmanager
    def join(self) -> Iterator[None]:
        """Put it around a loop in which the ranks may have different numbers of batches.

        A rank that has finished goes on applying the others' updates, so all leave with the same
        weights. All ranks enter it together.
        """
        context, batches_before = self._context, self._batches
        context.group.open_joins += 1
        try:
            yield
        finally:
            context.group.open_joins -= 1
        self._watch.restore_freshness()
        follow_until_all_have_joined(context)
        own = self._batches - batches_before
        most = leave_join(context, self._optimizer_state, self._accumulator, self._counting, own)
        if most and not self._batches:
            seed_mxnet_for(self._seed_rank)
        self._batches = batches_before + most

    @property
    def has_open_window(self) -> bool:
        return self._accumulator.batches > 0

    def used_until(self) -> float:
        return max(super().used_until(), self._watch.added_at())

    def state_dict(self, until: float | None = None) -> dict[str, Any]:
        context, layouts, watch, call = self._context, self._layouts, self._watch, "save_checkpoint"
        self._group.finish_queued_work()
        layouts.refresh()
        if layouts.keeps_replicas_equal:
            layouts.compare_weights(call)
        window = gather_window(context, self._accumulator, watch, self._counting, until is None)
        if self.has_open_window and not any(self._group.allgather(watch.is_in_batch, call)):
            # This run then goes on as a resumed one would, so the two agree to the last bit.
            load_window(context, self._accumulator, self._counting, window)
        in_order = [self.parameters[index] for index in context.order]
        multipliers = [(parameter.lr_mult, parameter.wd_mult) for parameter in in_order]
        trainer = stored_trainer(multipliers, list(map(users_grad_req, in_order))) | {
            "batches": self._batches,
            "window": window,
            "ignore_stale_grad": self._accumulator.ignore_stale_grad,
            "compression": layouts.gather_residuals(call),
        }
        state = {"trainer": trainer, "optimizer": None, "weights": self._statistics_at(until, call)}

        def add_optimizer() -> None:
            state["optimizer"] = self._optimizer_state.state_dict(self._snapshot())

        self._group.on_root(add_optimizer, call)
        return state

    def check_state_dict(self, state: dict[str, Any]) -> None:
        super().check_state_dict(state)
        window = state["trainer"]["window"]
        if window and window["batches"] and window["length"] != self._accumulator.length:
            raise UsageError(
                f"The checkpoint was saved {window['batches']} batches into an accumulation "
                f"window. Build the trainer with accumulate={window['length']}, as it was then."
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved, layouts = state["trainer"], self._layouts
        self._watch.restore_freshness()
        self._watch.forget()
        self._accumulator.reset()
        super().load_state_dict(state)
        self._accumulator.ignore_stale_grad = saved["ignore_stale_grad"]
        layouts.refresh()
        load_window(self._context, self._accumulator, self._counting, saved["window"])
        layouts.import_residuals(saved["compression"])
        layouts.statistics.restart("load_checkpoint")

    def _take_step(self, sample_count: float, ignore_stale_grad: bool) -> None:
        background.finish(self._context.optimizer)
        self._watch.restore_freshness()
        self._accumulator.ignore_stale_grad = ignore_stale_grad
        self._layouts.refresh()
        self._edits.is_paused = True
        is_full = self._accumulator.add(sample_count)
        self._edits.is_paused = False
        if is_full:
            try:
                self._run("step", ignore_stale_grad)
            except Exception:
                self._accumulator.take_back(sample_count)  # the caller may mend things and retry
                raise
        elif self._group.operator_sums.is_used and any(map(SharedStatistic.of, self._whole_net)):
            self._group.operator_sums.end_batch()
        self._watch.forget()

    def _run(self, call: str, ignore_stale_grad: bool = False) -> None:
        self._watch.restore_freshness()
        self._edits.is_paused = True
        try:
            self._step.run(call, ignore_stale_grad)
        finally:
            self._edits.restart()

    def _snapshot(self) -> Snapshot:
        background.finish()
        if (loaded := self._optimizer_state.loaded) is None:
            return self._layouts.snapshot()
        return snapshot_of(self._context.optimizer, len(self.parameters), loaded)

    def _statistics_at(self, until: float | None, call: str) -> dict[Parameter, Any]:
        if until is None:
            return {}
        means = mean_over_ranks(self._group, self._watch.statistics_at(until), call)
        return {self._layouts.watched[index]: values for index, values in means.items()}

    def _resume_grad_req(self, parameter: Parameter, grad_req: str | None) -> None:
        if grad_req or parameter.grad_req == "null":
            set_users_grad_req(parameter, grad_req or "write")

    def _check_parameters(self, parameters: list[Parameter]) -> None:
        super()._check_parameters(parameters)
        self._options.check_fit(parameters)
