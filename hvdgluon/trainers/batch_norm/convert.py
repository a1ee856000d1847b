"""`sync_batch_norm`: finding a net's batch-norm layers, and giving them our operator."""

import functools
import itertools
import warnings
from collections.abc import Sequence
from typing import TypeVar

from mxnet.gluon import Block, Parameter, SymbolBlock, nn
from mxnet.gluon.contrib.nn import SyncBatchNorm

from hvdgluon.comm.group import Group
from hvdgluon.comm.headers import by_rank
from hvdgluon.comm.job import current_group
from hvdgluon.errors import JobError, UsageError
from hvdgluon.tensors import blocks
from hvdgluon.tensors.blocks import Node
from hvdgluon.tensors.parameters import context_count
from hvdgluon.trainers.batch_norm.hooks import (
    GLUONS_OPERATOR,
    OPERATORS,
    GraphForward,
    LayerForward,
    check_one_context,
    converted_node,
    hook_save_and_load,
)
from hvdgluon.trainers.batch_norm.operator import register_layer
from hvdgluon.trainers.statistics import is_statistic

Net = TypeVar("Net", bound=Block)

_CALL = "sync_batch_norm of a net"
_LAYERS = (nn.BatchNorm, nn.BatchNormReLU)
_layer_numbers = itertools.count(1)


def sync_batch_norm(net: Net) -> Net:
    """Make the net's batch-norm layers use the global batch, in place. Returns the net.

    All ranks call it together, before they build the trainer. From then on they make the same
    passes in training mode. Inference, saved parameters and exported graphs are as before.
    """
    if not isinstance(net, Block):
        raise UsageError(f"sync_batch_norm takes the net itself, not a {type(net).__name__}.")
    everything = blocks.blocks_in(net)
    _convert(current_group(), everything, OPERATORS)
    hook_save_and_load(net)
    done = {p for block in everything if _is_converted(block) for p in blocks.own_parameters(block)}
    if left := [p.name for p in net.collect_params().values() if is_statistic(p) and p not in done]:
        warnings.warn(
            f"sync_batch_norm has left {left[0]} as it is, because its block is not an "
            "nn.BatchNorm. It uses this rank's batch alone.",
            RuntimeWarning,
            stacklevel=2,
        )
    return net


def convert_gluons_own(group: Group, parameters: Sequence[Parameter]) -> None:
    """The SyncBatchNorm layers among a trainer's parameters. All ranks call it together."""
    if group.backend.asynchronous or any(context_count(p) > 1 for p in parameters):
        warn_of_gluons_own(group, parameters)
    else:
        convert_layers_of(group, parameters, (GLUONS_OPERATOR,))


def convert_layers_of(
    group: Group, parameters: Sequence[Parameter], operators: Sequence[str] = OPERATORS
) -> None:
    """For a caller that has a trainer's parameters, and not its net."""
    if any(map(is_statistic, parameters)):
        _convert(group, _blocks_with(parameters, operators), operators)


def warn_of_gluons_own(group: Group, parameters: Sequence[Parameter]) -> None:
    """It joins only one process's contexts, and would wait for ever for any more."""
    if group.size == 1 or not (found := _blocks_with(parameters, (GLUONS_OPERATOR,))):
        return
    warnings.warn(
        "Gluon's SyncBatchNorm joins only the contexts of one process, so each rank normalises "
        "its own batch. Call hvdgluon.sync_batch_norm(net) before you build the trainer.",
        RuntimeWarning,
        stacklevel=2,
    )
    for block in found:
        contexts = max(1, *map(context_count, blocks.own_parameters(block)))
        if isinstance(block, SymbolBlock):
            blocks.rewrite_graph(block, functools.partial(_waiting_for, contexts))
        else:
            blocks.operator_attributes(block)["ndev"] = contexts
    blocks.forget_graphs_with([p for block in found for p in blocks.own_parameters(block)])


def _waiting_for(contexts: int, node: Node) -> list[Node]:
    if node["op"] == GLUONS_OPERATOR:
        node["attrs"]["ndev"] = str(contexts)
    return [node]


def _blocks_with(parameters: Sequence[Parameter], operators: Sequence[str]) -> list[Block]:
    """Those with such an operator that are not converted, in the order of `parameters`."""
    places = {p: place for place, p in enumerate(parameters) if is_statistic(p)}
    owners = {}
    for block in blocks.all_blocks() if places else ():
        own = blocks.own_parameters(block) if isinstance(block, (*_LAYERS, SymbolBlock)) else ()
        if known := [places[parameter] for parameter in own if parameter in places]:
            owners[block] = min(known)
    # A SymbolBlock may be built on layers that are garbage, which not all ranks have collected.
    graphs = [block for block in owners if isinstance(block, SymbolBlock)]
    in_graphs = {p for block in graphs for p in blocks.own_parameters(block)}
    layers = [block for block in owners if in_graphs.isdisjoint(blocks.own_parameters(block))]
    found = [b for b in (*graphs, *layers) if not _is_converted(b) and _layer_count(b, operators)]
    return sorted(found, key=owners.__getitem__)


def _convert(group: Group, candidates: Sequence[Block], operators: Sequence[str]) -> None:
    if group.backend.asynchronous and group.size > 1:
        raise UsageError(
            "sync_batch_norm makes the ranks wait for each other in every layer, which "
            "asynchronous training cannot do. Leave it out, or use hvdgluon.Trainer."
        )
    new = [block for block in candidates if not _is_converted(block)]
    counts = group.allgather(sum(_layer_count(block, operators) for block in new), _CALL)
    if len(set(counts)) > 1:
        raise JobError(
            "The ranks' nets have different numbers of batch-norm layers: "
            f"{by_rank(dict(enumerate(counts)))}. Build the same model on every rank."
        )
    new = [block for block in new if _layer_count(block, operators)]
    parameters = [parameter for block in new for parameter in blocks.own_parameters(block)]
    check_one_context(parameters)
    for block in new:
        if isinstance(block, SymbolBlock):
            _convert_graph(block, operators)
        else:
            LayerForward(block, _number(block.running_mean, block.running_var))
    blocks.forget_graphs_with(parameters)


def _convert_graph(block: SymbolBlock, operators: Sequence[str]) -> None:
    names = [node["name"] for node in blocks.nodes_of(block)]

    def convert(node: Node) -> list[Node]:
        if node["op"] not in operators:
            return [node]
        statistics = [block.params[names[index]] for index, *_ in node["inputs"][3:]]
        return converted_node(node, _number(*statistics))

    blocks.rewrite_graph(block, convert)
    GraphForward(block)


def _number(running_mean: Parameter, running_var: Parameter) -> int:
    """The same on every rank, since all convert the same layers in the same order."""
    register_layer(number := next(_layer_numbers), running_mean, running_var)
    return number


def _layer_count(block: Block, operators: Sequence[str]) -> int:
    if isinstance(block, SymbolBlock):
        return sum(node["op"] in operators for node in blocks.nodes_of(block))
    return isinstance(block, _LAYERS if "BatchNorm" in operators else SyncBatchNorm)


def _is_converted(block: Block) -> bool:
    return bool(LayerForward.of(block) or GraphForward.of(block))
