"""What happens to one learner's gradients, weights and settings between its updates."""

from collections.abc import Iterator, Mapping
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import autograd
from mxnet.ndarray import NDArray

import hvdgluon as hg
from hvdgluon.comm.job import current_group
from hvdgluon.optim.settings import current_rate, hyperparameters
from hvdgluon.stock import StockCompatibleTrainer
from hvdgluon.tensors import learners
from hvdgluon.tensors.learners import Learner, weights_of
from hvdgluon.tensors.optimizers import is_distributed
from hvdgluon.tools.measure.check.digests import gradient_sketches, weight_digests
from hvdgluon.tools.measure.connection import Message
from hvdgluon.tools.measure.script import sources
from hvdgluon.trainers.base import BaseTrainer, check_sample_count


class LearnerLog:
    """If it `holds_weights`, it puts the initial weights back before each forward pass.

    All gradients are then taken at one point, so those of two runs can be compared. The updates
    still take place, and show whether the ranks stay equal.
    """

    def __init__(self, learner: Learner, holds_weights: bool) -> None:
        self.learner = learner
        self.rate_set_at: str | None = None
        self.is_summed = False
        """The script has called allreduce_grads() for this update."""
        self._holds_weights = holds_weights
        self._built = sources.place()
        self._initial: list[tuple[list[NDArray], NDArray]] | None = None
        self._has_updated = False
        self._settled: list[int] | None = None
        self._after: tuple[list[int], float] = [], 0
        self._growth = 1.0
        """Of the weights, by what the script has done to them after the last update."""
        self._own: list[list[float]] = []
        self._final: list[list[float]] = []
        self._count = 0.0
        self._sent: dict[str, Any] | None = None

    def keep_initial_weights(self) -> None:
        if self._holds_weights:
            mx.nd.waitall()
            with autograd.pause():
                arrays = (weight.values for weight in weights_of(self.learner))
                self._initial = [(values, values[0].copy()) for values in arrays if values]

    def before_pass(self) -> None:
        if self._has_updated:
            self._has_updated = False
            self._settled = weight_digests(weights_of(self.learner))
            is_changed = self._settled != self._after[0] and self._after[1]
            self._growth = self._size_of_weights() / self._after[1] if is_changed else 1
            for values, initial in self._initial or () if self._is_synchronous else ():
                for array in values:
                    initial.copyto(array)

    def after_backward(self) -> None:
        self._own = gradient_sketches(weights_of(self.learner))

    def before_step(self, count: Any) -> Message | None:
        """Before the first update, it returns what the learner starts with."""
        is_first, weights = self._sent is None and not self._count, weights_of(self.learner)
        self._final = gradient_sketches(weights, 1 if self.is_summed else None)
        self._count += 1 / self._own_scale() if count is None else check_sample_count(count)
        if not is_first:
            return None
        self.keep_initial_weights()
        return {
            "built": self._built,
            "call": sources.place(),
            "is_module": count is None,
            "optimizer": type(learners.optimizer_of(self.learner)).__name__,
            "names": [weight.name for weight in weights],
            "shapes": [weight.shape for weight in weights],
            "weights": weight_digests(weights),
        }

    def end_update(self, multipliers: Mapping[Any, dict[str, str]]) -> Message:
        learner, optimizer = self.learner, learners.optimizer_of(self.learner)
        weights, is_ours = weights_of(learner), isinstance(learner, BaseTrainer)
        in_store = not is_ours and learners.updates_in_store(learner)
        on_servers = in_store and bool(learners.distributed_store(learner))
        after = weight_digests(weights)
        self._after = after, self._size_of_weights() if _convention(learner) == "local" else 0
        report = {
            "update": optimizer.num_update,
            "convention": _convention(learner),
            "count": self._count,
            "scale": self._own_scale() if isinstance(learner, mx.gluon.Trainer) else 1,
            "rate": current_rate(optimizer),
            "own": self._own,
            # What the optimizer got. A share has yet to be summed over the ranks.
            "gradient": self._final if is_ours or in_store else gradient_sketches(weights, 1),
            "is_share": on_servers or (is_ours and not self.is_summed),
            "rescale": None if is_ours else float(optimizer.rescale_grad),
            "was_summed": self.is_summed,
            "settled": self._settled,
            "growth": self._growth,
            "weights": after,
            "on_stock_servers": on_servers,
            "ignored": list(self._ignored(multipliers)) if on_servers else [],
            "waits_for_all": self._is_synchronous and not _lets_ranks_end_early(learner),
        }
        self._sent = self._sent or self._settings()
        self._count, self._has_updated, self.is_summed, self._settled = 0.0, True, False, None
        return report

    @property
    def _is_synchronous(self) -> bool:
        return _convention(self.learner) != "asynchronous"

    def _size_of_weights(self) -> float:
        arrays = (array for weight in weights_of(self.learner) for array in weight.values[:1])
        return sum(float(np.abs(array.asnumpy()).sum(dtype=np.float64)) for array in arrays)

    def _own_scale(self) -> float:
        return float(learners.own_scale(self.learner))

    def _settings(self) -> dict[str, Any]:
        optimizer = learners.optimizer_of(self.learner)
        return hyperparameters(optimizer) | {"the learning rate": optimizer.lr}

    def _ignored(self, multipliers: Mapping[Any, dict[str, str]]) -> Iterator[dict[str, Any]]:
        """Stock servers get one copy of the optimizer, at the first step, without parameters."""
        current = self._settings()
        for name, sent in (self._sent or current).items():
            if current.get(name, sent) != sent:
                at = name == "the learning rate" and self.rate_set_at
                what = f"the change of {name} from {_shown(sent)} to {_shown(current[name])}"
                yield {"at": at or self._built["at"], "setting": name, "what": what}
        for weight in weights_of(self.learner):
            if weight.parameter and weight.gradients:
                for name, at in multipliers.get(weight.parameter, {}).items():
                    value = getattr(weight.parameter, name)
                    if value != 1 and (name == "lr_mult" or current["wd"]):
                        what = f"{name} = {value:g} of {weight.name}"
                        yield {"at": at, "setting": name, "what": what}


def _convention(learner: Learner) -> str:
    """What it divides by: a rank's "own" count, or the "total". Other learners do not sum."""
    store = learners.distributed_store(learner)
    if isinstance(learner, hg.AsyncTrainer | hg.ElasticTrainer) or (
        store and "async" in store.type
    ):
        return "asynchronous"
    if isinstance(learner, hg.KVStoreTrainer) or store:
        return "total"
    if isinstance(learner, hg.Trainer) or learners.is_stock_horovod(learner):
        return "own"
    if is_distributed(learners.given_optimizer(learner)):
        return "wrapped" if isinstance(learner, mx.gluon.Trainer) else "own"
    return "local"


def _lets_ranks_end_early(learner: Learner) -> bool:
    return isinstance(learner, StockCompatibleTrainer) or (
        isinstance(learner, hg.Trainer) and current_group().open_joins > 0
    )


def _shown(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
