"""An optimizer's and a scheduler's attributes, as values that the codec can carry."""

import collections
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.lr_scheduler import (
    CosineScheduler,
    FactorScheduler,
    LRScheduler,
    MultiFactorScheduler,
    PolyScheduler,
)
from mxnet.optimizer import Optimizer, Updater

from hvdgluon.errors import UsageError

_OBJECT = "$object"
_CODE = {_OBJECT: "code"}
_LEAVES = (type(None), bool, int, float, str, bytes, np.ndarray, np.generic, mx.nd.NDArray)
MAX_DEPTH = 8
_SCHEDULERS = (CosineScheduler, FactorScheduler, MultiFactorScheduler, PolyScheduler)
_Path = tuple[int, ...]
"""The ids of the objects and containers that a value lies in."""


def capture(owner: Any, leave_out: Collection[str] = (), path: _Path = ()) -> dict[str, Any]:
    """A snapshot of `owner`'s data. Functions are code, so the receiver keeps its own."""
    attributes = {
        name: _capture(value, f"{type(owner).__name__}.{name}", (*path, id(owner)))
        for name, value in vars(owner).items()
        if name not in leave_out
    }
    return {_OBJECT: type(owner).__name__, "attributes": attributes}


def class_name(snapshot: dict[str, Any]) -> str:
    return snapshot[_OBJECT]


def leaves_out_code(captured: Any) -> bool:
    """Whether a receiver needs an object of its own to complete this snapshot."""
    if isinstance(captured, dict):
        return captured is _CODE or any(map(leaves_out_code, captured.values()))
    return isinstance(captured, list | tuple) and any(map(leaves_out_code, captured))


