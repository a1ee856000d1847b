"""Gluon blocks: their cached graphs, and stand-ins for their methods."""

import gc
import inspect
import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import mxnet as mx
from mxnet.gluon import Block, HybridBlock, Parameter, SymbolBlock

Node = dict[str, Any]
"""An operator in a graph's JSON: its "op", "name", "attrs" and "inputs"."""


def all_blocks() -> Iterator[Block]:
    """Those of the whole process. A block does not know its parents, nor a parameter its block."""
    return (item for item in gc.get_objects() if issubclass(type(item), Block) and vars(item))


def blocks_in(net: Block) -> list[Block]:
    """`net` and its descendants, each once, in the order of their registration."""
    inner = (block for child in net._children.values() for block in blocks_in(child))
    return list(dict.fromkeys([net, *inner]))


def own_parameters(block: Block) -> list[Parameter]:
    return list(block._reg_params.values())


def operator_attributes(layer: Block) -> dict[str, Any]:
    """What a built-in layer passes to its operator. Edits count from the next graph on."""
    return layer._kwargs


def forget_graphs_with(parameters: Collection[Parameter]) -> None:
    """Hybridized blocks that hold any of them will trace their graphs again."""
    wanted = set(parameters)
    for block in all_blocks():
        if vars(block).get("_cached_graph") and not wanted.isdisjoint(
            parameter for inner in blocks_in(block) for parameter in own_parameters(inner)
        ):
            block._clear_cached_op()


def block_being_traced() -> HybridBlock | None:
    """The one whose graph the caller is adding to. Gluon keeps it only on the stack."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not HybridBlock._get_graph.__code__:
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def graph_of(block: SymbolBlock) -> dict[str, Any]:
    return json.loads(block._cached_graph[1].tojson())


def set_graph(block: HybridBlock, graph: dict[str, Any]) -> None:
    inputs, old = block._cached_graph
    new = mx.sym.load_json(json.dumps(graph))
    is_numpy = isinstance(old, mx.sym.np._Symbol)
    block._cached_graph = inputs, new.as_np_ndarray() if is_numpy else new


@contextmanager
def rewritten_graph(block: HybridBlock, rewrite: Callable[[Node], Node]) -> Iterator[None]:
    """Meanwhile the block's graph, if it has one, is what `rewrite` makes of each JSON object."""
    before = block._cached_graph
    if before:
        set_graph(block, json.loads(before[1].tojson(), object_hook=rewrite))
    try:
        yield
    finally:
        block._cached_graph = before


class Hook:
    """Stands in for one method of one parameter or block, where Gluon offers no hook.

    A class and not a closure, so that in a deep copy of the net it acts on the copy.
    """

    method: str

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        vars(owner)[self.method] = self

    @classmethod
    def of(cls, owner: Any) -> Any:
        """The hook of this kind that `owner` has, or None."""
        return vars(owner).get(cls.method)

    def remove(self) -> None:
        vars(self.owner).pop(self.method, None)

    def call_original(self, *args: Any, **options: Any) -> Any:
        return getattr(type(self.owner), self.method)(self.owner, *args, **options)
