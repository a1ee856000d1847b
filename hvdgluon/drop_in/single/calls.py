"""The outermost call of a block that has parameters: this rank's rows, and then all ranks'."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter
from mxnet.ndarray import NDArray

from hvdgluon.data.batching import share
from hvdgluon.drop_in.single import trial
from hvdgluon.drop_in.single.batch_norm import convert_if_possible
from hvdgluon.drop_in.single.effects import Effects, path_taken, takes_gradient
from hvdgluon.drop_in.single.exchange import pack, probe
from hvdgluon.drop_in.single.gradients import with_mean_gradient, with_scaled_gradient
from hvdgluon.drop_in.single.plan import Nest, Place, Plan, cut, like
from hvdgluon.hooks import replace
from hvdgluon.tensors.arrays import classic
from hvdgluon.tensors.blocks import blocks_in
from hvdgluon.tensors.randomness import own_mxnet_draws

if TYPE_CHECKING:
    from hvdgluon.drop_in.single.session import Session

_CALLS_OF_AN_EVALUATION = 16
_MOST_KINDS = 64
_SMALL = "its batch is smaller than the job"
_WHAT = "the net's input"


@dataclass
class _Kind:
    """Calls of one net in one mode, whose arguments differ only in their arrays' lengths."""

    effects: Effects
    plan: Plan | None = None
    obstacle: str | None = None
    attempts: int = 0
    known: dict[Any, None] = field(default_factory=dict)
    """The parameters and operators of the watched calls, in one order on all ranks."""


@dataclass
class _Record:
    """Of the nets of one name, in training or in inference."""

    is_split: bool = False
    reasons: dict[str, int] = field(default_factory=dict)


class Calls:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._kinds: weakref.WeakKeyDictionary[Block, dict[Any, _Kind]]
        self._kinds = weakref.WeakKeyDictionary()
        self._records: dict[tuple[str, str], _Record] = {}
        self._count = 0
        self._is_inside = False
        replace(Block, "__call__", self._call)

    def summary(self, ranks: int) -> str:
        records = {f"{name} in {mode}": one for (name, mode), one in self._records.items()}
        split = [name for name, record in records.items() if record.is_split]
        whole = [
            f"{name}, as {max(record.reasons, key=record.reasons.__getitem__)}"
            for name, record in records.items()
            if not record.is_split
        ]
        line = f"Split over {ranks} workers: {', '.join(split) or 'no net'}."
        return f"{line} Whole on each: {'; '.join(whole)}." if whole else line

    def _call(self, call: Callable[..., Any], net: Block, *args: Any) -> Any:
        if self._is_inside or not self._session.is_in_script:
            return call(net, *args)
        inputs, blocks = Nest(args), blocks_in(net)
        if not inputs.arrays or not any(block._params._params for block in blocks):
            return call(net, *args)
        self._count += 1
        self._session.has_begun |= self._count > _CALLS_OF_AN_EVALUATION
        mode = "training" if mx.autograd.is_training() else "inference"
        record = self._records.setdefault((net.name or type(net).__name__, mode), _Record())
        self._is_inside = True
        try:
            reason, output = self._run(call, net, blocks, inputs)
        finally:
            self._is_inside = False
        if reason is None:
            record.is_split = True
        else:
            record.reasons[reason] = record.reasons.get(reason, 0) + 1 + len(record.reasons)
        return output

    def _run(
        self, call: Callable[..., Any], net: Block, blocks: Sequence[Block], inputs: Nest
    ) -> tuple[str | None, Any]:
        """Why the call ran whole, if it did, and its output."""

        def whole() -> Any:
            return call(net, *inputs.with_arrays(inputs.arrays))

        kinds, key = self._kinds.setdefault(net, {}), _key(blocks, inputs)
        if any(block._forward_hooks or block._forward_pre_hooks for block in blocks):
            return "it has forward hooks", whole()
        if any(array.stype != "default" for array in inputs.arrays):
            return "its input is sparse", whole()

        def watch(known: dict[Any, None]) -> tuple[str, Any]:
            effects = Effects()
            output = effects.watch(net, inputs.arrays, whole)
            known = known | dict.fromkeys(effects.operators) | effects.parameters
            kinds[key] = _Kind(effects, obstacle=effects.obstacle, known=known)
            return effects.obstacle or "it was not called twice in one way", output

        if (kind := kinds.get(key)) is None:
            if len(kinds) >= _MOST_KINDS:
                return "its attributes or plain arguments keep changing", whole()
            return watch({})
        if reason := self._obstacle(kind, call, net, inputs):
            return reason, whole()
        assert kind.plan
        if (output := self._split(kind, kind.plan, call, net, inputs)) is None:
            return watch(kind.known)
        return None, output

    def _obstacle(
        self, kind: _Kind, call: Callable[..., Any], net: Block, inputs: Nest
    ) -> str | None:
        session = self._session
        if kind.obstacle or not session.has_begun:
            return kind.obstacle or "the script did not train, and ran it only a few times"
        if mx.autograd.is_recording() and session.gradients.obstacle:
            return session.gradients.obstacle
        ranks = session.exchange.size
        if kind.plan is None:
            if (inputs.arrays[0].shape or (1,))[0] < ranks:
                return _SMALL
            kind.attempts += 1
            if kind.attempts.bit_count() > 1:
                return trial.UNCLEAR
            if isinstance(found := self._find_plan(kind, call, net, inputs), str):
                kind.obstacle = None if found == trial.UNCLEAR else found
                return found
            kind.plan = found
        lengths = _lengths(kind.plan, inputs)
        if len(lengths) > 1:
            return "its inputs differ in length"
        return _SMALL if min(lengths) < ranks * kind.plan.least_rows else None

    def _find_plan(
        self, kind: _Kind, call: Callable[..., Any], net: Block, inputs: Nest
    ) -> Plan | str:
        exchange = self._session.exchange
        exchange.gather(pack(None), _WHAT, probe(inputs.arrays))
        if mx.autograd.is_training() and kind.effects.has_local_batch_norm:
            convert_if_possible(net)
        with path_taken() as used:
            found = trial.Trial(net, inputs, call).run(list(kind.effects.parameters), exchange.size)
        # Batch norm across the ranks has brought its own. The trial has seen what they do.
        kind.known |= dict.fromkeys(name for name in used if isinstance(name, str))
        return found if len(set(exchange.gather(pack(repr(found)), _WHAT))) == 1 else trial.UNCLEAR

    def _split(
        self, kind: _Kind, plan: Plan, call: Callable[..., Any], net: Block, inputs: Nest
    ) -> Any:
        """None if the call takes a new path through the net, or the plan does not hold."""
        exchange, (length,) = self._session.exchange, _lengths(plan, inputs)
        shares = [share(0, length, rank, exchange.size) for rank in range(exchange.size)]
        rows, counts = shares[exchange.rank], [each.stop - each.start for each in shares]
        equal = [np.array([n for a in inputs.arrays for n in a.shape]), *probe(inputs.arrays)]
        own = [
            _own_part(array, axis, rows)
            for array, axis in zip(inputs.arrays, plan.axes, strict=True)
        ]
        draws = kind.effects.has_dropout and mx.autograd.is_training()
        try:
            with own_mxnet_draws(exchange.rank) if draws else nullcontext(), path_taken() as used:
                outputs = Nest(call(net, *inputs.with_arrays(own)))
            sent = outputs.form, [array.asnumpy() for array in outputs.arrays]
            if not used <= kind.known.keys():
                sent = "", []
        except Exception:  # the whole call will raise it, if it is the script's own
            sent = "", []
        everyone = exchange.gather(pack(sent), _WHAT, equal)
        if {(form, len(arrays)) for form, arrays in everyone} != {(sent[0], len(plan.places))}:
            return None
        by_output = list(zip(*(arrays for _, arrays in everyone), strict=True))
        if not all(_fit(p, parts, counts) for p, parts in zip(plan.places, by_output, strict=True)):
            return None
        if mx.autograd.is_recording():
            self._session.gradients.note_split(p for p in kind.known if isinstance(p, Parameter))
        return outputs.with_arrays(
            [
                _join(array, place, parts, counts, exchange.rank) if place else array
                for array, place, parts in zip(outputs.arrays, plan.places, by_output, strict=True)
            ]
        )


