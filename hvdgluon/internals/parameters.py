"""Gluon parameters: their gradient arrays, freshness flags and deferred initialisation."""

import gc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import mxnet as mx
from mxnet.gluon import Block, Parameter, contrib, nn, rnn
from mxnet.gluon.utils import shape_is_known
from mxnet.ndarray import NDArray


def is_initialized(parameter: Parameter) -> bool:
    """Gluon tells only by raising."""
    return parameter._data is not None


def is_deferred(parameter: Parameter) -> bool:
    return parameter._data is None and bool(parameter._deferred_init)


def by_place(net: Block) -> dict[str, Parameter]:
    """Under the names that save_parameters uses, which do not depend on the order of creation."""
    return net._collect_params_with_prefix()


def places_in_net(parameters: Sequence[Parameter], prefix: str | None) -> list[str]:
    """Their `by_place` names in the block that holds just these, or else their own names.

    A trainer is not given its net. `prefix` is that of the net's collect_params().
    """
    wanted = set(parameters)
    blocks = (item for item in gc.get_objects() if issubclass(type(item), Block))
    candidates = [b for b in blocks if prefix in (None, vars(b).get("_prefix")) and vars(b)]
    found = [places for places in map(by_place, candidates) if set(places.values()) == wanted]
    outermost = max(found, key=lambda places: len(min(places)), default={})
    names = {parameter: place for place, parameter in outermost.items()}
    return [names.get(parameter, parameter.name) for parameter in parameters]


def process_has_dropout() -> bool:
    """A trainer is given parameters, and no parameter leads to a dropout layer."""
    cells = (rnn.DropoutCell, rnn.ZoneoutCell, contrib.rnn.VariationalDropoutCell)
    kinds = [nn.Dropout, rnn.RNN, rnn.LSTM, rnn.GRU, *cells]
    for kind in kinds:  # grows as it goes
        kinds += kind.__subclasses__()
    # Each instance refers to its class.
    layers = [item for item in gc.get_referrers(*kinds) if type(item) in kinds]
    return any(
        isinstance(x, cells) or vars(x).get("_rate") or vars(x).get("_dropout") for x in layers
    )


def storage_types(parameter: Parameter) -> tuple[str, str]:
    """Of the weight and of the gradient, known even before there are arrays."""
    return parameter._stype, parameter._grad_stype


def gradient_lists(parameters: Sequence[Parameter]) -> list[list[NDArray] | None]:
    """Gluon replaces such a list on cast, reset_ctx, initialize and a change of grad_req."""
    return [parameter._grad for parameter in parameters]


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


def mark_used(parameter: Parameter) -> None:
    for weight in parameter._data:
        weight._fresh_grad = False


def zero_gradients(parameter: Parameter) -> None:
    """Parameter.zero_grad fails on the arrays of `mx.np`."""
    for gradient in parameter._grad or ():
        classic = gradient.as_nd_ndarray()
        mx.nd.zeros_like(classic, out=classic)


def set_fresh_gradient(parameter: Parameter, value: NDArray) -> None:
    """As if backward had produced `value` on the first context, and run on no other."""
    zero_gradients(parameter)
    mark_used(parameter)
    value.copyto(parameter._grad[0].as_nd_ndarray())
    parameter._data[0]._fresh_grad = True


def finish_init(parameter: Parameter, shape: tuple[int, ...]) -> None:
    """Initialise a deferred parameter without the forward pass that Gluon waits for."""
    parameter.shape = shape
    parameter._finish_deferred_init()


def finish_init_if_possible(parameter: Parameter) -> None:
    """set_data on a deferred parameter only notes the value down."""
    if is_deferred(parameter) and shape_is_known(parameter.shape):
        parameter._finish_deferred_init()


def around_deferred_init(parameter: Parameter, scope: Callable[[], AbstractContextManager]) -> None:
    """Run the coming initialisation, which Gluon offers no hook for, inside `scope()`."""
    parameter._finish_deferred_init = _ScopedInit(parameter, scope)


class _ScopedInit:
    """A class and not a closure, so that a deep copy of the net initialises its own parameters."""

    def __init__(self, parameter: Parameter, scope: Callable[[], AbstractContextManager]) -> None:
        self.parameter = parameter
        self.scope = scope

    def __call__(self) -> None:
        del self.parameter._finish_deferred_init
        if self.parameter._deferred_init:
            with self.scope():
                self.parameter._finish_deferred_init()
