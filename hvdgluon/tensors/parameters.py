"""Gluon parameters: their gradient arrays, freshness flags and deferred initialisation."""

import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter
from mxnet.gluon.utils import shape_is_known
from mxnet.ndarray import NDArray

from hvdgluon.hooks import Hook
from hvdgluon.storage.codec import read
from hvdgluon.tensors.blocks import blocks_around, blocks_in, own_parameters

_GRADIENTS = operator.attrgetter("_grad")


def is_initialized(parameter: Parameter) -> bool:
    """Gluon tells only by raising."""
    return parameter._data is not None


def is_deferred(parameter: Parameter) -> bool:
    return parameter._data is None and bool(parameter._deferred_init)


def has_trainer(parameter: Parameter) -> bool:
    return parameter._trainer is not None


def is_on_gpu(parameter: Parameter) -> bool:
    return any(ctx.device_type == "gpu" for ctx in parameter._ctx_list or ())


def context_count(parameter: Parameter) -> int:
    """Zero before initialize()."""
    return len(parameter.list_ctx()) if is_initialized(parameter) or is_deferred(parameter) else 0


def by_place(net: Block) -> dict[str, Parameter]:
    """Under the names that save_parameters uses, which do not depend on the order of creation."""
    return net._collect_params_with_prefix()


def places_in_net(parameters: Sequence[Parameter], prefix: str | None) -> list[str]:
    """Their `by_place` names in the block that holds just these, or else their own names.

    A trainer is not given its net. `prefix` is that of the net's collect_params().
    """
    wanted = set(parameters)
    candidates = [b for b in blocks_around(parameters) if prefix in (None, vars(b).get("_prefix"))]
    found = [places for places in map(by_place, candidates) if set(places.values()) == wanted]
    outermost = max(found, key=lambda places: len(min(places)), default={})
    names = {parameter: place for place, parameter in outermost.items()}
    return [names.get(parameter, parameter.name) for parameter in parameters]


def storage_types(parameter: Parameter) -> tuple[str, str]:
    """Of the weight and of the gradient, known even before there are arrays."""
    return parameter._stype, parameter._grad_stype


class ChangeDetector:
    """Notices when Gluon replaces gradient arrays: on cast, reset_ctx, initialize and grad_req."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._parameters = parameters
        self._seen: list[list[NDArray] | None] | None = None

    def has_changed(self) -> bool:
        """Since the last call of `accept`."""
        current = map(_GRADIENTS, self._parameters)
        return self._seen is None or not all(map(operator.is_, current, self._seen))

    def accept(self) -> None:
        self._seen = list(map(_GRADIENTS, self._parameters))

    def forget(self) -> None:
        self._seen = None


def gradient_arrays(parameter: Parameter) -> list[NDArray] | None:
    """None if it is frozen, or not initialised yet."""
    return parameter._grad


def weight_arrays(parameter: Parameter) -> list[NDArray]:
    """On all contexts, without any of the hooks that a script's read would run."""
    return parameter._data


def read_weight(parameter: Parameter) -> np.ndarray:
    return read(whole_weight(parameter))


def whole_weight(parameter: Parameter) -> NDArray:
    """On the first context. A row_sparse one may have to come from the servers."""
    if parameter._stype == "default":
        return parameter.list_data()[0]
    return parameter._data[0] if parameter._trainer is None else parameter._reduce()


def set_weight(parameter: Parameter, values: np.ndarray) -> None:
    create = mx.np.array if mx.util.is_np_array() else mx.nd.array
    with mx.autograd.pause():
        parameter.set_data(create(values, ctx=mx.cpu(), dtype=values.dtype))
    finish_init_if_possible(parameter)


def initializations(parameters: Sequence[Parameter]) -> list[object]:
    """Objects that Gluon replaces whenever it initialises a parameter anew."""
    return [parameter._ctx_list for parameter in parameters]


def set_grad_req(parameter: Parameter, grad_req: str) -> None:
    """Between 'write' and 'add'. Gluon's setter would replace the gradient arrays."""
    if parameter._data is None:
        parameter.grad_req = grad_req
        return
    fresh = freshness(parameter)
    parameter._grad, parameter._grad_req = list(parameter._grad), grad_req
    mx.autograd.mark_variables(parameter._data, parameter._grad, grad_req)
    for weight, flag in zip(parameter._data, fresh, strict=True):
        weight._fresh_grad = flag


