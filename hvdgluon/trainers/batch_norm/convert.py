"""`sync_batch_norm`: finding a net's batch-norm layers, and giving them our operator."""

import functools
import itertools
import warnings
from collections.abc import Sequence
from typing import TypeVar

from mxnet.gluon import Block, HybridBlock, Parameter, SymbolBlock
from mxnet.gluon.contrib.nn import SyncBatchNorm

from hvdgluon.comm.group import Group
from hvdgluon.comm.headers import by_rank
from hvdgluon.comm.job import current_group
from hvdgluon.errors import JobError, UsageError
from hvdgluon.tensors import blocks, custom_op
from hvdgluon.tensors.blocks import Node
from hvdgluon.tensors.parameters import context_count
from hvdgluon.trainers.batch_norm.hooks import (
    GLUONS_OPERATOR,
    OPERATORS,
    GraphForward,
    LayerForward,
    SharedStatistic,
    check_one_context,
    converted_node,
    hook_save_and_load,
)
from hvdgluon.trainers.statistics import is_statistic

Net = TypeVar("Net", bound=Block)

_CALL = "sync_batch_norm of a net"
_layer_numbers = itertools.count(1)


def sync_batch_norm(net: Net) -> Net:
    """Make the net's batch-norm layers use the global batch, in place. Returns the net.

    All ranks call it together. From then on they make the same passes in training mode.
    Inference, saved parameters and exported graphs are as before.
    """
    if not isinstance(net, Block):
        raise UsageError(f"sync_batch_norm takes the net itself, not a {type(net).__name__}.")
    _convert(current_group(), blocks.blocks_in(net), OPERATORS)
    hook_save_and_load(net)
    for parameter in net.collect_params().values():
        if is_statistic(parameter) and not SharedStatistic.of(parameter):
            raise UsageError(
                f"sync_batch_norm cannot reach the operator that uses {parameter.name}. Make its "
                "block a HybridBlock that calls F.BatchNorm, or convert only the other blocks."
            )
    return net


def convert_layers_of(
    group: Group, parameters: Sequence[Parameter], operators: Sequence[str] = OPERATORS
) -> None:
    """For a caller that has a trainer's parameters, and not its net. All ranks call it."""
    if any(map(is_statistic, parameters)):
        _convert(group, _blocks_with(parameters, operators), operators)
        group.operator_sums.register(filter(SharedStatistic.of, parameters))  # a copy's too


def convert_gluons_own(group: Group, parameters: Sequence[Parameter], may_wait: bool) -> None:
    """Gluon's SyncBatchNorm joins only one process's contexts, and would wait for ever for more."""
    if may_wait and all(context_count(parameter) <= 1 for parameter in parameters):
        convert_layers_of(group, parameters, (GLUONS_OPERATOR,))
    elif group.size > 1 and (found := _blocks_with(parameters, (GLUONS_OPERATOR,))):
        warnings.warn(
            "With several contexts in a process, or in asynchronous training, SyncBatchNorm "
            "normalises each rank's own batch. Start one synchronous worker for each device.",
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


def _waiting_for(contexts: int, node: Node) -> Node:
    if node["op"] == GLUONS_OPERATOR:
        node["attrs"]["ndev"] = str(contexts)
    return node


def _blocks_with(parameters: Sequence[Parameter], operators: Sequence[str]) -> list[Block]:
    """Those with such an operator that are not converted, in the order of `parameters`."""
    places = {p: place for place, p in enumerate(parameters) if is_statistic(p)}
    owners = {}
    for block in blocks.blocks_around(places) if places else ():
        if known := [places[p] for p in blocks.own_parameters(block) if p in places]:
            owners[block] = min(known)
    # A SymbolBlock may be built on layers that are garbage, which not all ranks have collected.
    graphs = [block for block in owners if isinstance(block, SymbolBlock)]
    in_graphs = {p for block in graphs for p in blocks.own_parameters(block)}
    layers = [block for block in owners if in_graphs.isdisjoint(blocks.own_parameters(block))]
    found = [b for b in (*graphs, *layers) if not _is_converted(b) and _layer_count(b, operators)]
    return sorted(found, key=owners.__getitem__)


def _convert(group: Group, candidates: Sequence[Block], operators: Sequence[str]) -> None:
    new = [b for b in candidates if not _is_converted(b) and _layer_count(b, operators)]
    if new and group.backend.asynchronous and group.size > 1:
        raise UsageError(
            "sync_batch_norm makes the ranks wait for each other in every layer, which "
            "asynchronous training cannot do. Leave it out, or use hvdgluon.Trainer."
        )
    counts = group.allgather(sum(_layer_count(block, operators) for block in new), _CALL)
    if len(set(counts)) > 1:
        raise JobError(
            "The ranks' nets have different numbers of batch-norm layers: "
            f"{by_rank(dict(enumerate(counts)))}. Build the same model on every rank."
        )
    parameters = [parameter for block in new for parameter in blocks.own_parameters(block)]
    check_one_context(parameters)
    if new and group.size > 1:
        custom_op.register()
    for block in new:
        if isinstance(block, SymbolBlock):
            _convert_graph(block, operators)
        else:
            LayerForward(block, _number(_statistics_of(block)))
    if new:
        blocks.forget_graphs_with(parameters)
    everything = (p for block in candidates for p in blocks.own_parameters(block))
    group.operator_sums.register(filter(SharedStatistic.of, everything))


def _convert_graph(block: SymbolBlock, operators: Sequence[str]) -> None:
    names = [node["name"] for node in blocks.nodes_of(block)]

    def convert(node: Node) -> Node:
        if node["op"] not in operators:
            return node
        statistics = [block.params[names[index]] for index, *_ in node["inputs"][3:]]
        return converted_node(node, _number(statistics))

    blocks.rewrite_graph(block, convert)
    GraphForward(block)


def _number(statistics: Sequence[Parameter]) -> int:
    """The same on every rank, since all convert the same layers in the same order."""
    number = next(_layer_numbers)
    for parameter in statistics:
        SharedStatistic(parameter, number)
    return number


def _statistics_of(block: Block) -> list[Parameter]:
    return list(filter(is_statistic, blocks.own_parameters(block)))


def _layer_count(block: Block, operators: Sequence[str]) -> int:
    if isinstance(block, SymbolBlock):
        return sum(node["op"] in operators for node in blocks.nodes_of(block))
    kind = HybridBlock if "BatchNorm" in operators else SyncBatchNorm
    return isinstance(block, kind) and bool(_statistics_of(block))


def _is_converted(block: Block) -> bool:
    return bool(LayerForward.of(block) or GraphForward.of(block))
