"""Updates on the workers: the ranks sum their gradients, and all take the same step."""

import math
import time
from collections.abc import Collection
from typing import Any

import mxnet as mx

from hvdgluon.gradients.local import LocalGradients, classic
from hvdgluon.gradients.norms import clipped_scale, square_norm
from hvdgluon.gradients.reducers import Reducer
from hvdgluon.group import roll_call as marks
from hvdgluon.updates.path import Order, Path, Training
from hvdgluon.updates.plain import PlainUpdate, States


class WorkerPath(Path):
    def __init__(self, training: Training, local: LocalGradients, reducer: Reducer) -> None:
        self.name = reducer.name
        self.local = local
        self.transfer = reducer.transfer
        self._training = training
        self._reducer = reducer

    def begin(self, numbers: Collection[int], may_send: bool) -> int:
        return marks.SENT if self._reducer.begin(may_send) else 0

    def discard(self) -> None:
        self._reducer.discard()

    def reduce(self, numbers: Collection[int]) -> None:
        started = time.perf_counter()
        self._reducer.finish(numbers)
        self._training.stats.communicate_seconds += time.perf_counter() - started


class PlainPath(WorkerPath):
    """Every rank runs MXNet's own optimizer on the whole model. The fused path's reference."""

    def __init__(self, training: Training, local: LocalGradients, reducer: Reducer) -> None:
        super().__init__(training, local, reducer)
        self._update = PlainUpdate(training.optimizer, local.layout, local.flat, training.seed)

    def apply(self, order: Order) -> bool:
        training = self._training
        if not order.summed:
            self.reduce(order.numbers)
        started = time.perf_counter()
        squared = square_norm(self.local.layout, self.local.flat, order.numbers)
        if not math.isfinite(squared):
            return False
        training.optimizer.rescale_grad = clipped_scale(order.scale, squared, training.clip_norm)
        replicas = {
            n: list(map(classic, training.parameters[n].list_data())) for n in order.numbers
        }
        self._update.apply({number: weights[0] for number, weights in replicas.items()})
        for first, *others in replicas.values():
            for other in others:
                first.copyto(other)
        mx.nd.waitall()  # the optimizer reads the buffer that the next step overwrites
        training.stats.update_seconds += time.perf_counter() - started
        return True

    def export(self) -> tuple[States, dict[str, Any]]:
        return self._update.export(), {}

    def restore(self, states: States) -> None:
        self._update.restore(states)
