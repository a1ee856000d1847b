"""What a watcher of a user's script needs to see inside MXNet and the stock trainers."""

import ctypes
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, check_call
from mxnet.gluon import Block, Parameter, Trainer
from mxnet.ndarray import NDArray, register

from hvdgluon.hooks import replace

Listener = Callable[[set[str], list[NDArray], dict[str, Any], Any], None]
"""Takes an operator's names, its inputs, its attributes and its output."""


@functools.cache
def _names_by_handle() -> dict[int | None, set[str]]:
    names: dict[int | None, set[str]] = {}
    for name in mx.operator.get_all_registered_operators():
        handle = ctypes.c_void_p()
        check_call(_LIB.NNGetOpHandle(name.encode(), ctypes.byref(handle)))
        names.setdefault(handle.value, set()).add(name)
    return names


def listen_to_operators(listener: Listener, hook: Callable[..., Any] = replace) -> Any:
    """After each imperative operator. A hybridized block's operators do not pass here."""
    names = _names_by_handle()

    def invoke_and_tell(
        invoke: Any, handle: int, inputs: Any, keys: Any, values: Any, *rest: Any
    ) -> Any:
        output = invoke(handle, inputs, keys, values, *rest)
        listener(
            names.get(handle, set()), list(inputs), dict(zip(keys, values, strict=True)), output
        )
        return output

    return hook(register, "_imperative_invoke", invoke_and_tell)


def operators_of(symbol: mx.sym.Symbol) -> Iterator[tuple[str, dict[str, str]]]:
    for node in json.loads(symbol.tojson())["nodes"]:
        yield node["op"], node.get("attrs", {})


def hybridized_operators(net: Block) -> Iterator[tuple[str, dict[str, str]]]:
    """The name and attributes of each operator in the graphs that `net` has built."""
    if graph := getattr(net, "_cached_graph", None):
        yield from operators_of(graph[1])
    for child in net._children.values():
        yield from hybridized_operators(child)


def under_wrappers(dataset: Any, indices: list[Any]) -> tuple[Any, list[Any]]:
    """The data set under Gluon's transforms, filters and shards, and the indices there."""
    kinds = mx.gluon.data.dataset
    while True:
        if isinstance(dataset, kinds._LazyTransformDataset):
            dataset = dataset._data
        elif isinstance(dataset, kinds._SampledDataset | kinds._FilteredDataset):
            dataset, indices = dataset._dataset, [dataset._indices[index] for index in indices]
        else:
            return dataset, indices


def dataset_of(loader: mx.gluon.data.DataLoader) -> Any:
    return getattr(loader, "_dataset", None)


def batch_sampler_of(loader: mx.gluon.data.DataLoader) -> Any:
    return loader._batch_sampler


def columns_of(dataset: Any) -> list[Any] | None:
    """The sequences that hold a data set's samples, if it only looks them up."""
    if type(dataset) is mx.gluon.data.ArrayDataset:
        return dataset._data
    plain = dataset._data if type(dataset) is mx.gluon.data.SimpleDataset else dataset
    return [plain] if isinstance(plain, list | tuple | np.ndarray | NDArray) else None


FETCHES = (
    (mx.gluon.data.dataloader._MultiWorkerIter, "__next__"),
    (mx.io.DataIter, "__next__"),
)
"""The methods by which a script asks for a batch, apart from those of a sampler."""


def parameters_of(trainer: Trainer) -> list[Parameter]:
    return trainer._params
