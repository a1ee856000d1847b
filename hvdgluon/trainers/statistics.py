"""Batch-norm statistics, which each rank gathers from its own share of the batches."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from hvdgluon.comm.backends.base import Channel
from hvdgluon.comm.group import Group
from hvdgluon.tensors.arrays import DenseArrays, classic, is_plain
from hvdgluon.tensors.holds import alias, watch
from hvdgluon.tensors.parameters import has_trainer, is_initialized, set_weight, weight_arrays
from hvdgluon.trainers.batch_norm.hooks import SharedStatistic

Arrays = Sequence[Sequence[NDArray]]

_MEANS = ("running_mean", "moving_mean")
_VARIANCES = ("running_var", "moving_var")
_LEAST_WEIGHT = 1e-6  # of a rank that had a batch, but passes step() a weight of 0
_FARTHEST = 1e25  # a larger move could overflow the weighted sum


def is_statistic(parameter: Parameter) -> bool:
    return parameter.grad_req == "null" and parameter.name.endswith(_MEANS + _VARIANCES)


def without_trainer(group: Group, parameters: Sequence[Parameter]) -> list[Parameter]:
    """The statistics among `parameters` that all ranks have, and that no trainer was handed."""
    own = {p.name: p for p in parameters if is_statistic(p) and not has_trainer(p)}
    names = set(own).intersection(*group.allgather(list(own), "Trainer"))
    return [own[name] for name in sorted(names)]


def mean_over_ranks(
    group: Group, arrays: Mapping[int, Sequence[NDArray]], call: str
) -> dict[int, np.ndarray]:
    """Each over the ranks that have it. In float64, equal values stay as they are."""
    held = defaultdict(list)
    for own in group.allgather({index: _mean(copies) for index, copies in arrays.items()}, call):
        for index, values in own.items():
            held[index].append(values)
    return {i: np.mean(each, 0, np.float64).astype(each[0].dtype) for i, each in held.items()}


def average_statistics(group: Group, parameters: Sequence[Parameter], call: str) -> None:
    own = {
        i: p.list_data() for i, p in enumerate(parameters) if is_statistic(p) and is_initialized(p)
    }
    for index, values in mean_over_ranks(group, own, call).items():
        set_weight(parameters[index], values)


class RunningAverage:
    """Gives all ranks one set of running statistics, beside each update's gradients.

    Each rank sends by how much its own have moved from the common ones, weighted by its samples.
    So a statistic that no rank has changed keeps its last bit, and one that a bad batch has made
    NaN is replaced. All ranks call `lay_out` and `receive` together.
    """

    def __init__(
        self, group: Group, parameters: Sequence[Parameter], indices: Sequence[int]
    ) -> None:
        self._group, self._parameters, self._indices = group, parameters, indices
        self._common = np.zeros(0)
        self._places: dict[int, slice] = {}
        self._channel: Channel | None = None
        self._is_sent = False
        self._known: list[NDArray] = []
        self._are_one_ranks = False
        """Some common values are one rank's own, so a distance of 0 does not mean no batch."""

    def lay_out(self, call: str) -> None:
        """Take in those that some rank has initialised since."""
        parameters = self._parameters
        missing = [i for i in self._indices if i not in self._places and not self._is_shared(i)]
        new = [index for index in missing if is_initialized(parameters[index])]
        everyone = self._group.allgather({index: _values(parameters[index]) for index in new}, call)
        found = {index: values for own in reversed(everyone) for index, values in own.items()}
        for index, values in sorted(found.items()):
            if not np.isfinite(values).all():
                values = _initial(parameters[index], values)
            if index not in new:
                set_weight(parameters[index], values)
            self._places[index] = slice(len(self._common), len(self._common) + values.size)
            self._common = np.append(self._common, values)
        if found:
            self._are_one_ranks, self._known = True, []
            self._starts = [place.start for place in self._places.values()]
            self._sizes = np.diff([*self._starts, len(self._common)])
            message = np.zeros(len(self._common) + len(self._places), np.float32)
            self._channel = self._group.open(message, call)

    def restart(self, call: str) -> None:
        """From the values that a checkpoint has given all ranks."""
        self._common, self._places, self._channel = np.zeros(0), {}, None
        self.lay_out(call)
        self._are_one_ranks = False

    def arrays(self) -> list[list[NDArray]]:
        """For each statistic, those on all contexts."""
        return [list(map(classic, weight_arrays(self._parameters[i]))) for i in self._places]

    def send(self, arrays: Arrays, sample_count: float, are_held: bool = False) -> None:
        """Once backward has ended. Without `arrays`, this rank has no part in the mean."""
        if self._channel is None:
            return
        moves, weights = np.split(self._channel.values, [len(self._common)])
        self._channel.values[:] = 0
        if arrays:
            with np.errstate(all="ignore"):
                own = self._read(arrays, are_held) - self._common
                distances = np.add.reduceat(np.abs(own), self._starts)
                has_moved = (distances > 0) | self._are_one_ranks
                weights[:] = (has_moved & (distances < _FARTHEST)) * max(
                    sample_count, _LEAST_WEIGHT
                )
                factors = np.repeat(weights, self._sizes)
                np.multiply(own, factors, out=moves, where=factors > 0, casting="same_kind")
        self._channel.start()
        self._is_sent = True

    def discard(self) -> None:
        """Complete a sum that some rank has begun."""
        if not self._is_sent:
            self.send((), 0)
        self._wait()

    def receive(self, arrays: Arrays, are_held: bool = False) -> None:
        if self._channel is None:
            return
        self._wait()
        self._are_one_ranks = False
        moves, weights = np.split(self._channel.values, [len(self._common)])
        self._common += moves / np.repeat(np.where(weights > 0, weights, 1), self._sizes)
        if arrays and (direct := self._direct(arrays)):
            self._common[:] = self._flat[:] = self._common.astype(np.float32)
            if not are_held:
                mx.nd.waitall()  # an inference pass may still be reading them
            own = [index for index in self._places if not self._is_shared(index)]
            direct.copy_in(0, len(self._flat), self._flat, set(own))
            return
        for (index, place), copies in zip(self._places.items(), arrays, strict=False):
            values = self._common[place].astype(copies[0].dtype)
            self._common[place] = values
            for array in () if self._is_shared(index) else copies:
                (alias(array) if are_held else array)[:] = values.reshape(array.shape)

    def _read(self, arrays: Arrays, are_held: bool) -> np.ndarray:
        if direct := self._direct(arrays):
            direct.copy_out(0, len(self._flat), are_held)
            return self._flat
        readable = ([*map(alias, copies)] if are_held else copies for copies in arrays)
        return np.concatenate([_mean(copies).ravel() for copies in readable])

    def _direct(self, arrays: Arrays) -> DenseArrays | None:
        """For float32 on one CPU context. Through the engine, each array would cost 0.1 ms."""
        every = [array for copies in arrays for array in copies]
        if list(map(id, every)) != list(map(id, self._known)):
            self._known, self._flat = every, np.zeros(len(self._common), np.float32)
            starts = (place.start for place in self._places.values())
            items = list(zip(self._places, starts, every, strict=False))
            suits = len(every) == len(arrays) and all(map(is_plain, every))
            self._dense = DenseArrays(items, self._flat) if suits else None
        return self._dense

    def _is_shared(self, index: int) -> bool:
        """Batch norm across ranks keeps its own equal."""
        return self._group.size > 1 and SharedStatistic.of(self._parameters[index]) is not None

    def _wait(self) -> None:
        if self._channel is not None:
            if self._channel.arrays:  # MXNet's own wait would queue behind the next forward pass
                watch(self._channel.arrays).wait()
            self._channel.wait()
        self._is_sent = False


def repair_own_statistics(parameters: Sequence[Parameter]) -> None:
    """For a worker that cannot ask the others."""
    for parameter in filter(is_statistic, filter(is_initialized, parameters)):
        if not np.isfinite(values := _values(parameter)).all():
            set_weight(parameter, _initial(parameter, values))


def _initial(parameter: Parameter, like: np.ndarray) -> np.ndarray:
    return np.full_like(like, parameter.name.endswith(_VARIANCES))


def _values(parameter: Parameter) -> np.ndarray:
    return _mean(parameter.list_data())


def _mean(arrays: Sequence[NDArray]) -> np.ndarray:
    return arrays[0].asnumpy() if len(arrays) == 1 else np.mean([a.asnumpy() for a in arrays], 0)
