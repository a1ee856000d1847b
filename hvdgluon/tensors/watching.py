"""What a watcher of a user's script needs to see inside MXNet and the stock trainers."""

import ctypes
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

import mxnet as mx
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


def hybridized_operators(net: Block) -> Iterator[tuple[str, dict[str, str]]]:
    """The name and attributes of each operator in the graphs that `net` has built."""
    if graph := getattr(net, "_cached_graph", None):
        for node in json.loads(graph[1].tojson())["nodes"]:
            yield node["op"], node.get("attrs", {})
    for child in net._children.values():
        yield from hybridized_operators(child)


def untransformed_dataset(loader: mx.gluon.data.DataLoader) -> Any:
    dataset = loader._dataset
    while isinstance(dataset, mx.gluon.data.dataset._LazyTransformDataset):
        dataset = dataset._data
    return dataset


def loss_weight(loss: mx.gluon.loss.Loss) -> float:
    return 1.0 if loss._weight is None else abs(float(loss._weight))


def parameters_of(trainer: Trainer) -> list[Parameter]:
    return trainer._params


def is_learnable(parameter: Parameter) -> bool:
    """False for constants and running statistics, and true for a frozen weight."""
    return parameter._differentiable


def distributed_store(trainer: Trainer) -> Any:
    """The store of a stock trainer that has taken a step, if it spans the job."""
    store = trainer._kvstore
    return store if store and ("dist" in store.type or store.type == "horovod") else None


def updates_on_servers(trainer: Trainer) -> bool:
    return bool(distributed_store(trainer) and trainer._update_on_kvstore)


def is_stock_horovod(trainer: Trainer) -> bool:
    return hasattr(trainer, "_average_in_framework")


def scale_of_the_mean(trainer: Trainer) -> float:
    """The trainer's rescale_grad, without the factor by which Horovod makes a mean of a sum."""
    if getattr(trainer, "_average_in_framework", False):
        return trainer._scale * trainer._process_set.size() / trainer._gradient_predivide_factor
    return trainer._scale