def freshness(parameter: Parameter) -> list[bool]:
    """For each context, whether backward has written the gradient since the last update."""
    return [bool(weight._fresh_grad) for weight in parameter._data]


def written_gradients(parameter: Parameter) -> list[NDArray]:
    """Those of the contexts that had samples. The others hold an earlier step's."""
    gradients = parameter.list_grad()
    if parameter.grad_req == "add" or len(gradients) == 1:
        return gradients
    fresh = freshness(parameter)
    return [g for g, written in zip(gradients, fresh, strict=True) if written] or gradients


def mark_used(parameter: Parameter) -> None:
    for weight in parameter._data:
        weight._fresh_grad = False


def mark_fresh(parameter: Parameter, everywhere: bool = False) -> None:
    """As if backward had run on the first context, or on all."""
    for weight in parameter._data[: None if everywhere else 1]:
        weight._fresh_grad = True


def zero_gradients(parameter: Parameter) -> None:
    """Parameter.zero_grad fails on the arrays of `mx.np`."""
    for gradient in parameter._grad or ():
        zero_array(gradient)


def zero_array(array: NDArray) -> None:
    classic = array.as_nd_ndarray()
    mx.nd.zeros_like(classic, out=classic)


def set_fresh_gradient(parameter: Parameter, value: NDArray) -> None:
    """As if backward had produced `value` on the first context, and run on no other."""
    zero_gradients(parameter)
    mark_used(parameter)
    value.copyto(parameter._grad[0].as_nd_ndarray())
    mark_fresh(parameter)


def finish_init_if_possible(parameter: Parameter) -> None:
    """set_data on a deferred parameter only notes the value down."""
    if is_deferred(parameter) and shape_is_known(parameter.shape):
        parameter._finish_deferred_init()


class AroundDeferredInit(Hook):
    """Runs the coming initialisation inside `scope()`."""

    method = "_finish_deferred_init"

    def __init__(self, parameter: Parameter, scope: Callable[[], AbstractContextManager]) -> None:
        super().__init__(parameter)
        self.scope = scope

    def __call__(self) -> None:
        self.remove()
        if self.owner._deferred_init:
            with self.scope():
                self.call_original()


class BiasGradient(Hook):
    """With oneDNN, a Dense layer writes its bias's gradient only together with its weight's.

    So while only the weight is frozen, it gets a gradient array that Gluon does not know of.
    """

    method = "data"

    def __init__(self, weight: Parameter, bias: Parameter) -> None:
        super().__init__(weight)
        self._bias = bias
        self._marked: list[NDArray] | None = None

    def __call__(self, *args: Any, **options: Any) -> Any:
        array, weight = self.call_original(*args, **options), self.owner
        if weight._grad is None and weight._data is not self._marked:
            self._mark(weight._data)
        return array

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_marked": None}

    def _mark(self, arrays: list[NDArray]) -> None:
        if self._bias.grad_req != "null" and not is_on_gpu(self.owner):
            with mx.autograd.pause():
                mx.autograd.mark_variables(arrays, [array.copy() for array in arrays])
            self._marked = arrays


def let_biases_train(parameters: Sequence[Parameter], others: Sequence[Parameter]) -> None:
    """The weight of a bias among `parameters` may be one of the `others`."""
    weights = {p.name: p for p in (*others, *parameters) if len(p.shape or ()) == 2}
    for bias in (p for p in parameters if p.name.endswith("bias")):
        if weight := weights.get(bias.name.removesuffix("bias") + "weight"):
            BiasGradient(weight, bias)


def rest_of_net(parameters: Sequence[Parameter]) -> list[Parameter]:
    """The other parameters of the blocks around these. A trainer is not given its net."""
    inside = {inner for block in blocks_around(parameters) for inner in blocks_in(block)}
    found = {p for block in inside for p in own_parameters(block)}
    return sorted(found.difference(parameters), key=lambda parameter: parameter.name)
