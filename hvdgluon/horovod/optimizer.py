"""`DistributedOptimizer`: an optimizer that first sums its gradients over the ranks."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from hvdgluon.comm.job import current_group
from hvdgluon.horovod.collectives import grouped_allreduce_
from hvdgluon.horovod.matching import matcher
from hvdgluon.optim.fused_lists import ListUpdate
from hvdgluon.tensors.addends import HeldAddends
from hvdgluon.tensors.arrays import is_plain
from hvdgluon.tensors.holds import ARE_POSSIBLE
from hvdgluon.trainers.synchronous.conventions import check_whole_job


def can_queue_sum(arrays: Sequence[NDArray]) -> bool:
    narrow = (np.float32, np.float16)
    return ARE_POSSIBLE and all(a.stype == "default" and a.dtype in narrow for a in arrays)


def queue_sum(keys: Sequence[Any], arrays: Sequence[NDArray], factor: float = 1) -> None:
    """In place, and scaled by `factor`. Readers of the arrays wait for it."""
    with mx.autograd.pause():
        plain = [a if is_plain(a) else a.astype("float32").copyto(mx.cpu()) for a in arrays]
        _queue(keys, lambda: HeldAddends(plain, factor))
        for array, summed in zip(arrays, plain, strict=True):
            if summed is not array:
                summed.as_in_context(array.context).astype(array.dtype, copy=False).copyto(array)


def _queue(keys: Sequence[Any], hold: Callable[[], HeldAddends]) -> None:
    current_group().finish_operators()
    matcher().queue_sum(f"the gradient of {', '.join(map(str, keys))}", hold())


class DistributedOptimizer(mx.optimizer.Optimizer):
    """Averages each gradient over the ranks, and hands it to `optimizer`. For Module scripts."""

    _averages = True
    """If not, it sums, and leaves the gradients as they are."""

    def __init__(
        self,
        optimizer: mx.optimizer.Optimizer,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        process_set: Any = None,
    ) -> None:
        check_whole_job(process_set)
        self._optimizer = optimizer
        if type(self).__module__.startswith("hvdgluon."):  # a script's own may expect one index
            self.aggregate_num = sys.maxsize  # so MXNet passes all gradients in one call

    def __getattr__(self, name: str) -> Any:
        if name == "_optimizer":  # asked for while a copy is being built
            raise AttributeError(name)
        return getattr(self._optimizer, name)

    def create_state(self, index: int, weight: NDArray) -> Any:
        return self._optimizer.create_state(index, weight)

    def create_state_multi_precision(self, index: int, weight: NDArray) -> Any:
        return self._optimizer.create_state_multi_precision(index, weight)

    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._update(self._optimizer.update, index, weight, grad, state)

    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._update(self._optimizer.update_multi_precision, index, weight, grad, state)

    def set_learning_rate(self, lr: float) -> None:
        self._optimizer.set_learning_rate(lr)

    def set_lr_mult(self, args_lr_mult: dict[Any, float]) -> None:
        self._optimizer.set_lr_mult(args_lr_mult)

    def set_wd_mult(self, args_wd_mult: dict[Any, float]) -> None:
        self._optimizer.set_wd_mult(args_wd_mult)

    def _update(self, update: Callable[..., None], *arguments: Any) -> None:
        is_list = isinstance(arguments[0], list | tuple)
        keys, weights, gradients, states = arguments if is_list else ([a] for a in arguments)
        optimizer, factor = self._optimizer, 1 / current_group().size if self._averages else 1
        if ARE_POSSIBLE and ListUpdate.suits(optimizer, weights, gradients, states):
            fused = ListUpdate(optimizer, keys, weights, states)
            _queue(
                keys, lambda: HeldAddends(gradients, factor, self._averages, fused.arrays, fused)
            )
            return
        gradients = self._sum(keys, gradients, factor)
        group = optimizer.aggregate_num
        for start in range(0, len(keys), group or 1):
            place = slice(start, start + group) if group else start
            update(keys[place], weights[place], gradients[place], states[place])

    def _sum(self, keys: Sequence[Any], gradients: Any, factor: float) -> Sequence[NDArray]:
        if not can_queue_sum(gradients):
            return grouped_allreduce_(gradients)
        queue_sum(keys, gradients, factor)
        return gradients
