"""Gluon blocks and their cached graphs."""

import functools
import gc
import inspect
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import mxnet as mx
from mxnet.gluon import Block, HybridBlock, Parameter

Node = dict[str, Any]
"""An operator in a graph's JSON: its "op", "name", "attrs" and "inputs"."""
Rewrite = Callable[[Node], Node]


def all_blocks() -> Iterator[Block]:
    """Those of the whole process. A block does not know its parents, nor a parameter its block."""
    return (item for item in gc.get_objects() if issubclass(type(item), Block) and vars(item))


def blocks_around(parameters: Collection[Parameter]) -> list[Block]:
    """Those that hold any of the parameters, themselves or in a descendant."""
    wanted, parents, found = set(parameters), defaultdict(list), []
    for block in all_blocks():
        for child in vars(block).get("_children", {}).values():
            parents[id(child)].append(block)
        if not wanted.isdisjoint(vars(block).get("_reg_params", {}).values()):
            found.append(block)
    seen = set(map(id, found))
    for block in found:
        new = {id(parent): parent for parent in parents[id(block)] if id(parent) not in seen}
        seen.update(new)
        found += new.values()
    return found


def blocks_in(net: Block) -> list[Block]:
    """`net` and its descendants, each once, in the order of their registration."""
    inner = (block for child in net._children.values() for block in blocks_in(child))
    return list(dict.fromkeys([net, *inner]))


def graphs_in(net: Block) -> list[HybridBlock]:
    """The blocks of `net` that hold a graph."""
    return [block for block in blocks_in(net) if vars(block).get("_cached_graph")]


def own_parameters(block: Block) -> list[Parameter]:
    return list(block._reg_params.values())


def operator_attributes(layer: Block) -> dict[str, Any]:
    """What a built-in layer passes to its operator. Edits count from the next graph on."""
    return layer._kwargs


def forget_graphs_with(parameters: Collection[Parameter]) -> None:
    """Hybridized blocks that hold any of them will trace their graphs again."""
    for block in blocks_around(parameters):
        if vars(block).get("_cached_graph"):
            block._clear_cached_op()


def block_being_traced() -> HybridBlock | None:
    """The one whose graph the caller is adding to. Gluon keeps it only on the stack."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not HybridBlock._get_graph.__code__:
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def nodes_of(block: HybridBlock) -> list[Node]:
    return json.loads(block._cached_graph[1].tojson())["nodes"]


def rewrite_graph(block: HybridBlock, rewrite: Rewrite) -> None:
    """Replace each operator of the block's graph, and of its subgraphs."""
    inputs, old = block._cached_graph
    graph = json.loads(old.tojson(), object_hook=functools.partial(_rewritten, rewrite))
    new = mx.sym.load_json(json.dumps(graph))
    is_numpy = isinstance(old, mx.sym.np._Symbol)
    block._cached_graph = inputs, new.as_np_ndarray() if is_numpy else new


@contextmanager
def rewritten_graph(block: HybridBlock, rewrite: Rewrite) -> Iterator[None]:
    """`rewrite_graph` for a while, if the block has a graph."""
    before = block._cached_graph
    if before:
        rewrite_graph(block, rewrite)
    try:
        yield
    finally:
        block._cached_graph = before


def _rewritten(rewrite: Rewrite, graph: dict[str, Any]) -> dict[str, Any]:
    if "heads" not in graph:  # some other object of the JSON
        return graph
    nodes = list(map(rewrite, graph["nodes"]))
    # "node_row_ptr" counts each operator's outputs, which may have changed.
    return {name: part for name, part in graph.items() if name != "node_row_ptr"} | {"nodes": nodes}
