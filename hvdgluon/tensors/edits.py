"""What a script does by hand to the gradients and weights that a trainer was handed.

Before the sum, a gradient is one rank's share. A linear edit that all ranks make alike is right on
a share, and clipping is not. MXNet tells of neither, so those arrays get a subclass that does.
"""

import functools
import inspect
from collections.abc import Callable
from numbers import Real
from typing import Any

from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray
from mxnet.ndarray._internal import NDArrayBase

from hvdgluon.errors import UsageError
from hvdgluon.tensors.parameters import freshness

CLIPPING_CURE = (
    "Pass the trainer clip_norm=, or the optimizer clip_gradient=. Or call "
    "trainer.allreduce_grads(), clip the sum, and call trainer.update() in place of step()."
)
_CLIPS = {"clip", "clip_global_norm", "clip_grad_global_norm"}
_READS = {"_imperative_invoke", "asnumpy", "reshape"}
_NOT_READS = {"scale", "__setitem__", "zero_grad", "_note_forward"}
_LIBRARIES = ("mxnet", "gluonnlp", "hvdgluon")
_HANDLE = vars(NDArrayBase)["handle"]

_watched: dict[int, tuple["EditLog", Parameter]] = {}
"""By the id of an array, which has no room for attributes."""


class EditLog:
    def __init__(self) -> None:
        self.is_paused = False
        """While the trainer itself works on the arrays."""
        self.has_read_gradients = False
        self.has_written_weights = False
        self.factors: list[Any] = []
        """Those by which a gradient has been scaled: numbers, or arrays of one value."""
        self.product_factors: list[Any] = []
        """Those of products, which count once a gradient is assigned to."""
        self._arrays: dict[Parameter, list[NDArray]] = {}

    def watch(self, parameter: Parameter) -> None:
        """The arrays that it has now."""
        self.release(parameter)
        gradients = parameter._grad or []
        weights = parameter._data if gradients and parameter._stype == "default" else []
        self._arrays[parameter] = [*gradients, *weights]
        for arrays, subclass in ((gradients, _gradient_class), (weights, _weight_class)):
            for array in arrays:
                array.__class__ = subclass(_stock_class(array))
                _watched[id(array)] = self, parameter

    def release(self, parameter: Parameter) -> None:
        for array in self._arrays.pop(parameter, ()):
            array.__class__ = _stock_class(array)
            _watched.pop(id(array), None)

    def distinct_factors(self) -> list[float]:
        return sorted(
            {f.asnumpy().item() if isinstance(f, NDArray) else float(f) for f in self.factors}
        )

    def restart(self) -> None:
        self.is_paused = self.has_read_gradients = self.has_written_weights = False
        self.factors, self.product_factors = [], []


class _SameAsStock(type):
    """MXNet tells its arrays apart with `type(value) == self.__class__` and the like."""

    def __eq__(cls, other: object) -> bool:
        return cls.__base__ is (other.__base__ if type(other) is _SameAsStock else other)

    def __hash__(cls) -> int:
        return hash(cls.__base__)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.__bases__)

    def __call__(cls, *args: Any, **options: Any) -> Any:
        return cls.__bases__[0](*args, **options)  # for a slice or a reshaped view


def _stock_class(array: NDArray) -> Any:
    return type(array).__base__ if type(type(array)) is _SameAsStock else type(array)


def _subclass(stock: type, members: dict[str, Any]) -> type:
    return _SameAsStock(stock.__name__, (stock,), {"__slots__": (), **members})


def _log_of_share(gradient: NDArray) -> EditLog | None:
    """None if it holds the global sum, or a gradient that an update has used."""
    log, parameter = _watched.get(id(gradient)) or (None, None)
    return log if log and not log.is_paused and any(freshness(parameter)) else None


@functools.cache
def _gradient_class(stock: Any) -> type:
    def handle(gradient: NDArray) -> Any:
        """Every operator asks for it."""
        if log := _log_of_share(gradient):
            _note_use(log)
        return _HANDLE.__get__(gradient)

    def scaling(name: str, kind: str) -> Callable[..., Any]:
        def scale(gradient: NDArray, other: Any) -> Any:
            result = getattr(stock, name)(gradient, other)
            if log := _log_of_share(gradient):
                if isinstance(other, Real) or getattr(other, "size", 0) == 1:
                    getattr(log, kind).append(other)
                elif other is gradient:
                    log.has_read_gradients = True
            return result

        return scale

    def assign(gradient: NDArray, key: Any, value: Any) -> None:
        stock.__setitem__(gradient, key, value)
        if log := _log_of_share(gradient):
            log.factors += log.product_factors
            log.product_factors = []

    def free(gradient: NDArray) -> None:
        gradient.__class__ = stock  # this module may be gone by the time that Python exits
        stock.__del__(gradient)

    members = {name: scaling(name, "factors") for name in ("__imul__", "__itruediv__")}
    members |= {name: scaling(name, "product_factors") for name in ("__mul__", "__truediv__")}
    members |= {"__setitem__": assign, "__del__": free}
    return _subclass(stock, {"handle": property(handle), **members})


@functools.cache
def _weight_class(stock: Any) -> type:
    def writing(name: str) -> Callable[..., Any]:
        def write(weight: NDArray, *args: Any) -> Any:
            log, _ = _watched.get(id(weight)) or (None, None)
            if log and not log.is_paused:
                log.has_written_weights = True
            return getattr(stock, name)(weight, *args)

        return write

    names = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
    return _subclass(stock, {name: writing(name) for name in names})


def _note_use(log: EditLog) -> None:
    """By the library functions between the script and the array, so under any imported name."""
    frame, functions = inspect.currentframe(), set()
    while frame and str(frame.f_globals.get("__name__")).startswith(_LIBRARIES):
        functions.add(frame.f_code.co_name)
        frame = frame.f_back
    if clips := functions & _CLIPS:
        raise UsageError(
            f"Before step(), grad() holds only this rank's share, so {max(clips)}() would not clip "
            f"the global gradient. {CLIPPING_CURE}"
        )
    if functions & _READS and not functions & _NOT_READS:
        log.has_read_gradients = True
