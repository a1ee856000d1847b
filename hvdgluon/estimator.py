"""Handlers for Gluon's `Estimator` that act on all ranks together, and an `Estimator` with them."""

import logging
import weakref
from typing import Any

from mxnet.gluon.contrib import estimator as stock
from mxnet.metric import CompositeEvalMetric

from hvdgluon.checkpoints.api import Target, load_checkpoint, save_checkpoint
from hvdgluon.comm.job import current_job
from hvdgluon.comm.stopping import stop_is_requested
from hvdgluon.data.batching import whole_number
from hvdgluon.data.metrics import Merge, gather_batch, reduce_metric
from hvdgluon.errors import UsageError
from hvdgluon.tensors.metrics import is_per_batch
from hvdgluon.trainers.base import BaseTrainer
from hvdgluon.trainers.synchronous.conventions import KVStoreTrainer

__all__ = ["CheckpointHandler", "EarlyStoppingHandler", "Estimator", "MetricHandler"]

_STATE_FORMAT = 1
_EARLY_STOPPING_STATE = ("best", "wait", "current_epoch", "stopped_epoch", "stop_training")
_reduced: weakref.WeakSet[Any] = weakref.WeakSet()
"""The metrics that hold all ranks' counts already."""


class _AlreadyFinishedError(UsageError):
    """Gluon's `fit` trains on a batch before it asks any handler whether to stop."""


class _ValidationStoppedError(Exception):
    """Gluon's `evaluate` has no other way out of its loop."""


class _StopValidation(stock.BatchBegin):
    def batch_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        if stop_is_requested() or _should_stop(estimator):
            raise _ValidationStoppedError


class _FlushHandler(stock.EpochEnd):
    """Applies an epoch's last short window. After a stop, the window goes into the checkpoint."""

    priority = -1500  # Before metrics and validation.

    def epoch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> bool:
        _flush(estimator)
        return False


class _StopHandler(stock.BatchEnd, stock.EpochEnd):
    """Ends `fit` on all ranks at the step at which the trainer is told to stop."""

    def batch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> bool:
        return _should_stop(estimator)

    def epoch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> bool:
        return _should_stop(estimator)


class MetricHandler(stock.MetricHandler, stock.EpochEnd):
    """Gluon's, but at the end of an epoch each metric takes all ranks' counts.

    A metric that averages a score of each batch gets the global batches. `merge` serves the metrics
    that `reduce_metric` has no rule for.
    """

    def __init__(self, metrics: Any, priority: float = -1000, *, merge: Merge | None = None):
        super().__init__(metrics, priority)
        self._merge = merge
        self._per_batch = [m for m in self.metrics if is_per_batch(m) and current_job().size > 1]
        self._own = stock.MetricHandler([m for m in self.metrics if m not in self._per_batch])

    def epoch_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        super().epoch_begin(estimator, *args, **kwargs)
        _reduced.difference_update(self.metrics)

    def batch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        self._own.batch_end(estimator, *args, **kwargs)
        if self._per_batch:
            parts = zip(kwargs["label"], kwargs["pred"], strict=True)  # one for each context
            self._update_per_batch(estimator, [array for pair in parts for array in pair])

    def epoch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> bool:
        while self._per_batch and self._update_per_batch(estimator, None):
            pass  # other ranks have had more batches
        total = reduce_metric(CompositeEvalMetric(self._own.metrics), self._merge)
        # In place, because the other handlers hold these objects.
        for metric, reduced in zip(self._own.metrics, total.metrics, strict=True):
            vars(metric).update(vars(reduced))
        _reduced.update(self.metrics)
        return False

    def _update_per_batch(self, estimator: Any, arrays: list[Any] | None) -> bool:
        if whole := gather_batch(arrays, getattr(estimator, "batch_axis", 0)):
            for metric in self._per_batch:
                metric.update(whole[::2], whole[1::2])
        return bool(whole)


class EarlyStoppingHandler(stock.EarlyStoppingHandler, _StopHandler):
    """Gluon's, but it judges all ranks' value of `monitor`, and obeys `trainer.should_stop`."""

    monitor: Any

    def __init__(self, monitor: Any, *args: Any, merge: Merge | None = None, **kwargs: Any):
        super().__init__(monitor, *args, **kwargs)
        self._merge = merge

    def train_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        super().train_begin(estimator, *args, **kwargs)
        if self not in _handlers_of(estimator):
            _handlers_of(estimator).append(self)

    def epoch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> bool:
        own: Any = self.monitor
        if own not in _reduced:
            self.monitor = reduce_metric(CompositeEvalMetric([own]), self._merge).metrics[0]
        try:
            return _should_stop(estimator) or super().epoch_end(estimator, *args, **kwargs)
        finally:
            self.monitor = own

    def train_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        super().train_end(estimator, *args, **kwargs)
        _handlers_of(estimator).clear()


