"""What one rank reports of a single-process script: its weights, before and after some updates."""

from collections.abc import Callable
from typing import Any

import numpy as np
from mxnet import gluon

from hvdgluon.tensors.parameters import is_initialized, read_weight
from hvdgluon.tensors.watching import parameters_of
from hvdgluon.tools.measure.script.watcher import Watcher

_MOST_VALUES = 20_000


class WeightReader(Watcher):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._before: dict[gluon.Parameter, np.ndarray] = {}

    def run_step(self, trainer: gluon.Trainer, count: Any, run: Callable[[], None]) -> None:
        for parameter in filter(is_initialized, parameters_of(trainer)):
            if parameter.grad_req != "null" and parameter not in self._before:
                self._before[parameter] = read_weight(parameter).ravel()
        run()

    def on_update(self, samples: float) -> bool:
        return self.updates >= self.orders.steps

    def finish(self) -> str | None:
        before = np.concatenate([[], *self._before.values()])
        after = np.concatenate([[], *(read_weight(p).ravel() for p in self._before)])
        chosen = slice(None, None, len(after) // _MOST_VALUES + 1)
        single = self._drop_in.single
        split = single.session.summary() if single and single.session else None
        self.reporter.send(
            "weights", before=before[chosen].tolist(), after=after[chosen].tolist(), split=split
        )
        return None
