"""Giving a net batch norm across the ranks, behind the back of a script that is running."""

from mxnet.gluon import Block, SymbolBlock, nn
from mxnet.gluon.contrib.nn import SyncBatchNorm

from hvdgluon.tensors.blocks import blocks_around, blocks_in, own_parameters
from hvdgluon.tensors.parameters import context_count
from hvdgluon.trainers.batch_norm.convert import sync_batch_norm
from hvdgluon.trainers.batch_norm.hooks import SharedStatistic, keep_graph
from hvdgluon.trainers.statistics import is_statistic


def convert_if_possible(net: Block) -> None:
    """The trial notices the layers that stay local."""
    owners = {p: block for block in blocks_in(net) for p in own_parameters(block)}
    new = [
        p for p in net.collect_params().values() if is_statistic(p) and not SharedStatistic.of(p)
    ]
    for parameter in new:
        layer = owners.get(parameter)
        joins_contexts = isinstance(layer, SyncBatchNorm) and context_count(parameter) > 1
        if joins_contexts or not isinstance(layer, nn.BatchNorm | nn.BatchNormReLU | SymbolBlock):
            return
    if not new:
        return
    # A graph is traced once, in the mode of its first call, so tracing it again might change it.
    traced = [b for b in blocks_around(new) if not isinstance(b, SymbolBlock)]
    graphs = [(block, graph) for block in traced if (graph := vars(block).get("_cached_graph"))]
    sync_batch_norm(net)
    for block, graph in graphs:
        block._cached_graph = graph
        keep_graph(block)
