"""What happens to one trainer's gradients, weights and settings between its updates."""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.ndarray import NDArray

import hvdgluon as hg
from hvdgluon.optim.settings import current_rate, hyperparameters
from hvdgluon.stock import StockCompatibleTrainer
from hvdgluon.tensors import watching
from hvdgluon.tensors.optimizers import is_distributed
from hvdgluon.tensors.parameters import is_initialized, storage_types
from hvdgluon.tools.measure.check.loss_terms import Terms
from hvdgluon.tools.measure.script import sources
from hvdgluon.trainers.base import check_sample_count
from hvdgluon.trainers.statistics import is_statistic

_HOROVOD_MODULES = ("horovod.mxnet", "hvdgluon.horovod")


@dataclass(frozen=True)
class Pass:
    """One loss that backward has differentiated."""

    ctx: mx.Context
    terms: Terms
    value: float

    @staticmethod
    def of(head: NDArray, terms: Terms, head_gradient: NDArray | None) -> "Pass":
        values = head.asnumpy().astype(np.float64)
        if head_gradient is not None:
            weights = head_gradient.asnumpy()
            terms = replace(terms.scaled(float(np.abs(weights).mean()), divides=False), hidden=True)
            values = values * weights
        return Pass(head.ctx, terms, float(values.sum()))


def digest(values: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(values).data)


def weight_digests(parameters: Iterable[gluon.Parameter]) -> list[tuple[str, int]]:
    mx.nd.waitall()  # a running oneDNN operator may be rearranging a weight in place
    return [
        (parameter.name, digest(parameter.list_data()[0].asnumpy()))
        for parameter in parameters
        if is_initialized(parameter) and storage_types(parameter)[0] == "default"
        if watching.is_learnable(parameter) and not is_statistic(parameter)
    ]


class TrainerLog:
    def __init__(self, trainer: gluon.Trainer) -> None:
        self.rate_set_at: str | None = None
        self.is_at_first_update = True
        self._trainer = trainer
        self._built = sources.place_of_call("Trainer")
        self._passes: list[Pass] = []
        self._count = 0.0
        self._edit = 1.0
        """The factor by which the script has changed the gradients by hand."""
        self._size_left = 0.0
        self._sent: dict[str, Any] | None = None

    def gradient_size(self) -> float:
        parameters = (p for p in self._trained() if is_initialized(p))
        gradients = (gradient.asnumpy() for p in parameters for gradient in p.list_grad())
        return sum(float(np.abs(gradient).sum(dtype=np.float64)) for gradient in gradients)

    def note_backward(self, passes: list[Pass], size_before: float) -> None:
        self._size_left = self.gradient_size()
        if self._size_left == size_before:
            return  # it belongs to another trainer
        if not any(parameter.grad_req == "add" for parameter in self._trained()):
            written = {done.ctx for done in passes}
            self._passes = [earlier for earlier in self._passes if earlier.ctx not in written]
        self._passes += passes

    @contextmanager
    def summing(self) -> Iterator[None]:
        self._note_edit()
        yield
        self._size_left = self.gradient_size()

    def begin_step(self, count: Any, last_passes: list[Pass]) -> None:
        self._note_edit()
        self._count += check_sample_count(count)
        self._passes = self._passes or last_passes  # a gradient may repeat the one before exactly

    def start(self) -> dict[str, Any]:
        """Before the first update."""
        self.is_at_first_update = False
        trainer = self._trainer
        copies_later = isinstance(trainer, StockCompatibleTrainer) or not (
            isinstance(trainer, hg.Trainer) or watching.is_stock_horovod(trainer)
        )
        return {
            "built": self._built,
            "call": sources.place_of_call(".step", ".update"),
            "names": _names_of_rank_and_size(),
            "optimizer": type(trainer.optimizer).__name__,
            "weights": [] if copies_later else weight_digests(watching.parameters_of(trainer)),
        }

    def end_update(self, multipliers: Mapping[Any, dict[str, str]]) -> dict[str, Any]:
        trainer, passes = self._trainer, self._passes
        on_stock_servers = watching.updates_on_servers(trainer)
        report = {
            "convention": _convention(trainer),
            "count": self._count,
            "scale": float(watching.scale_of_the_mean(trainer)),
            "rate": current_rate(trainer.optimizer),
            "edit": self._edit,
            "weight": sum(done.terms.weight for done in passes),
            "terms": sum(done.terms.count for done in passes),
            "loss": sum(done.value for done in passes),
            "averaged": any(done.terms.averaged for done in passes),
            "hidden": any(done.terms.hidden for done in passes),
            "weights": weight_digests(watching.parameters_of(trainer)),
            "rate_set_at": self.rate_set_at,
            "on_stock_servers": on_stock_servers,
            "ignored": list(self._ignored(multipliers)) if on_stock_servers else [],
        }
        self._passes, self._count, self._edit = [], 0.0, 1.0
        return report

    def _trained(self) -> list[gluon.Parameter]:
        return [p for p in watching.parameters_of(self._trainer) if p.grad_req != "null"]

    def _note_edit(self) -> None:
        size = self.gradient_size()
        if self._size_left and math.isfinite(size / self._size_left):
            self._edit *= size / self._size_left
        self._size_left = 0.0

    def _ignored(self, multipliers: Mapping[Any, dict[str, str]]) -> Iterator[dict[str, Any]]:
        """Stock servers get one copy of the optimizer, at the first step, without parameters."""
        optimizer = self._trainer.optimizer
        current = hyperparameters(optimizer) | {"the learning rate": optimizer.lr}
        self._sent = self._sent or current
        for name, value in current.items():
            if value != self._sent.get(name, value):
                at = name == "the learning rate" and self.rate_set_at
                what = f"the change of {name} from {_shown(self._sent[name])} to {_shown(value)}"
                yield {"at": at or self._built["at"], "setting": name, "what": what}
        for parameter in self._trained():
            for name, at in multipliers.get(parameter, {}).items():
                value = getattr(parameter, name)
                if value != 1 and (name == "lr_mult" or optimizer.wd):
                    yield {
                        "at": at,
                        "setting": name,
                        "what": f"{name} = {value:g} of {parameter.name}",
                    }


def _convention(trainer: gluon.Trainer) -> str:
    """What step() takes: a rank's "own" count, or the "total". Other trainers do not sum."""
    store = watching.distributed_store(trainer)
    if isinstance(trainer, hg.AsyncTrainer | hg.ElasticTrainer) or (
        store and "async" in store.type
    ):
        return "asynchronous"
    if isinstance(trainer, hg.KVStoreTrainer) or store:
        return "total"
    if isinstance(trainer, hg.Trainer) or watching.is_stock_horovod(trainer):
        return "own"
    return "wrapped" if is_distributed(trainer.optimizer) else "local"


def _names_of_rank_and_size() -> tuple[str, str] | None:
    """As the script would write them."""
    frame = sources.users_frame()
    for name, value in (frame.f_globals | frame.f_locals).items() if frame else ():
        if isinstance(value, mx.kv.KVStore) and "dist" in value.type:
            return f"{name}.rank", f"{name}.num_workers"
        if isinstance(value, hg.Job):
            return f"{name}.rank", f"{name}.size"
        if isinstance(value, ModuleType) and value.__name__ in _HOROVOD_MODULES:
            return f"{name}.rank()", f"{name}.size()"
    return None


def _shown(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
