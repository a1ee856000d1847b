"""What one rank reports of a single-process script: its weights, before and after some updates."""

from collections.abc import Callable
from typing import Any

import mxnet as mx
import numpy as np

from hvdgluon.tensors.learners import Learner, Weight, weights_of
from hvdgluon.tensors.parameters import read_weight
from hvdgluon.tools.measure.connection import Message
from hvdgluon.tools.measure.script.watcher import Watcher

_MOST_VALUES = 20_000


class WeightReader(Watcher):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._before: dict[str, tuple[Weight, np.ndarray]] = {}

    def run_step(self, learner: Learner, count: Any, run: Callable[[], None]) -> None:
        for weight in weights_of(learner):
            if weight.gradients and weight.name not in self._before:
                self._before[weight.name] = weight, _read(weight)
        run()

    def report(self) -> Message:
        before = np.concatenate([[], *(values for _, values in self._before.values())])
        after = np.concatenate([[], *(_read(weight) for weight, _ in self._before.values())])
        chosen = slice(None, None, len(after) // _MOST_VALUES + 1)
        single = self.drop_in.single
        split = single.session.summary() if single and single.session else None
        return {"before": before[chosen].tolist(), "after": after[chosen].tolist(), "split": split}


def _read(weight: Weight) -> np.ndarray:
    if weight.parameter:
        return read_weight(weight.parameter).ravel()
    mx.nd.waitall()
    return weight.values[0].asnumpy().ravel() if weight.values else np.zeros(0)
