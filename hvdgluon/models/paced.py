"""Dense layers that sleep instead of computing, as an accelerator looks to its host.

The cores then stay free for the links, so a benchmark shows how well a trainer hides the network.
"""

import math
import re
import time
from dataclasses import dataclass
from typing import Any

import mxnet as mx
from mxnet.gluon import Block, nn

from hvdgluon.errors import UsageError
from hvdgluon.models.networks import Shape

_FORWARD_SECONDS, _BACKWARD_SECONDS = 0.2, 0.4
_USUAL_DEPTH, _DEEPEST = 8, 128
_WEIGHTS = _USUAL_DEPTH * 256 * 256
_DOMINANT_SHARE = 0.75
_OPERATOR = "hvdgluon_pace"


@dataclass(frozen=True)
class Paced:
    """All variants sleep as long, and have about as many weights on samples of `usual_shape`."""

    depth: int
    dominant: str | None
    """The layer that holds most of the weights: "first" or "last"."""

    @classmethod
    def parse(cls, name: str) -> "Paced":
        match = re.fullmatch(r"paced(?:-([0-9]{1,9}))?(?:-(first|last))?", name)
        if not match or not 2 <= (depth := int(match[1] or _USUAL_DEPTH)) <= _DEEPEST:
            raise UsageError(
                f"Unknown model {name!r}. After paced may come a depth from 2 to {_DEEPEST}, and "
                "then first or last for a dominant layer: paced-32, paced-last, paced-4-first."
            )
        return cls(depth, match[2])

    @property
    def usual_shape(self) -> Shape:
        return (self._widths()[0],)

    def build(self, shape: Shape, classes: int) -> Block:
        *hidden, last = self._widths()[1:]
        net = nn.HybridSequential()
        with net.name_scope():
            for width in (*hidden, max(last, classes)):
                net.add(nn.Dense(width, activation="tanh"))
                net.add(nn.HybridLambda(self._sleep))
            # A layer for the scores would add weights that no sleep belongs to.
            net.add(nn.HybridLambda(lambda F, x: F.slice_axis(x, axis=1, begin=0, end=classes)))
        return net

    def _sleep(self, F: Any, x: Any) -> Any:
        return F.Custom(x, op_type=_OPERATOR, depth=self.depth)

    def _widths(self) -> list[int]:
        """Of the input, and of each layer's output."""
        if self.dominant is None:
            return [round(math.sqrt(_WEIGHTS / self.depth))] * (self.depth + 1)
        narrow = round(math.sqrt(_WEIGHTS * (1 - _DOMINANT_SHARE) / (self.depth - 1)))
        widths = [round(_WEIGHTS * _DOMINANT_SHARE / narrow)] + [narrow] * self.depth
        return widths if self.dominant == "first" else widths[::-1]


class _Pace(mx.operator.CustomOp):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self._depth = depth

    def forward(self, is_train: bool, req: Any, in_data: Any, out_data: Any, aux: Any) -> None:
        time.sleep(_FORWARD_SECONDS / self._depth)
        self.assign(out_data[0], req[0], in_data[0])

    def backward(
        self, req: Any, out_grad: Any, in_data: Any, out_data: Any, in_grad: Any, aux: Any
    ) -> None:
        time.sleep(_BACKWARD_SECONDS / self._depth)
        self.assign(in_grad[0], req[0], out_grad[0])


@mx.operator.register(_OPERATOR)
class _PaceProperties(mx.operator.CustomOpProp):
    def __init__(self, depth: str) -> None:  # MXNet passes an operator's arguments as text
        super().__init__()
        self._depth = int(depth)

    def create_operator(self, ctx: Any, shapes: Any, dtypes: Any) -> _Pace:
        return _Pace(self._depth)
