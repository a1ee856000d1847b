"""Making the ranks' weights equal."""

import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from mxnet.gluon import Parameter, ParameterDict

from hvdgluon.comm.group import Group
from hvdgluon.comm.headers import by_rank
from hvdgluon.errors import JobError, UsageError
from hvdgluon.tensors import parameters as internals
from hvdgluon.tensors.randomness import draw_seed, seeded
from kvstore.matching import match_by_name

_BROADCAST_BYTES = 32 << 20


class Summary(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    checksum: int


def named(params: Any, kinds: tuple[type, ...] = (Parameter,)) -> list[tuple[str, Any]]:
    """Each distinct item of a dict or list, in its order, with its key or name."""
    if isinstance(params, Mapping | ParameterDict):
        pairs = [(str(name), item) for name, item in params.items()]
    elif isinstance(params, list | tuple):
        pairs = [(getattr(item, "name", str(i)), item) for i, item in enumerate(params)]
    else:
        raise UsageError(
            f"params must be a dict or a list of Parameters, not a {type(params).__name__}. "
            "For a net, pass net.collect_params()."
        )
    for name, item in pairs:
        if not isinstance(item, kinds):
            raise UsageError(f"params must hold Parameters, but {name} is a {type(item).__name__}.")
    return list({id(item): (name, item) for name, item in pairs}.values())


def in_common_order(group: Group, pairs: list[tuple[str, Any]], call: str) -> list[tuple[str, Any]]:
    """`pairs` in rank 0's order and under its names."""
    names = group.allgather([name for name, _ in pairs], call)
    if len({len(listed) for listed in names}) > 1:
        counts = by_rank({rank: len(listed) for rank, listed in enumerate(names)})
        raise JobError(
            f"The ranks have different numbers of parameters ({counts}). "
            "Build the same model on every rank."
        )
    # If any rank has other names, all must go by position, or they would pair different tensors.
    by_name = all(set(listed) == set(names[0]) for listed in names)
    positions = match_by_name(names[0], names[group.rank]) if by_name else range(len(pairs))
    return [(name, pairs[position][1]) for name, position in zip(names[0], positions, strict=True)]


def index_parameters(
    params: Any, pairs: Sequence[tuple[str, Parameter]]
) -> tuple[list[Parameter], list[int]]:
    """The parameters by the optimizer's indices, and those indices in the order of `pairs`."""
    # Gluon indexes a dict's parameters by their sorted names, and a list's as they come.
    is_dict = isinstance(params, Mapping | ParameterDict)
    numbered = sorted(pairs, key=lambda pair: pair[0]) if is_dict else pairs
    parameters = [parameter for _, parameter in numbered]
    param_indices = {id(parameter): index for index, parameter in enumerate(parameters)}
    return parameters, [param_indices[id(parameter)] for _, parameter in pairs]


def summarize(parameter: Parameter) -> Summary | None:
    internals.finish_init_if_possible(parameter)
    if not internals.is_initialized(parameter):
        return None
    values = internals.read_weight(parameter)
    return Summary(
        values.shape, str(values.dtype), zlib.crc32(values.reshape(-1).view(np.uint8).data)
    )


def gather_summaries(
    group: Group, parameters: Sequence[Parameter], param_indices: Collection[int], call: str
) -> dict[int, dict[int, Summary]]:
    """By parameter, what the ranks that have initialised it hold."""
    everyone = group.allgather({n: summarize(parameters[n]) for n in param_indices}, call)
    return {
        index: {rank: Summary(*own[index]) for rank, own in enumerate(everyone) if own[index]}
        for index in everyone[0]
    }


def share_weights(
    group: Group,
    parameters: Sequence[Parameter],
    summaries: Mapping[int, dict[int, Summary]],
    root: int,
    call: str,
) -> None:
    """Give all ranks the root's values; where the root has none yet, those of a rank that has."""
    to_send: dict[int, list[tuple[int, Summary]]] = {}
    for index, held in summaries.items():
        forms = {rank: f"{summary.dtype} {summary.shape}" for rank, summary in held.items()}
        if len(set(forms.values())) > 1:
            raise JobError(
                f"The ranks have different models: {parameters[index].name} is "
                f"{by_rank(forms)}. Build the same model on every rank."
            )
        if held and (len(held) < group.size or len(set(held.values())) > 1):
            source = root if root in held else min(held)
            to_send.setdefault(source, []).append((index, held[source]))
    for source, items in to_send.items():
        for param_indices in _batches(items):
            sends = group.rank == source
            own = [internals.read_weight(parameters[n]) for n in param_indices] if sends else None
            for index, values in zip(
                param_indices, group.broadcast(own, source, call), strict=True
            ):
                internals.set_weight(parameters[index], values)


def equalize(group: Group, parameters: Sequence[Parameter], root: int, call: str) -> list[int]:
    """Like `copy_from_root`. Parameters that have no value yet will draw it from one seed."""
    if deferred := copy_from_root(group, parameters, root, call):
        seed = group.broadcast(draw_seed(), root, call)
        for index in deferred:
            scope = partial(_seeded_on_device_of, parameters[index], seed, index)
            internals.AroundDeferredInit(parameters[index], scope)
    return deferred


def _seeded_on_device_of(parameter: Parameter, *parts: int) -> AbstractContextManager:
    """MXNet's initialisers draw on the CPU, but a user's may draw on the device."""
    return seeded(*parts, ctx=parameter.list_ctx()[0])


def copy_from_root(
    group: Group, parameters: Sequence[Parameter], root: int, call: str
) -> list[int]:
    """Give all ranks the root's values. Returns the indices of those that no rank has yet."""
    unusable = [
        parameter.name
        for parameter in parameters
        if not internals.is_initialized(parameter) and not internals.is_deferred(parameter)
    ]
    for rank, names in enumerate(group.allgather(unusable[:1], call)):
        if names:
            raise UsageError(
                f"{names[0]} is not initialised on rank {rank}. Call net.initialize(ctx=job.ctx) "
                f"on every rank before {call}()."
            )
    summaries = gather_summaries(group, parameters, range(len(parameters)), call)
    share_weights(group, parameters, summaries, root, call)
    return [index for index, held in summaries.items() if not held]


def _batches(items: list[tuple[int, Summary]]) -> Iterator[list[int]]:
    param_indices: list[int] = []
    size = 0
    for index, summary in items:
        param_indices.append(index)
        size += int(np.prod(summary.shape)) * np.dtype(summary.dtype).itemsize
        if size >= _BROADCAST_BYTES:
            yield param_indices
            param_indices, size = [], 0
    if param_indices:
        yield param_indices
