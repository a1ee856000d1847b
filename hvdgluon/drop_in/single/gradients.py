"""After backward, every gradient is the single process's.

A split call's backward pass is scaled by the number of ranks, and the ranks average. So a use of a
parameter outside a call, which every rank computes in full, counts once.
"""

import weakref
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from hvdgluon.comm.job import current_group
from hvdgluon.drop_in.single.exchange import pack, probe
from hvdgluon.drop_in.single.plan import like
from hvdgluon.errors import UsageError
from hvdgluon.hooks import replace
from hvdgluon.tensors import custom_op
from hvdgluon.tensors.arrays import arrays_in, classic
from hvdgluon.tensors.rows import Rows, add_rows, read_rows
from hvdgluon.trainers.batch_norm.operator import Description
from hvdgluon.users_code import is_mentioned
from kvstore.native import row_sparse

if TYPE_CHECKING:
    from hvdgluon.drop_in.single.session import Session

_OP_TYPE = "hvdgluon_mean_gradient"
_WHAT = "the loss or the weights"


class Gradients:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._parameters: weakref.WeakKeyDictionary[Parameter, None] = weakref.WeakKeyDictionary()
        self._passes = 0
        self._has_higher_order = False
        self._has_split_since_backward = self._has_split = False
        replace(mx.autograd, "backward", self._backward)
        replace(NDArray, "backward", self._backward)
        replace(mx.autograd, "grad", self._grad)

    @property
    def obstacle(self) -> str | None:
        """To splitting a recorded call. The first backward pass shows what the script needs."""
        if self._has_higher_order or self._mentions_higher_order:
            return "the script takes gradients of gradients"
        return None if self._passes else "no backward pass followed"

    @cached_property
    def _mentions_higher_order(self) -> bool:
        """A penalty may come only in some steps, and its call must be whole by then."""
        return is_mentioned(r"create_graph\s*=\s*(?!False)")

    def note_split(self, parameters: Iterable[Parameter]) -> None:
        self._parameters.update(dict.fromkeys(parameters))
        self._has_split_since_backward = self._has_split = True

    def _backward(self, backward: Any, heads: Any, *args: Any, **options: Any) -> None:
        weights = [(w, p) for p in self._parameters if p._grad for w in p._data]
        # MXNet's only sign that backward has reached a weight is the flag that a step clears.
        were_fresh = [weight for weight, _ in weights if weight._fresh_grad]
        for weight in were_fresh:
            weight._fresh_grad = False
        try:
            backward(heads, *args, **options)
            reached = [weight for weight, _ in weights if weight._fresh_grad]
        finally:
            for weight in were_fresh:
                weight._fresh_grad = True
        if self._note_pass() and reached:
            gradients = {
                id(weight): gradient
                for parameter in self._parameters
                for weight, gradient in zip(
                    parameter._data or (), parameter._grad or (), strict=False
                )
            }
            watched = [reached[self._passes % len(reached)], reached[-1]]
            self._average([gradients[id(w)] for w in reached], [*arrays_in(heads), *watched])

    def _grad(
        self,
        grad: Any,
        heads: Any,
        variables: Any,
        head_grads: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        train_mode: bool = True,
    ) -> Any:
        self._has_higher_order |= create_graph
        if create_graph and self._has_split_since_backward:
            raise UsageError(
                "create_graph=True cannot go through a net call that has been split. Use it once "
                "before the first backward pass, and the calls in training stay whole."
            )
        found = grad(heads, variables, head_grads, retain_graph, create_graph, train_mode)
        if self._note_pass() and not create_graph:
            self._average(list(arrays_in(found)), list(arrays_in(heads)))
        return found

    def _note_pass(self) -> bool:
        self._session.has_begun = True
        self._passes, self._has_split_since_backward = self._passes + 1, False
        return self._has_split

    def _average(self, gradients: Sequence[NDArray], equal: Sequence[NDArray]) -> None:
        exchange, arrays = self._session.exchange, list(map(classic, gradients))
        is_flat = [a.stype == "default" and a.dtype != np.float64 for a in arrays]
        with mx.autograd.pause():
            flat = [array for array, fits in zip(arrays, is_flat, strict=True) if fits]
            exchange.average(flat, _WHAT, probe(equal))
            if not (others := [a for a, fits in zip(arrays, is_flat, strict=True) if not fits]):
                return
            everyone = exchange.gather(pack([tuple(read_rows(a)) for a in others]), _WHAT)
            for array, parts in zip(others, zip(*everyone, strict=True), strict=True):
                ids, total = add_rows([Rows(*part) for part in parts])
                if array.stype == "default":
                    array[:] = total / exchange.size
                else:
                    row_sparse(ids, total / exchange.size, array.shape).copyto(array)


def with_mean_gradient(array: NDArray) -> NDArray:
    """The same values. In backward, the ranks' gradients become the single process's."""
    flat = classic(array).reshape(-1)  # which is never in oneDNN's blocked layout
    unused = [mx.nd.zeros(1, flat.context) for _ in range(4)]
    result = custom_op.call(mx.nd, flat, *unused, op_type=_OP_TYPE, layer=0)
    return like(array, result.astype(array.dtype, copy=False).reshape(array.shape))


def with_scaled_gradient(array: NDArray, factor: int) -> NDArray:
    is_float = np.dtype(array.dtype).kind == "f"
    return mx.nd.contrib.gradientmultiplier(array, scalar=factor) if is_float else array


@mx.operator.register(_OP_TYPE)
class _Description(Description):
    """It has batch norm's inputs, so that the engine keeps their sums in one order."""

    def infer_shape(self, in_shape: list[list[int]]) -> tuple[list, list, list]:
        return in_shape[:3], in_shape[:1], [[1], [1]]

    def infer_type(self, in_type: list[Any]) -> tuple[list, list, list]:
        return in_type[:3], in_type[:1], [np.float32] * 2

    def create_operator(self, *_: Any) -> Any:
        return _MeanGradient()


class _MeanGradient(mx.operator.CustomOp):
    def forward(self, is_train: bool, req: Any, in_data: Any, out_data: Any, aux: Any) -> None:
        self._write(out_data[0], req[0], in_data[0].asnumpy())

    def backward(
        self, req: Any, out_grad: Any, in_data: Any, out_data: Any, in_grad: Any, aux: Any
    ) -> None:
        group, values = current_group(), out_grad[0].asnumpy()
        values = values.astype(np.promote_types(values.dtype, np.float32)) / group.size
        group.operator_sums.sum(0, values)
        self._write(in_grad[0], req[0], values)

    @staticmethod
    def _write(array: NDArray, how: str, values: np.ndarray) -> None:
        if how != "null":
            classic(array)._sync_copyfrom(values + array.asnumpy() if how == "add" else values)
