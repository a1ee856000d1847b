"""What a converted block does differently. Only graphs that Gluon runs get our operator."""

from collections.abc import Iterable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import mxnet as mx
from mxnet.gluon import Block, HybridBlock, Parameter, nn

from hvdgluon.comm.job import current_group, has_joined
from hvdgluon.comm.operator_sums import wait_for_operators
from hvdgluon.errors import UsageError
from hvdgluon.hooks import Hook
from hvdgluon.tensors import blocks, custom_op
from hvdgluon.tensors.blocks import Node
from hvdgluon.tensors.parameters import context_count
from hvdgluon.trainers.batch_norm.operator import is_true

GLUONS_OPERATOR = "_contrib_SyncBatchNorm"
OPERATORS = ("BatchNorm", GLUONS_OPERATOR)
_ONLY_GLUONS = ("ndev", "key")
_ONLY_OURS = ("op_type", "layer")


class SharedStatistic(Hook):
    """Marks a running statistic of a converted layer, and has readers wait for backward.

    The engine does that itself, except in a graph with static shapes.
    """

    method = "data"

    def __init__(self, parameter: Parameter, layer: int) -> None:
        super().__init__(parameter)
        self.layer = layer
        _BeforeListData(parameter)
        _BeforeCopy(parameter)

    def __call__(self, *args: Any, **options: Any) -> Any:
        if not mx.autograd.is_training():
            wait_for_operators()
        return self.call_original(*args, **options)


class _BeforeListData(Hook):
    method = "list_data"

    def __call__(self, *args: Any) -> Any:
        wait_for_operators()
        return self.call_original(*args)


class _BeforeCopy(_BeforeListData):
    method = "__reduce_ex__"


class LayerForward(Hook):
    """Runs the layer's own code, a subclass's too, with our operators in place of `F`."""

    method = "hybrid_forward"

    def __init__(self, layer: HybridBlock, number: int) -> None:
        super().__init__(layer)
        self.number = number

    def __call__(self, operators: ModuleType, *args: Any, **options: Any) -> Any:
        is_shared = _is_tracing() if operators is mx.sym else mx.autograd.is_training()
        if mx.autograd.is_training():
            check_one_context(blocks.own_parameters(self.owner))
        stand_in = Operators(operators, self.number if is_shared else None)
        output = self.call_original(stand_in, *args, **options)
        if is_shared and not stand_in.was_used and not isinstance(self.owner, nn.BatchNorm):
            raise UsageError(
                f"{self.owner.name} keeps running statistics but does not call F.BatchNorm, so "
                "sync_batch_norm cannot give it the global batch. Convert only the other blocks."
            )
        return output


class GraphForward(Hook):
    """For a SymbolBlock, whose graph has our operator. A caller's own symbol gets MXNet's."""

    method = "forward"

    def __init__(self, block: HybridBlock) -> None:
        super().__init__(block)
        _Export(block)
        hook_save_and_load(block)

    def __call__(self, x: Any, *args: Any) -> Any:
        if mx.autograd.is_training():
            check_one_context(blocks.own_parameters(self.owner))
        if not isinstance(x, mx.sym.Symbol) or _is_tracing():
            return self.call_original(x, *args)
        with blocks.rewritten_graph(self.owner, _plain_node):
            return self.call_original(x, *args)


class _Export(Hook):
    method = "export"

    def __call__(self, *args: Any, **options: Any) -> Any:
        with blocks.rewritten_graph(self.owner, _plain_node):
            return self.call_original(*args, **options)


class _Save(Hook):
    """`Block.save` writes the graph of every block inside."""

    method = "save"

    def __call__(self, *args: Any, **options: Any) -> Any:
        with ExitStack() as stack:
            for block in blocks.graphs_in(self.owner):
                stack.enter_context(blocks.rewritten_graph(block, _plain_node))
            return self.call_original(*args, **options)


class _Load(Hook):
    """`Block.load` brings plain graphs, which would normalise this rank's batch alone."""

    method = "load"

    def __call__(self, *args: Any, **options: Any) -> Any:
        result = self.call_original(*args, **options)
        for block in blocks.graphs_in(self.owner):
            _convert_known_layers(block)
        return result


