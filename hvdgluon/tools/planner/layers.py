"""What a built model tells of its layers: the largest, and the tables with sparse gradients."""

import math
from contextlib import suppress

import mxnet as mx
from mxnet.gluon import Block, Parameter
from mxnet.ndarray import NDArray

from hvdgluon.models import Shape, trained_parameters
from hvdgluon.tensors.parameters import storage_types
from hvdgluon.tools.planner.any_model import run_forward
from hvdgluon.tools.planner.tables import Tables


def largest_share(net: Block) -> float:
    """The largest tensor's share of the weights that have dense gradients."""
    sizes = [math.prod(p.shape) for p in trained_parameters(net) if not _is_table(p)]
    return max(sizes) / sum(sizes) if sizes else 1


def find_tables(net: Block, sample: Shape) -> Tables | None:
    """With the rows that one sample touches, or zero if its lookups cannot be counted."""
    if not (tables := list(filter(_is_table, trained_parameters(net)))):
        return None
    weights = sum(math.prod(table.shape) for table in tables)
    lookups = _count_lookups(net, sample, tables)
    rows = lookups or {table: table.shape[0] for table in tables}
    width = sum(n * math.prod(table.shape[1:]) for table, n in rows.items()) / sum(rows.values())
    sparse_weights = all(storage_types(table)[0] == "row_sparse" for table in tables)
    return Tables(weights, sum(lookups.values()), width, sparse_weights)


def _is_table(parameter: Parameter) -> bool:
    return storage_types(parameter)[1] == "row_sparse"


def _count_lookups(net: Block, sample: Shape, tables: list[Parameter]) -> dict[Parameter, int]:
    """The row numbers that one sample hands to each table's layer. Empty if it misses a table."""
    lookups = dict.fromkeys(tables, 0)

    def count(block: Block, inputs: tuple[NDArray, ...]) -> None:
        lookups[block.weight] += inputs[0].size

    blocks: list[Block] = []
    net.apply(blocks.append)
    embeddings = (mx.gluon.nn.Embedding, mx.gluon.contrib.nn.SparseEmbedding)
    layers = {block for block in blocks if isinstance(block, embeddings) and block.weight in tables}
    net.hybridize(False)  # a compiled graph calls no hooks
    hooks = [layer.register_forward_pre_hook(count) for layer in layers]
    try:
        run_forward(net, mx.nd.zeros((1, *sample)))
        mx.nd.waitall()
    except Exception:  # a user's forward pass can raise anything; --touched-rows is then needed
        with suppress(mx.MXNetError):
            mx.nd.waitall()
        return {}
    finally:
        for hook in hooks:
            hook.detach()
    return lookups if all(lookups.values()) else {}
