"""Taking back an update that was counted before its gradient turned out not to be finite."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mxnet.optimizer import Optimizer

from hvdgluon.tensors.optimizers import update_counts

_ABSENT = object()


class Undo:
    """For the optimizer's counts and attributes, and its scheduler's. Arrays are not its job."""

    def __init__(self, optimizer: Optimizer) -> None:
        scheduler = getattr(optimizer.lr_scheduler, "__dict__", {})
        self._places: list[dict[Any, Any]] = [vars(optimizer), update_counts(optimizer), scheduler]

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._before = [dict(place) for place in self._places]
        yield
        self._after = [dict(place) for place in self._places]

    def apply(self) -> None:
        """What the script has changed since the recording stays."""
        for place, before, after in zip(self._places, self._before, self._after, strict=True):
            for key, value in after.items():
                if place.get(key, _ABSENT) is not value:
                    continue
                if key in before:
                    place[key] = before[key]
                else:
                    del place[key]