def _key(blocks: Sequence[Block], inputs: Nest) -> Any:
    arrays = tuple((array.ndim, array.dtype) for array in inputs.arrays)
    settings = repr([trial.settings_of(block, vars(block)) for block in blocks])
    modes = mx.autograd.is_training(), mx.autograd.is_recording()
    return tuple(map(id, blocks)), settings, modes, inputs.form, arrays


def _lengths(plan: Plan, inputs: Nest) -> set[int]:
    pairs = zip(inputs.arrays, plan.axes, strict=True)
    return {array.shape[axis] for array, axis in pairs if axis is not None}


def _own_part(array: NDArray, axis: int | None, rows: slice) -> NDArray:
    if mx.autograd.is_recording() and np.dtype(array.dtype).kind == "f":
        _ = classic(array).reshape_like(classic(array))  # now autograd knows the array
        if takes_gradient(array):
            array = with_mean_gradient(array)
    return cut(array, axis, rows)


def _fit(place: Place | None, parts: Sequence[np.ndarray], counts: Sequence[int]) -> bool:
    if place is None:
        same_shape = len({part.shape for part in parts}) == 1
        return same_shape and all(np.allclose(part, parts[0], 1e-5, 0) for part in parts)
    folds = [place.fold(part.shape, count) for part, count in zip(parts, counts, strict=True)]
    return all(folds) and len({fold[::2] for fold in folds if fold}) == 1


def _join(
    own: NDArray, place: Place, parts: Sequence[np.ndarray], counts: Sequence[int], rank: int
) -> NDArray:
    folds = [place.fold(part.shape, count) for part, count in zip(parts, counts, strict=True)]
    pieces = [
        with_scaled_gradient(classic(own), len(parts)).reshape(fold)
        if other == rank
        else mx.nd.array(part.reshape(fold or ()), own.context, part.dtype)
        for other, (part, fold) in enumerate(zip(parts, folds, strict=True))
    ]
    shape = list(own.shape)
    shape[place.axis] = shape[place.axis] // counts[rank] * sum(counts)
    return like(own, mx.nd.concat(*pieces, dim=1).reshape(shape))
