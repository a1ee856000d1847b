"""What every optimizer on a server needs: the workers' settings, and their learning rate."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from mxnet.optimizer import Optimizer

from hvdgluon.updates.server_orders import ServerOrder


class OptimizerService:
    def __init__(self, optimizer: Optimizer, names: Sequence[str]) -> None:
        self._optimizer = optimizer
        optimizer.param_dict = {n: SimpleNamespace(name=name) for n, name in enumerate(names)}
        self._numbers: list[int] = []
        self._scheduled = False

    def configure(
        self,
        numbers: list[int],
        multipliers: list[tuple[float, float]],
        changed: dict[str, Any],
        scheduled: bool,
    ) -> None:
        """`numbers` are the parameters to update."""
        self._scheduled = scheduled
        self._numbers = numbers
        vars(self._optimizer).update(changed)
        for parameter, pair in zip(self._optimizer.param_dict.values(), multipliers, strict=True):
            parameter.lr_mult, parameter.wd_mult = pair

    def _obey(self, order: ServerOrder) -> None:
        def schedule(num_update: int) -> float:
            return order.rate_after if num_update > order.num_update else order.rate_before

        optimizer = self._optimizer
        optimizer.num_update = order.num_update
        optimizer.rescale_grad = order.scale
        optimizer.lr_scheduler = schedule if self._scheduled else None
        if not self._scheduled:
            optimizer.lr = order.rate_after
