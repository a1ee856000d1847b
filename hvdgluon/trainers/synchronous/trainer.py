"""`Trainer`: a gluon.Trainer for any engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from mxnet.gluon import Parameter
from mxnet.optimizer import Optimizer

from hvdgluon.comm import background
from hvdgluon.comm.job import current_group
from hvdgluon.data.activity import note_cut_short
from hvdgluon.errors import UsageError
from hvdgluon.tensors.parameters import is_initialized
from hvdgluon.trainers.base import BaseTrainer
from hvdgluon.trainers.stats import Stats
from hvdgluon.trainers.synchronous.accumulator import Accumulator
from hvdgluon.trainers.synchronous.compression import parse_compression
from hvdgluon.trainers.synchronous.decision import Counting
from hvdgluon.trainers.synchronous.joining import follow_until_all_have_joined, leave_join
from hvdgluon.trainers.synchronous.layout_manager import LayoutManager
from hvdgluon.trainers.synchronous.options import Options, check_store
from hvdgluon.trainers.synchronous.state import SynchronousState
from hvdgluon.trainers.synchronous.step import Step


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
        self._layouts = LayoutManager(context, options, self._accumulator)
        parts = (context, self._layouts, self._accumulator, self._optimizer_state, self._counting)
        self._step = group.members[context.trainer_id] = Step(*parts)
        self._state = SynchronousState(*parts, self._noise)
        self._accumulator.set_grad_reqs()
        if all(map(is_initialized, parameters)):
            self._layouts.lay_out()

    @property
    def should_stop(self) -> bool:
        """True on all ranks from the same update on, once any of them has been sent SIGTERM."""
        return self._step.should_stop

    @property
    def stats(self) -> dict[str, Any]:
        """This rank's counters, once the last step is finished. Any rank may read them alone."""
        background.finish()
        return super().stats

    @property
    def optimizer(self) -> Optimizer:
        """Once the last step is finished: a skipped update takes its count back."""
        background.finish()
        return super().optimizer

    @property
    def learning_rate(self) -> float:
        if self._context.optimizer.lr_scheduler is not None:
            background.finish()
        return super().learning_rate

    def allreduce_grads(self) -> None:
        """Leave the global gradient sum in every rank's `grad()`. Call `update` next."""
        if self._accumulator.length > 1:
            raise UsageError(
                "With accumulate, most steps have no global gradient to show. Use clip_norm, or "
                "leave accumulate out and set grad_req='add' yourself."
            )
        self._step.run("allreduce_grads")

    def flush(self) -> None:
        """Apply an accumulation window that is not full, at its true weight."""
        self._step.run("flush", self._accumulator.ignore_stale_grad)
        note_cut_short(self._is_cut_short())

    @contextmanager
    def join(self) -> Iterator[None]:
        """Put it around a loop in which the ranks may have different numbers of batches.

        A rank that has finished goes on applying the others' updates, so all leave with the same
        weights. All ranks enter it together.
        """
        context, batches_before = self._context, self._noise.batches
        context.group.open_joins += 1
        try:
            yield
        finally:
            context.group.open_joins -= 1
        self._step.should_stop |= follow_until_all_have_joined(context)
        batches = self._noise.batches - batches_before
        self._noise.batches = batches_before + leave_join(
            context, self._optimizer_state, self._accumulator, self._counting, batches
        )

    def _take_step(self, sample_count: float, ignore_stale_grad: bool) -> None:
        background.finish()
        self._accumulator.ignore_stale_grad = ignore_stale_grad
        self._layouts.refresh()
        if self._accumulator.add(sample_count):
            try:
                self._step.run("step", ignore_stale_grad)
            except Exception:
                self._accumulator.take_back(sample_count)  # the caller may mend things and retry
                raise

    def _is_cut_short(self) -> bool:
        return self.should_stop or self._accumulator.batches > 0

    def _check_parameters(self, parameters: list[Parameter]) -> None:
        super()._check_parameters(parameters)
        self._options.check_fit(parameters)
