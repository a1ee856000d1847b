"""The operators of a call that reduce an axis, with their shapes.

One that reduces the batch's axis mixes the samples, even where the outputs do not show it: below a
threshold, or only in the backward pass.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from mxnet.gluon import HybridBlock
from mxnet.symbol.numpy import _Symbol as NumpySymbol

from hvdgluon.hooks import replaced
from hvdgluon.tensors.arrays import arrays_in
from hvdgluon.tensors.watching import listen_to_operators

_REDUCES = re.compile(r"(_npi?_)?((nan)?(sum|prod)|mean|(arg)?(max|min)|norm|moments|std|var|dot)")


class Reduction(NamedTuple):
    inputs: list[tuple[int, ...]]
    output: tuple[int, ...]


def reduces_the_batch(whole: list[Reduction], part: list[Reduction]) -> bool:
    """Whether an output has kept its shape, though its input had fewer samples."""
    pairs = zip(whole, part, strict=False)
    return any(a.inputs != b.inputs and a.output == b.output for a, b in pairs)


@contextmanager
def noting_reductions() -> Iterator[list[Reduction]]:
    found: list[Reduction] = []

    def on_operator(names: set[str], inputs: Any, attributes: Any, output: Any) -> None:
        if any(map(_REDUCES.fullmatch, names)):
            found.append(Reduction([a.shape for a in inputs], next(arrays_in(output)).shape))

    def run_graph(run: Any, block: HybridBlock, *args: Any) -> Any:
        output = run(block, *args)
        found.extend(_in_graph(block, args))
        return output

    with (
        listen_to_operators(on_operator, replaced),
        replaced(HybridBlock, "_call_cached_op", run_graph),
    ):
        yield found


def _in_graph(block: HybridBlock, args: Any) -> Iterator[Reduction]:
    inputs, graph = block._cached_graph
    names = {n["name"] for n in json.loads(graph.tojson())["nodes"] if _REDUCES.fullmatch(n["op"])}
    if not names:
        return
    known = {name: parameter.shape for name, parameter in block.collect_params().items()}
    known |= {i.name: a.shape for i, a in zip(inputs, arrays_in(args), strict=False)}
    internals = (graph.as_nd_ndarray() if isinstance(graph, NumpySymbol) else graph).get_internals()
    given = {name: known[name] for name in internals.list_inputs() if name in known}
    shapes = dict(
        zip(internals.list_outputs(), internals.infer_shape_partial(**given)[1], strict=True)
    )
    for node in internals:
        if node.name in names and (children := node.get_children()) is not None:
            read = [shapes[name] for name in children.list_outputs()]
            yield Reduction(read, shapes[node.list_outputs()[0]])
