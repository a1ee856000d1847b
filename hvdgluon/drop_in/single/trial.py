"""Finding a call's plan by trying: its parts must give the rows of the whole.

The script's code runs in the mode of the real call, since nets branch on it. MXNet's engine runs in
predict mode, so dropout draws nothing. Batch norm takes the whole batch's moments, and the parts
get the same ones, as they will across the ranks.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter
from mxnet.ndarray import NDArray

from hvdgluon.drop_in.single.effects import local_batch_norm_watch
from hvdgluon.drop_in.single.plan import Nest, Place, Plan, cut
from hvdgluon.drop_in.single.reductions import Reduction, noting_reductions, reduces_the_batch
from hvdgluon.hooks import replaced
from hvdgluon.tensors.arrays import classic
from hvdgluon.tensors.blocks import blocks_in
from hvdgluon.trainers.batch_norm.operator import inferring_with

MIXES = "its samples depend on each other"
UNCLEAR = "its outputs did not tell the samples apart"
_MOST_LAYOUTS = 16
_TINY_WEIGHT = 0.01
_Outputs = tuple[str, list[np.ndarray]]


class Trial:
    def __init__(self, net: Block, inputs: Nest, call: Callable[..., Any]) -> None:
        self._net, self._inputs, self._call = net, inputs, call
        self._moments: list[np.ndarray] = []
        self._reductions: list[Reduction] = []
        self._replay: Iterator[np.ndarray] | None = None
        self._attributes = [(block, dict(vars(block))) for block in blocks_in(net)]

    def run(self, parameters: Sequence[Parameter], ranks: int) -> Plan | str:
        """The plan, or why there is none."""
        is_training = mx.autograd.is_training()
        with ExitStack() as stack:
            stack.callback(self._restore_attributes)
            stack.enter_context(_with_open_gates(parameters))
            stack.enter_context(mx.autograd.predict_mode())
            if is_training:
                stack.enter_context(replaced(mx.autograd, "is_training", _always))
                stack.enter_context(inferring_with(self._moments_of))
            with (
                local_batch_norm_watch(self._net) as effects,
                noting_reductions() as self._reductions,
            ):
                whole = self._outputs(self._inputs.arrays)
            if whole is None or not all(np.isfinite(output).all() for output in whole[1]):
                return UNCLEAR
            if is_training and effects.has_local_batch_norm:
                return "it has a batch norm that cannot span the ranks"
            for length, axes in itertools.islice(self._layouts(ranks), _MOST_LAYOUTS):
                if (found := self._try(whole, length, axes)) != MIXES:
                    return "it changes its own attributes" if self._has_changed() else found
        return MIXES

    def _layouts(self, ranks: int) -> Iterator[tuple[int, tuple[int | None, ...]]]:
        shapes = [array.shape for array in self._inputs.arrays]
        for length in dict.fromkeys(length for shape in shapes for length in shape[:2]):
            choices = [[*(i for i, n in enumerate(s[:3]) if n == length), None] for s in shapes]
            layouts = (axes for axes in itertools.product(*choices) if set(axes) != {None})
            if length >= ranks:
                yield from (
                    (length, axes) for axes in itertools.islice(layouts, _MOST_LAYOUTS // 2)
                )

    def _try(self, whole: _Outputs, length: int, axes: tuple[int | None, ...]) -> Plan | str:
        """A single sample is the part that shows mixing best."""
        parts: list[list[np.ndarray]] = []
        for rows in (slice(1, length), slice(0, 1)):
            self._replay = iter(self._moments)
            arrays = map(cut, self._inputs.arrays, axes, itertools.repeat(rows))
            with noting_reductions() as reductions:
                part = self._outputs(list(arrays))
            if not parts and reduces_the_batch(self._reductions, reductions):
                return MIXES
            if part is None or part[0] != whole[0] or (not parts and _is_no_part(whole, part)):
                return MIXES
            parts.append(part[1])
        fits = [_places(length, *each) for each in zip(whole[1], *parts, strict=True)]
        if not all(fits) or not any(place for places in fits for place in places):
            return MIXES
        places = tuple(each[0] for each in fits)
        outputs = zip(places, whole[1], parts[0], strict=True)
        is_clear = any(place and _is_clear(place, length, *both) for place, *both in outputs)
        if max(map(len, fits)) > 1 or not is_clear:
            return UNCLEAR
        squeezes = any(a.ndim != b.ndim for a, b in zip(whole[1], parts[1], strict=True))
        return Plan(axes, places, 1 + squeezes)

    def _outputs(self, arrays: Sequence[NDArray]) -> _Outputs | None:
        try:
            outputs = Nest(self._call(self._net, *self._inputs.with_arrays(arrays)))
            mx.nd.waitall()
            if all(array.stype == "default" for array in outputs.arrays):
                return outputs.form, [array.asnumpy() for array in outputs.arrays]
        except Exception:
            with suppress(Exception):
                mx.nd.waitall()  # or the engine would raise it in the script
        return None

    def _moments_of(self, own: np.ndarray) -> np.ndarray:
        if self._replay is None:
            self._moments.append(own)
            return own
        known = next(self._replay, own)
        return known if known.shape == own.shape else own

    def _has_changed(self) -> bool:
        return any(
            settings_of(block, before) != settings_of(block, vars(block))
            for block, before in self._attributes
        )

    def _restore_attributes(self) -> None:
        for block, before in self._attributes:
            for name in settings_of(block, vars(block)).keys() - before.keys():
                del vars(block)[name]
            vars(block).update({n: v for n, v in before.items() if isinstance(v, _SIMPLE)})


_SIMPLE = (int, float, str)


def settings_of(block: Block, attributes: dict[str, Any]) -> dict[str, Any]:
    """Those of a script's own class, on which its forward pass may branch."""
    if type(block).__module__.startswith("mxnet."):
        return {}
    return {n: v for n, v in attributes.items() if isinstance(v, _SIMPLE) and n not in _GLUONS}