class CheckpointHandler(stock.TrainBegin, stock.EpochBegin, stock.BatchEnd, stock.EpochEnd):
    """Saves with `save_checkpoint`, and resumes from `target` if it holds a checkpoint.

    `fit`'s `epochs` or `batches` then count from the start of the first run. It also saves when
    training ends, and when `trainer.should_stop` is set, which ends it.

    Args:
        target, keep: as for `save_checkpoint`.
        loader: the training loader. `fit` does not show it to its handlers.
        epoch_period, batch_period: save once in this many epochs, and in this many batches.
    """

    priority = 1000  # After validation and early stopping, and before logging.

    def __init__(
        self,
        target: Target,
        loader: Any,
        *,
        epoch_period: int | None = 1,
        batch_period: int | None = None,
        keep: int = 3,
    ) -> None:
        if not hasattr(loader, "load_state_dict"):
            raise UsageError(
                f"A {type(loader).__name__} cannot tell its position. Pass CheckpointHandler the "
                "hvdgluon.DataLoader that fit() trains on."
            )
        for name, period in (("epoch_period", epoch_period), ("batch_period", batch_period)):
            if period is not None:
                whole_number(name, period, 1)
        self._target, self._loader, self._keep = target, loader, whole_number("keep", keep, 1)
        self._epoch_period, self._batch_period = epoch_period, batch_period
        self._epochs = self._batches = 0

    def train_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        self._epochs = self._batches = 0
        try:
            state = load_checkpoint(self._target, estimator.net, estimator.trainer, self._loader)
        except FileNotFoundError:
            return
        if not isinstance(state, dict) or state.get("estimator") != _STATE_FORMAT:
            raise UsageError(
                f"The checkpoint was not saved by a CheckpointHandler of format {_STATE_FORMAT}. "
                "Read it with load_checkpoint, and give the handler a target of its own."
            )
        self._epochs, self._batches = state["epochs"], state["batches"]
        for handler in _early_stoppers(estimator):
            for name, value in state["early_stopping"].get(handler.monitor.name, {}).items():
                setattr(handler, name, value)
        done = f"{self._epochs} epochs and {self._batches} batches in all"
        if self._is_finished(estimator):
            raise _AlreadyFinishedError(
                f"The checkpoint's run is finished, after {done}. To train on, raise epochs or "
                "batches, and leave out an early stopping that has ended it."
            )
        estimator.logger.info("Resumed after %s.", done)

    def epoch_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        self._position, self._is_cut_short = self._loader.state_dict(), False
        for handler in _handlers_of(estimator):
            if isinstance(handler, stock.LoggingHandler | stock.ValidationHandler):
                handler.current_epoch = self._epochs
            if isinstance(handler, stock.ValidationHandler):
                handler.current_batch = self._batches

    def batch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> bool:
        self._batches += 1
        self._position = self._loader.state_dict()
        if _has_reached(self._batches, estimator.max_batch):
            _flush(estimator)
        self._is_cut_short = is_last = _should_stop(estimator) or self._is_finished(estimator)
        if is_last or _is_due(self._batches, self._batch_period):
            self._save(estimator)
        return is_last

    def epoch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> bool:
        if self._is_cut_short:  # batch_end has saved, inside the epoch.
            return True
        if _should_stop(estimator):  # in validation, so the resumed run ends this epoch again
            self._loader.load_state_dict(self._position)
            self._save(estimator)
            return True
        if hasattr(estimator.trainer, "join"):
            # A rank may have had one batch less. The call also tells of a SIGTERM since the last.
            self._batches = max(current_job().allgather(self._batches))
        _flush(estimator)
        self._epochs += 1
        is_last = self._is_finished(estimator) or _should_stop(estimator)
        if is_last or _is_due(self._epochs, self._epoch_period):
            self._save(estimator)
        return is_last

    def _is_finished(self, estimator: Any) -> bool:
        return (
            _has_reached(self._epochs, estimator.max_epoch)
            or _has_reached(self._batches, estimator.max_batch)
            or any(handler.stop_training for handler in _early_stoppers(estimator))
        )

    def _save(self, estimator: Any) -> None:
        state = {
            "estimator": _STATE_FORMAT,
            "epochs": self._epochs,
            "batches": self._batches,
            "early_stopping": {
                each.monitor.name: {name: getattr(each, name) for name in _EARLY_STOPPING_STATE}
                for each in _early_stoppers(estimator)
            },
        }
        net, trainer = estimator.net, estimator.trainer
        save_checkpoint(self._target, net, trainer, self._loader, state, keep=self._keep)


