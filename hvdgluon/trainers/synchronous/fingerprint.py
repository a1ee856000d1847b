"""The check, in every step, that all ranks are about to apply the same update."""

import zlib
from collections.abc import Sequence
from typing import Any

from hvdgluon.comm.headers import by_rank
from hvdgluon.errors import JobError
from hvdgluon.optim import settings
from hvdgluon.tensors.optimizers import gradient_scale
from hvdgluon.trainers.base import TrainerContext
from hvdgluon.trainers.optimizer_state import OptimizerState
from hvdgluon.trainers.synchronous.layout_manager import LayoutManager


class Fingerprint:
    def __init__(
        self, context: TrainerContext, layouts: LayoutManager, state: OptimizerState
    ) -> None:
        self._context = context
        self._layouts = layouts
        self._state = state
        self._steady: tuple = ()
        self._steady_checksum = 0

    def take(self) -> int:
        steady = (self._hyperparameters(), self._multipliers(), self._layouts.frozen)
        if steady != self._steady:
            self._steady = steady
            hyperparameters, multipliers, frozen = steady
            comparable = (_comparable(hyperparameters), [*map(_comparable, multipliers)], frozen)
            self._steady_checksum = zlib.crc32(repr(comparable).encode())
        return zlib.crc32(repr(self._moving()).encode(), self._steady_checksum)

    def explain(self, ranks: Sequence[int], call: str) -> JobError:
        """All ranks call it together, once `ranks` have shown different fingerprints."""
        own = self._moving() | self._hyperparameters()
        for index, parameter in enumerate(self._state.parameters):
            own[f"lr_mult of {parameter.name}"] = parameter.lr_mult
            own[f"wd_mult of {parameter.name}"] = parameter.wd_mult
            own[f"being frozen of {parameter.name}"] = index in self._layouts.frozen
        everyone = self._context.group.allgather(list(own.items()), call)
        difference = "their settings"
        for items in zip(*(everyone[rank] for rank in ranks), strict=False):
            if len({value for _, value in items}) > 1:
                values = {rank: value for rank, (_, value) in zip(ranks, items, strict=True)}
                difference = f"{items[0][0]} ({by_rank(values)})"
                break
        return JobError(
            f"The ranks would take different steps: they differ in {difference}. Make each change "
            "to the learning rate, multipliers or grad_req on every rank. After load_states on one "
            "rank, call hvdgluon.broadcast_optimizer_state(trainer) on all."
        )

    def _moving(self) -> dict[str, Any]:
        optimizer = self._context.optimizer
        return {
            "the update count": int(optimizer.num_update),
            "the learning rate": settings.current_rate(optimizer),
            "the gradient scale": float(gradient_scale(self._context.trainer)),
            "the checksum of the loaded state": self._state.loaded_checksum,
        }

    def _multipliers(self) -> list[tuple[float, float]]:
        return settings.multipliers(self._context.optimizer, len(self._context.parameters))

    def _hyperparameters(self) -> dict[str, Any]:
        optimizer = self._context.optimizer
        # A user's optimizer may keep attributes that rightly differ, such as a timing.
        if settings.is_built_in(optimizer):
            return settings.hyperparameters(optimizer)
        return {"wd": optimizer.wd, "clip_gradient": optimizer.clip_gradient}


def _comparable(values: Any) -> list:
    """1 and 1.0 must give one fingerprint."""
    items = [value for _, value in sorted(values.items())] if isinstance(values, dict) else values
    return [value if value is None or isinstance(value, str) else float(value) for value in items]
