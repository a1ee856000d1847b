"""Making the ranks' weights equal."""

import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter, ParameterDict

from hvdgluon.errors import JobError, UsageError
from hvdgluon.group.group import Group
from hvdgluon.group.roll_call import by_rank
from hvdgluon.internals import parameters as internals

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
    """`pairs` in rank 0's order and under its names.

    Gluon numbers layers as they are created, so a rank that has built one net more has other
    names. Then the position decides.
    """
    names = group.allgather([name for name, _ in pairs], call)
    if len({len(listed) for listed in names}) > 1:
        counts = by_rank({rank: len(listed) for rank, listed in enumerate(names)})
        raise JobError(
            f"The ranks have different numbers of parameters ({counts}). "
            "Build the same model on every rank."
        )
    if len(set(names[0])) == len(pairs) and all(set(listed) == set(names[0]) for listed in names):
        items = dict(pairs)
        return [(name, items[name]) for name in names[0]]
    return [(name, item) for name, (_, item) in zip(names[0], pairs, strict=True)]


def number_parameters(
    params: Any, pairs: Sequence[tuple[str, Parameter]]
) -> tuple[list[Parameter], list[int]]:
    """The parameters by the optimizer's numbers, and those numbers in the order of `pairs`."""
    # Gluon numbers a dict's parameters by their sorted names, and a list's as they come.
    is_dict = isinstance(params, Mapping | ParameterDict)
    numbered = sorted(pairs, key=lambda pair: pair[0]) if is_dict else pairs
    parameters = [parameter for _, parameter in numbered]
    numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
    return parameters, [numbers[id(parameter)] for _, parameter in pairs]


def summarize(parameter: Parameter) -> Summary | None:
    internals.finish_init_if_possible(parameter)
    if not internals.is_initialized(parameter):
        return None
    values = parameter.list_data()[0].asnumpy()
    return Summary(values.shape, str(values.dtype), zlib.crc32(values.reshape(-1).view(np.uint8)))


def gather_summaries(
    group: Group, parameters: Sequence[Parameter], numbers: Collection[int], call: str
) -> dict[int, dict[int, Summary]]:
    """By parameter, what the ranks that have initialised it hold."""
    mx.nd.waitall()  # a running oneDNN operator may be rearranging a weight in place
    everyone = group.allgather({n: summarize(parameters[n]) for n in numbers}, call)
    return {
        number: {rank: Summary(*own[number]) for rank, own in enumerate(everyone) if own[number]}
        for number in everyone[0]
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
    for number, held in summaries.items():
        forms = {rank: f"{summary.dtype} {summary.shape}" for rank, summary in held.items()}
        if len(set(forms.values())) > 1:
            raise JobError(
                f"The ranks have different models: {parameters[number].name} is "
                f"{by_rank(forms)}. Build the same model on every rank."
            )
        if held and (len(held) < group.size or len(set(held.values())) > 1):
            source = root if root in held else min(held)
            to_send.setdefault(source, []).append((number, held[source]))
    for source, items in to_send.items():
        for numbers in _batches(items):
            sends = group.rank == source
            own = [parameters[n].list_data()[0].asnumpy() for n in numbers] if sends else None
            for number, values in zip(numbers, group.broadcast(own, source, call), strict=True):
                set_weight(parameters[number], values)


def set_weight(parameter: Parameter, values: np.ndarray) -> None:
    create = mx.np.array if mx.util.is_np_array() else mx.nd.array
    with mx.autograd.pause():
        parameter.set_data(create(values, ctx=mx.cpu(), dtype=values.dtype))
    internals.finish_init_if_possible(parameter)


def _batches(items: list[tuple[int, Summary]]) -> Iterator[list[int]]:
    numbers: list[int] = []
    size = 0
    for number, summary in items:
        numbers.append(number)
        size += int(np.prod(summary.shape)) * np.dtype(summary.dtype).itemsize
        if size >= _BROADCAST_BYTES:
            yield numbers
            numbers, size = [], 0
    if numbers:
        yield numbers