class Estimator(stock.Estimator):
    """Gluon's, with all ranks' metrics, a log on rank 0 alone, and a stop on `should_stop`.

    `context` defaults to the job's. All ranks call `fit` and `evaluate` together.
    """

    def __init__(
        self,
        net: Any,
        loss: Any,
        train_metrics: Any = None,
        val_metrics: Any = None,
        initializer: Any = None,
        trainer: Any = None,
        context: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if not isinstance(trainer, BaseTrainer) or isinstance(trainer, KVStoreTrainer):
            raise UsageError(
                "Pass Estimator trainer=hvdgluon.Trainer(net.collect_params(), ...). With Gluon's "
                "trainer, each rank would train a model of its own. KVStoreTrainer needs the total "
                "batch, and fit() passes this rank's."
            )
        job = current_job()
        context = context or job.ctx
        super().__init__(
            net, loss, train_metrics, val_metrics, initializer, trainer, context, *args, **kwargs
        )
        if job.rank > 0:
            self.logger.setLevel(logging.WARNING)

    def evaluate(self, val_data: Any, batch_axis: int = 0, event_handlers: Any = None) -> None:
        handlers = _with_default(_listed(event_handlers), MetricHandler(self.val_metrics))
        is_in_fit = bool(_handlers_of(self))
        try:
            super().evaluate(val_data, batch_axis, handlers + [_StopValidation()] * is_in_fit)
        except _ValidationStoppedError:
            for handler in handlers:  # the other ranks may have got to the end
                if isinstance(handler, stock.MetricHandler) and isinstance(handler, stock.EpochEnd):
                    handler.epoch_end(self)

    def fit(
        self,
        train_data: Any,
        val_data: Any = None,
        epochs: int | None = None,
        event_handlers: Any = None,
        batches: int | None = None,
        batch_axis: int = 0,
    ) -> None:
        handlers = _with_default(_listed(event_handlers), MetricHandler(self.train_metrics))
        handlers = _with_default(handlers, stock.LoggingHandler(metrics=self.train_metrics))
        if val_data is not None:  # Gluon would leave it out on a rank that has no batch of it.
            handlers = _with_default(handlers, stock.ValidationHandler(val_data, self.evaluate))
        handlers += [_FlushHandler(), _StopHandler()]
        _handlers_of(self)[:] = handlers
        try:
            super().fit(train_data, val_data, epochs, handlers, batches, batch_axis)
        except _AlreadyFinishedError as finished:
            self.logger.info("%s", finished)
        finally:
            _handlers_of(self).clear()


_REPLACED = (
    (stock.CheckpointHandler, CheckpointHandler, "has all ranks write and delete the same files"),
    (stock.EarlyStoppingHandler, EarlyStoppingHandler, "can stop one rank and not the others"),
    (stock.MetricHandler, MetricHandler, "counts only one rank's samples"),
)


def _listed(handlers: Any) -> list[Any]:
    """A new list, as Gluon adds to the one that it gets."""
    listed = list(handlers) if isinstance(handlers, list | tuple) else [handlers]
    for theirs, ours, fault in _REPLACED:
        # A subclass may well have mended the fault.
        if any(type(handler) is theirs for handler in listed):
            raise UsageError(
                f"Gluon's {theirs.__name__} {fault}. Use hvdgluon.estimator.{ours.__name__}."
            )
    return [handler for handler in listed if handler is not None]


def _with_default(handlers: list[Any], default: Any) -> list[Any]:
    kind = stock.MetricHandler if isinstance(default, MetricHandler) else type(default)
    return handlers if any(isinstance(each, kind) for each in handlers) else [*handlers, default]


def _handlers_of(estimator: Any) -> list[Any]:
    """Those of the running `fit` that are known. Gluon does not show handlers to each other."""
    return vars(estimator).setdefault("_hvdgluon_handlers", [])


def _early_stoppers(estimator: Any) -> list[EarlyStoppingHandler]:
    return [each for each in _handlers_of(estimator) if isinstance(each, EarlyStoppingHandler)]


def _should_stop(estimator: Any) -> bool:
    return getattr(estimator.trainer, "should_stop", False)


def _flush(estimator: Any) -> None:
    if getattr(estimator.trainer, "has_open_window", False) and not _should_stop(estimator):
        estimator.trainer.flush()


def _has_reached(count: int, limit: int | None) -> bool:
    return bool(limit and count >= limit)


def _is_due(count: int, period: int | None) -> bool:
    return period is not None and count % period == 0