def keep_graph(block: HybridBlock) -> None:
    """For a graph that was traced before its layers were converted."""
    _convert_known_layers(block)
    _Export(block)
    hook_save_and_load(block)


def hook_save_and_load(block: Block) -> None:
    for hook in (_Save, _Load):
        if not hook.of(block):
            hook(block)


def _convert_known_layers(block: HybridBlock) -> None:
    parameters = dict(block.collect_params().items())
    marks = {name: SharedStatistic.of(parameter) for name, parameter in parameters.items()}
    names = [node["name"] for node in blocks.nodes_of(block)]

    def convert(node: Node) -> Node:
        mark = node["op"] in OPERATORS and marks.get(names[node["inputs"][3][0]])
        return converted_node(node, mark.layer) if mark else node

    blocks.rewrite_graph(block, convert)


class Operators:
    """`mx.nd`, `mx.sym` or their `contrib` or `npx`, with other batch norms.

    They are ours for that `layer`, or MXNet's plain one if it is None.
    """

    def __init__(self, root: ModuleType, layer: int | None, namespace: Any = None) -> None:
        self._root, self._layer, self._namespace = root, layer, namespace or root
        self.was_used = False

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._namespace, name)
        self.was_used |= name in ("contrib", "npx", "BatchNorm")
        if name in ("contrib", "npx"):
            return Operators(self._root, self._layer, found)
        return {
            "BatchNorm": self._normalize,
            "SyncBatchNorm": self._normalize,
            "BatchNormWithReLU": self._normalize_with_relu,
            "batch_norm": self._normalize_numpy,
        }.get(name, found)

    def _normalize(self, *inputs: Any, **attributes: Any) -> Any:
        attributes = _without(attributes, _ONLY_GLUONS)
        if self._layer is None or not _needs_other_ranks(attributes):
            return self._root.BatchNorm(*inputs, **attributes)
        ours = {"op_type": custom_op.BATCH_NORM, "layer": self._layer}
        return custom_op.call(self._root, *inputs, **attributes, **ours)

    def _normalize_with_relu(self, *inputs: Any, **attributes: Any) -> Any:
        return self._root.relu(self._normalize(*inputs, **attributes))

    def _normalize_numpy(self, *inputs: Any, **attributes: Any) -> Any:
        classic = [array.as_nd_ndarray() for array in inputs]
        return self._normalize(*classic, **attributes).as_np_ndarray()


def converted_node(node: Node, layer: int) -> Node:
    attributes = _without(node.get("attrs", {}), _ONLY_GLUONS)
    if not _needs_other_ranks(attributes):
        return node | {"op": "BatchNorm", "attrs": attributes}
    custom_op.register()
    ours = {"op_type": custom_op.BATCH_NORM, "layer": str(layer)}
    return node | {"op": custom_op.NAME, "attrs": attributes | ours}


def check_one_context(parameters: Iterable[Parameter]) -> None:
    """MXNet's contexts share scratch memory, so one that waited for another would deadlock."""
    if has_joined() and current_group().operator_sums.keeps_contexts_apart:
        return
    if name := next((p.name for p in parameters if context_count(p) > 1), None):
        raise UsageError(
            f"sync_batch_norm needs one process for each device, but {name} is on several. "
            "Start a worker for each device, and initialise the net on hvdgluon.init().ctx."
        )


def _plain_node(node: Node) -> Node:
    if node["op"] == custom_op.NAME:
        return node | {"op": "BatchNorm", "attrs": _without(node["attrs"], _ONLY_OURS)}
    return node


def _needs_other_ranks(attributes: dict[str, Any]) -> bool:
    is_frozen = is_true(attributes.get("use_global_stats"))
    return not is_frozen and has_joined() and current_group().size > 1


def _is_tracing() -> bool:
    """Whether the symbol is for a hybridized block. That block will then export a plain graph."""
    if (block := blocks.block_being_traced()) is not None and not _Export.of(block):
        _Export(block)
        hook_save_and_load(block)
    return block is not None


def _without(attributes: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name not in names}