def _capture(value: Any, name: str, path: _Path) -> Any:
    if isinstance(value, _LEAVES):
        return value.copy() if isinstance(value, np.ndarray | mx.nd.NDArray) else value
    if id(value) in path:  # such as a scheduler's reference to its optimizer
        return _CODE
    if len(path) <= MAX_DEPTH:
        inside = (*path, id(value))
        if isinstance(value, list | tuple):
            items = [_capture(item, name, inside) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if isinstance(value, dict) and all(isinstance(key, (*_LEAVES, tuple)) for key in value):
            return {key: _capture(item, name, inside) for key, item in value.items()}
        if isinstance(value, set | collections.deque):
            return {_OBJECT: "collection", "items": _capture(list(value), name, path)}
        if isinstance(value, np.random.RandomState):
            return {_OBJECT: "generator", "state": value.get_state()}
        if isinstance(value, np.random.Generator):
            return {_OBJECT: "generator", "state": value.bit_generator.state}
        if holds_plain_state(value):
            return capture(value, path=path)
    if not is_stateless(value):
        warnings.warn(
            f"{name} is a {type(value).__name__}, which is not saved or broadcast with the "
            "optimizer's state. Keep state in numbers, containers and arrays.",
            stacklevel=2,
        )
    return _CODE


def holds_plain_state(value: Any) -> bool:
    if isinstance(value, LRScheduler | Optimizer | Updater):
        return True
    package = type(value).__module__.partition(".")[0]
    return hasattr(value, "__dict__") and package not in (
        "builtins",
        "functools",
        "logging",
        "mxnet",
    )


def is_stateless(value: Any) -> bool:
    """Of a value that is neither data nor holds plain state: whether an update leaves it alone."""
    return callable(value) or isinstance(value, mx.Context | np.dtype | mx.gluon.Parameter)


def without_changed(saved: dict[str, Any], then: Sequence[Any], now: Any) -> dict[str, Any]:
    """A snapshot, less the attributes that are `now` unlike any that its run began with, `then`."""
    kept = {}
    for name, value in saved["attributes"].items():
        earlier = [one["attributes"][name] for one in then if name in one["attributes"]]
        own = now["attributes"].get(name)
        if not earlier or name == "num_update" or any(_is_same(one, own) for one in earlier):
            kept[name] = value
        elif len({_kind(one) for one in (value, own, *earlier)}) == 1 and _has_own_progress(own):
            kept[name] = without_changed(value, earlier, own)
    return saved | {"attributes": kept}


def _kind(captured: Any) -> str | None:
    return captured.get(_OBJECT) if isinstance(captured, dict) else None


def _has_own_progress(captured: Any) -> bool:
    """MXNet's schedulers need none: they find their place from the number of updates."""
    if (kind := _kind(captured)) is None or "attributes" not in captured:
        return False
    return kind not in {own.__name__ for base in _SCHEDULERS for own in (base, *subclasses(base))}


def _is_same(one: Any, other: Any) -> bool:
    """NDArrays and generators are state and not settings, so any two count as the same."""
    if isinstance(one, mx.nd.NDArray) or _kind(one) == "generator":
        return True
    if isinstance(one, dict) and isinstance(other, dict):
        if "attributes" in one and "attributes" in other and _kind(one) == _kind(other):
            one, other = one["attributes"], other["attributes"]
            return all(_is_same(one[name], other[name]) for name in one.keys() & other.keys())
        return one.keys() == other.keys() and all(_is_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return np.array_equal(one, other)


def prepare(owner: Any, snapshot: dict[str, Any]) -> list[tuple[Any, str, Any]]:
    """The assignments that restore `owner`. Nothing changes until `assign`, so errors are safe."""
    assignments: list[tuple[Any, str, Any]] = []
    _prepare_object(owner, snapshot, assignments)
    return assignments


def assign(assignments: list[tuple[Any, str, Any]]) -> None:
    for owner, name, value in assignments:
        vars(owner)[name] = value


def _prepare_object(owner: Any, snapshot: dict[str, Any], assignments: list) -> Any:
    for name, saved in snapshot["attributes"].items():
        assignments.append((owner, name, _prepare(vars(owner).get(name), saved, assignments)))
    return owner


def _prepare(current: Any, saved: Any, assignments: list) -> Any:
    if isinstance(saved, list | tuple):
        existing = list(current) if isinstance(current, list | tuple) else []
        existing += [None] * (len(saved) - len(existing))
        items = [_prepare(*pair, assignments) for pair in zip(existing, saved, strict=False)]
        return items if isinstance(saved, list) else tuple(items)
    if not isinstance(saved, dict):
        return saved.copy() if isinstance(saved, np.ndarray | mx.nd.NDArray) else saved
    kind = saved.get(_OBJECT)
    if kind is None:
        known = current if isinstance(current, dict) else {}
        restored = _emptied(current, dict, {})
        restored.update({key: _prepare(known.get(key), v, assignments) for key, v in saved.items()})
        return restored
    if kind == "code":
        return current
    if kind == "collection":
        collection = _emptied(current, set | collections.deque, collections.deque())
        (collection.update if isinstance(collection, set) else collection.extend)(saved["items"])
        return collection
    if kind == "generator":
        return _generator(saved["state"])
    if type(current).__name__ != kind:
        current = _new_scheduler(kind)
    return _prepare_object(current, saved, assignments)


def _emptied(current: Any, kinds: Any, default: Any) -> Any:
    """An empty copy, which keeps a defaultdict's factory and a deque's length limit."""
    if not isinstance(current, kinds):
        return default
    empty = current.copy()
    empty.clear()
    return empty


def _generator(state: Any) -> Any:
    if isinstance(state, tuple):
        legacy = np.random.RandomState()
        legacy.set_state(state)
        return legacy
    kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
    bits = kinds[state["bit_generator"]]()
    bits.state = state
    return np.random.Generator(bits)


def _new_scheduler(name: str) -> LRScheduler:
    """Only a scheduler class that the program has already loaded: a file must not choose code."""
    for kind in subclasses(LRScheduler):
        if kind.__name__ == name:
            return object.__new__(kind)
    raise UsageError(
        f"The optimizer state holds a {name}, and this trainer's optimizer does not. "
        "Build the optimizer as it was built when the state was saved."
    )


def subclasses(kind: type) -> Iterator[type]:
    children: list[type] = kind.__subclasses__()
    for child in children:
        yield child
        yield from subclasses(child)
