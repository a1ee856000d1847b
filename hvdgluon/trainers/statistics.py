"""Batch-norm statistics, which each rank gathers from its own share of the batches."""

from collections.abc import Mapping, Sequence

import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from hvdgluon.comm.group import Group
from hvdgluon.tensors.arrays import classic
from hvdgluon.tensors.parameters import is_initialized, set_weight

_MEANS = ("running_mean", "moving_mean")
_VARIANCES = ("running_var", "moving_var")


def is_statistic(parameter: Parameter) -> bool:
    return parameter.grad_req == "null" and parameter.name.endswith(_MEANS + _VARIANCES)


def average_statistics(group: Group, parameters: Sequence[Parameter], call: str) -> None:
    found = [p for p in parameters if is_statistic(p) and is_initialized(p)]
    own = [_values(parameter) for parameter in found]
    flat = np.concatenate([np.zeros(0), *(values.ravel() for values in own)], dtype=np.float32)
    everyone = group.allgather(flat, call)
    # A rank that has seen no batch may not even know the shapes. In float64, equal values stay so.
    mean = np.mean([other for other in everyone if len(other) == len(flat)], 0, np.float64)
    edges = np.cumsum([values.size for values in own])
    for parameter, values, part in zip(found, own, np.split(mean, edges), strict=False):
        set_weight(parameter, part.reshape(values.shape).astype(values.dtype))


def statistics_of(parameters: Sequence[Parameter]) -> dict[int, list[NDArray]]:
    """By index, the arrays on all contexts."""
    return {
        index: list(map(classic, parameter.list_data()))
        for index, parameter in enumerate(parameters)
        if is_statistic(parameter) and is_initialized(parameter)
    }


def repair_statistics(
    group: Group, parameters: Sequence[Parameter], arrays: Mapping[int, list[NDArray]], call: str
) -> None:
    """One NaN batch would leave them NaN for good. Take another rank's, or else start anew."""
    own = {index: _mean(copies) for index, copies in arrays.items()}
    healthy = {index: values for index, values in own.items() if np.isfinite(values).all()}
    if not any(group.allgather(len(healthy) < len(own), call)):
        return
    everyone = group.allgather(healthy, call)
    for index in own.keys() - healthy.keys():
        start = _initial(parameters[index], own[index])
        for array in arrays[index]:
            array[:] = next((other[index] for other in everyone if index in other), start)
            array.wait_to_read()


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
    return np.mean([array.asnumpy() for array in arrays], axis=0)
