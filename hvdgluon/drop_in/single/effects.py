"""Watching one whole call for anything that a split call would do differently.

The trial compares only the outputs. What else a call does shows here, in a call that the script
has asked for, so that watching leaves no trace.
"""

import gc
import random
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter
from mxnet.ndarray import NDArray

from hvdgluon.drop_in.single.plan import Nest
from hvdgluon.drop_in.single.variables import VariableWatch
from hvdgluon.hooks import replaced
from hvdgluon.tensors.arrays import arrays_in
from hvdgluon.tensors.watching import hybridized_operators, listen_to_operators
from hvdgluon.trainers.batch_norm.operator import is_true

_RANDOM = re.compile(
    r"_(random|sample)_|_shuffle|_npi_(uniform|normal|bernoulli|choice|multinomial|gamma$|"
    r"exponential|laplace|logistic|gumbel|pareto|powerd|rayleigh|weibull|random|shuffle)"
)
# Their backward pass is not the derivative of their forward pass.
_OWN_BACKWARD = re.compile(r"Custom$|\w+Output$|MakeLoss|make_loss|IdentityAttachKLSparseReg")
_BATCH_NORM = re.compile(r"(_contrib_)?(Sync|CuDNN)?BatchNorm")


class Effects:
    def __init__(self) -> None:
        self.obstacle: str | None = None
        """Why the call cannot be split."""
        self.has_dropout = False
        self.has_local_batch_norm = False
        self.parameters: dict[Parameter, None] = {}
        self.operators: set[str] = set()
        self._made: set[int] = set()
        self._handed: set[int] = set()
        self._thread: int | None = threading.get_ident()
        self._generators = _generator_states()

    def watch(self, net: Block, inputs: Sequence[NDArray], call: Callable[[], Any]) -> Any:
        self._handed.update(map(id, inputs))
        references = list(map(sys.getrefcount, inputs))
        with ExitStack() as hooks:
            hooks.enter_context(listen_to_operators(self._on_operator, replaced))
            for owner, name, listener in (
                (NDArray, "__init__", lambda array, *_: self._made.add(id(array))),
                (NDArray, "asnumpy", lambda *_: self._object("reads values into Python")),
                (Parameter, "set_data", lambda *_: self._object("writes to a parameter")),
                (mx.autograd.Function, "__call__", lambda *_: self._object("has its own backward")),
            ):
                hooks.enter_context(replaced(owner, name, self._before(listener)))
            hooks.enter_context(replaced(NDArray, "__del__", self._free))
            hooks.enter_context(replaced(Parameter, "_finish_deferred_init", self._initialize))
            for name in ("data", "row_sparse_data"):
                hooks.enter_context(replaced(Parameter, name, self._read_parameter))
            with VariableWatch() as variables:
                outputs = Nest(call())
            if variables.has_changed:
                self._object("changes a variable of the script")
            if self._is_kept(inputs, references, outputs.arrays):
                gc.collect()
                if self._is_kept(inputs, references, outputs.arrays):
                    self._object("keeps an array for later")
        self._note_generators()
        for name, attributes in hybridized_operators(net):
            self._note_operator({name}, attributes)
        return outputs.with_arrays(outputs.arrays)

    def _is_kept(
        self, inputs: Sequence[NDArray], references: list[int], outputs: list[NDArray]
    ) -> bool:
        """An array has no weak references, so its count tells whether anything else holds it."""
        returned = list(map(id, outputs))
        counts = [*map(sys.getrefcount, inputs), *map(sys.getrefcount, outputs)]
        before = [*references, *[1] * len(outputs)]
        keys = [*map(id, inputs), *returned]
        return bool(self._made.difference(returned)) or any(
            count > earlier + returned.count(key)
            for index, (key, count, earlier) in enumerate(zip(keys, counts, before, strict=True))
            if index < len(inputs) or key in self._made
        )

    def _object(self, reason: str) -> None:
        self.obstacle = self.obstacle or f"it {reason}"

    def _before(self, listener: Callable[..., None]) -> Callable[..., Any]:
        def wrapper(original: Any, *args: Any, **options: Any) -> Any:
            if threading.get_ident() == self._thread:
                listener(*args)
            return original(*args, **options)

        return wrapper

    def _free(self, free: Any, array: NDArray) -> None:
        self._made.discard(id(array))
        free(array)

    def _initialize(self, initialize: Any, parameter: Parameter) -> None:
        self._note_generators()
        thread, self._thread = self._thread, None
        try:
            initialize(parameter)
        finally:
            self._thread, self._generators = thread, _generator_states()

    def _read_parameter(self, read: Any, parameter: Parameter, *args: Any, **options: Any) -> Any:
        array = read(parameter, *args, **options)
        if threading.get_ident() == self._thread:
            self.parameters[parameter] = None
            self._handed.add(id(array))
        return array

    def _note_generators(self) -> None:
        if _generator_states() != self._generators:
            self._object("draws random numbers")

    def _on_operator(self, names: set[str], inputs: Any, attributes: Any, output: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        self.operators |= names
        self._note_operator(names, attributes)
        if not self._made.issuperset(map(id, arrays_in(output))):
            self._object("writes to an array from outside")
        foreign = (a for a in inputs if id(a) not in self._made and id(a) not in self._handed)
        if mx.autograd.is_recording() and any(map(takes_gradient, foreign)):
            self._object("uses a recorded array that is no argument")

    def _note_operator(self, names: set[str], attributes: dict[str, Any]) -> None:
        if any(map(_RANDOM.match, names)) or attributes.get("mode") == "always":
            self._object("draws random numbers")
        if name := next(filter(_OWN_BACKWARD.match, sorted(names)), None):
            self._object(f"uses the operator {name}")
        if any(map(_BATCH_NORM.match, names)) and not is_true(attributes.get("use_global_stats")):
            self.has_local_batch_norm = True
        rate = attributes.get("p", 0.5 if "Dropout" in names else 0)
        if (names & {"Dropout", "RNN"} and float(rate)) or attributes.get("act_type") == "rrelu":
            self.has_dropout = True


@contextmanager
def path_taken() -> Iterator[set[Any]]:
    """The parameters and the operators' names that a call uses. It costs little."""
    used: set[Any] = set()
    thread = threading.get_ident()

    def note(items: Any) -> None:
        if threading.get_ident() == thread:
            used.update(items)

    def read(original: Any, parameter: Parameter, *args: Any, **options: Any) -> Any:
        note([parameter])
        return original(parameter, *args, **options)

    with (
        listen_to_operators(lambda names, *_: note(names), replaced),
        replaced(Parameter, "data", read),
    ):
        yield used


def takes_gradient(array: NDArray) -> bool:
    """For an array that a recorded operator has used: whether backward may go on from it."""
    with suppress(mx.MXNetError):
        graph = mx.autograd.get_symbol(array)
        return graph.get_children() is not None or array.grad is not None
    return False


@contextmanager
def local_batch_norm_watch(net: Block) -> Iterator[Effects]:
    """Only the operators are noted."""
    effects = Effects()
    with listen_to_operators(effects._on_operator, replaced):
        yield effects
    for name, attributes in hybridized_operators(net):
        effects._note_operator({name}, attributes)


def _generator_states() -> tuple[Any, ...]:
    state = np.random.get_state(legacy=False)["state"]
    return state["key"].tobytes(), state["pos"], random.getstate()
