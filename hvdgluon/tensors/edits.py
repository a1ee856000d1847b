"""What a script does by hand to the gradients and weights that a trainer was handed.

Before the sum, a gradient is one rank's share. A linear edit that all ranks make alike is right on
a share, and clipping is not. MXNet tells of neither, so those arrays get a subclass that does.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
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
_SCALINGS = {"__mul__", "__rmul__", "__imul__", "__truediv__", "__itruediv__"}
_NOT_READS = {
    *_SCALINGS,
    "__setitem__",
    "zero_grad",
    "_note_forward",
    "state_dict",
    "load_state_dict",
}
_LIBRARIES = ("mxnet", "gluonnlp", "hvdgluon")
_HANDLE = vars(NDArrayBase)["handle"]

_watched: dict[int, tuple["EditLog", Parameter]] = {}
"""By the id of an array, which has no room for attributes."""


class EditLog:
    def __init__(self, watches_gradients: bool) -> None:
        self._watches_gradients = watches_gradients
        self.is_paused = False
        """While the trainer itself works on the arrays."""
        self.has_read_gradients = False
        self.has_written_weights = False
        self._factors: list[float] = []
        self._before: dict[int, tuple[NDArray, NDArray]] = {}
        """By id, each gradient that was used once one had been read, and a copy from before."""
        self._arrays: dict[Parameter, list[NDArray]] = {}

    def watch(self, parameter: Parameter) -> None:
        """The arrays that it has now."""
        self.release(parameter)
        gradients = parameter._grad or []
        weights = parameter._data if gradients and parameter._stype == "default" else []
        gradients = gradients if self._watches_gradients else []
        self._arrays[parameter] = [*gradients, *weights]
        for arrays, subclass in ((gradients, _gradient_class), (weights, _weight_class)):
            for array in arrays:
                array.__class__ = subclass(_stock_class(array))
                _watched[id(array)] = self, parameter

    def release(self, parameter: Parameter) -> None:
        for array in self._arrays.pop(parameter, ()):
            array.__class__ = _stock_class(array)
            _watched.pop(id(array), None)

    def factors(self) -> list[float] | None:
        """The least and the greatest by which the script has scaled the gradients that it read."""
        self.note_factors()
        return [min(self._factors), max(self._factors)] if self._factors else None

    def note_factors(self) -> None:
        """Call it before backward adds to the gradients. Any edit but a scaling tells nothing."""
        was_paused, self.is_paused = self.is_paused, True
        found = [_factor(old.asnumpy(), new.asnumpy()) for new, old in self._before.values()]
        if None not in found:
            self._factors += [f for f in found if f is not None and not math.isnan(f)]
        self._before, self.is_paused = {}, was_paused

    def note_use(self, gradient: NDArray) -> None:
        if self.has_read_gradients and id(gradient) not in self._before:
            self.is_paused = True
            self._before[id(gradient)] = gradient, gradient.detach().copy()
            self.is_paused = False

    def restart(self) -> None:
        self.is_paused = self.has_read_gradients = self.has_written_weights = False
        self._before, self._factors = {}, []


def _factor(old: np.ndarray, new: np.ndarray) -> float | None:
    """NaN if any would do. For values that were clipped, it is that of the largest."""
    largest = np.abs(old).argmax()
    if not np.isfinite(old.flat[largest]) or not old.flat[largest] or not new.any():
        return math.nan
    if np.array_equal(old, new):
        return 1.0
    factor, limit = float(new.flat[largest] / old.flat[largest]), np.abs(new).max()
    is_scaled = np.allclose(new, factor * old, rtol=1e-3, atol=1e-6 * limit)
    return factor if is_scaled or np.array_equal(new, old.clip(-limit, limit)) else None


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
            log.note_use(gradient)
        return _HANDLE.__get__(gradient)

    def multiply(gradient: NDArray, other: Any) -> Any:
        if other is gradient and (log := _log_of_share(gradient)):
            log.has_read_gradients = True
        return stock.__mul__(gradient, other)

    def free(gradient: NDArray) -> None:
        gradient.__class__ = stock  # this module may be gone by the time that Python exits
        stock.__del__(gradient)

    return _subclass(stock, {"handle": property(handle), "__mul__": multiply, "__del__": free})


@functools.cache
def _weight_class(stock: Any) -> type:
    def writing(name: str) -> Callable[..., Any]:
        def write(weight: NDArray, *args: Any) -> Any:
            log, _ = _watched.get(id(weight)) or (None, None)
            if log and not log.is_paused:
                log.has_written_weights = True
            return getattr(stock, name)(weight, *args)

        return write

    def gradient(weight: NDArray) -> Any:
        """MXNet would make a new array, which nobody watches."""
        _, parameter = _watched.get(id(weight)) or (None, None)
        pairs = zip(parameter._data, parameter._grad or (), strict=False) if parameter else ()
        found = [grad for own, grad in pairs if own is weight]
        return found[0] if found else stock.grad.fget(weight)

    names = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
    return _subclass(stock, {"grad": property(gradient)} | {name: writing(name) for name in names})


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
