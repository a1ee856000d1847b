"""Taking back an update that was counted before its gradient turned out not to be finite."""

import copy
import operator
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from mxnet.ndarray import NDArray
from mxnet.ndarray.sparse import BaseSparseNDArray
from mxnet.optimizer import Optimizer

from hvdgluon.optim.attributes import MAX_DEPTH, holds_plain_state, is_stateless

_ABSENT = object()
_SCALARS = {type(None), bool, int, float, str}


class Undo:
    """For all that an optimizer and its `states` hold in Python. The NDArrays it only finds."""

    def __init__(self, optimizer: Optimizer, states: Any = None) -> None:
        self.arrays: list[NDArray] = []
        self.is_complete = True
        """False if there is state that it cannot take back."""
        self._places: list[Any] = []
        self._seen = {id(optimizer), id(optimizer.param_dict)}
        self._visit([vars(optimizer), states], 0)

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._before = list(map(_contents, self._places))
        try:
            yield
        finally:
            self._after = list(map(_contents, self._places))

    def apply(self) -> None:
        """What the script has changed since the recording stays."""
        for place, before, after in zip(self._places, self._before, self._after, strict=True):
            if isinstance(place, dict):
                _restore_keys(place, before, after)
            elif isinstance(place, np.random.RandomState):
                place.set_state(before)
            elif isinstance(place, np.random.BitGenerator):
                place.state = before
            elif isinstance(place, np.ndarray):
                if place.tobytes() == after.tobytes() != before.tobytes():
                    place[...] = before
            elif len(place) == len(after) and all(map(operator.is_, place, after)):
                place.clear()
                (place.update if isinstance(place, set) else place.extend)(before)

    def _visit(self, values: Any, depth: int) -> None:
        for value in values:
            if type(value) in _SCALARS or id(value) in self._seen:
                continue
            self._seen.add(id(value))
            if isinstance(value, NDArray):
                self.arrays.append(value)
                self.is_complete &= not isinstance(value, BaseSparseNDArray)
            elif depth > MAX_DEPTH:
                self.is_complete = False
            elif isinstance(value, tuple):
                self._visit(value, depth + 1)
            elif isinstance(value, dict | list | set | deque):
                self._places.append(value)
                self._visit(value.values() if isinstance(value, dict) else value, depth + 1)
            elif isinstance(value, np.ndarray | np.random.RandomState | np.random.Generator):
                self._places.append(getattr(value, "bit_generator", value))
            elif holds_plain_state(value):
                self._visit([vars(value)], depth)
            elif not isinstance(value, bytes | np.generic) and not is_stateless(value):
                self.is_complete = False


def _contents(place: Any) -> Any:
    if isinstance(place, np.random.RandomState):
        return place.get_state()
    if isinstance(place, np.random.BitGenerator):
        return place.state
    return list(place) if isinstance(place, list | set | deque) else copy.copy(place)


def _restore_keys(place: dict, before: dict, after: dict) -> None:
    for key in before.keys() | after.keys():
        if place.get(key, _ABSENT) is not after.get(key, _ABSENT):
            continue
        if key in before:
            place[key] = before[key]
        else:
            del place[key]