_GLUONS = {*vars(mx.gluon.HybridBlock(prefix="")), "_counter", "_init_counter"}


def _always(_: Any) -> bool:
    return True


@contextmanager
def _with_open_gates(parameters: Sequence[Parameter]) -> Iterator[None]:
    """A weight that starts at zero would hide the branch behind it."""
    noise, saved = np.random.RandomState(0), []
    with mx.autograd.pause():
        for parameter in parameters:
            is_factor = parameter._grad and not parameter.name.endswith(("bias", "beta"))
            arrays = parameter._data if is_factor and parameter._stype == "default" else ()
            for array in map(classic, arrays):
                if np.abs((values := array.copy()).asnumpy()).max() < _TINY_WEIGHT:
                    saved.append((array, values))
                    other = noise.uniform(-1, 1, array.shape) / math.sqrt(
                        math.prod(array.shape[1:])
                    )
                    mx.nd.array(other, dtype=array.dtype).copyto(array)
    try:
        yield
    finally:
        with mx.autograd.pause():
            for array, values in saved:
                values.copyto(array)


def _is_no_part(whole: _Outputs, part: _Outputs) -> bool:
    return all(a.shape == b.shape for a, b in zip(whole[1], part[1], strict=True))


def _places(length: int, whole: np.ndarray, rest: np.ndarray, first: np.ndarray) -> list[Any]:
    """All that fit."""
    if whole.shape == rest.shape:
        return [None] if _is_close(whole, rest, whole) and _is_close(whole, first, whole) else []
    found = []
    for axis, size in enumerate(whole.shape):
        others = whole.shape[:axis], whole.shape[axis + 1 :]
        fits = rest.shape == (*others[0], size // length * (length - 1), *others[1])
        for order in ("alone",) if size == length else ("first", "last"):
            place = Place(axis, order)  # type: ignore[arg-type]
            if fold := place.fold(whole.shape, length) if fits or length == 2 else None:
                rows = whole.reshape(fold)
                if _is_close(rows[:, 1:], rest, whole) and _is_close(rows[:, :1], first, whole):
                    found.append(place)
    return found


def _is_clear(place: Place, length: int, whole: np.ndarray, rest: np.ndarray) -> bool:
    """Whether the samples' rows differ by far more than the part and the whole do."""
    rows = whole.reshape(place.fold(whole.shape, length) or ())
    spread = np.ptp(rows.astype(np.float64) if rows.dtype.kind != "f" else rows, axis=1).max()
    return bool(spread > max(100 * _gap(rows[:, 1:], rest), _tolerance(whole) / 10))


def _gap(expected: np.ndarray, got: np.ndarray) -> float:
    dtype = np.promote_types(got.dtype, np.float32)
    return np.abs(np.subtract(expected, got.reshape(expected.shape), dtype=dtype)).max(initial=0)


def _is_close(expected: np.ndarray, got: np.ndarray, whole: np.ndarray) -> bool:
    return expected.size == got.size and bool(_gap(expected, got) <= _tolerance(whole))


def _tolerance(whole: np.ndarray) -> float:
    """oneDNN and cuDNN choose their algorithms by the batch's size."""
    if whole.dtype.kind != "f":
        return 0.0
    return float(np.abs(whole).max(initial=0)) * (1e-2 if whole.dtype == np.float16 else 1e-4)
