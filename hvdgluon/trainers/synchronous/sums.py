"""Gradient arrays that hold the global sum, as allreduce_grads() leaves them.

Every rank then has a copy of one value, which a later sum over the ranks must count once. One rank
is its owner, and the others contribute zero. The record belongs to the parameter and not to a
trainer, because another trainer may be the next to use the gradient.
"""

import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import mxnet as mx
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from hvdgluon.hooks import Hook
from hvdgluon.tensors import parameters as internals


@dataclass
class Sum:
    is_owner: bool
    is_unused: bool
    """Backward has contributed to it, and no update has used it yet."""
    first_array: NDArray
    added_to: NDArray | None
    """With grad_req='add', a copy of the sum."""


_SUMS: weakref.WeakKeyDictionary[Parameter, Sum] = weakref.WeakKeyDictionary()


class _LocalBeforeForward(Hook):
    """With 'add', backward would add to every copy. The script's edits are over by then."""

    method = "data"

    def __call__(self, *args: Any, **options: Any) -> Any:
        if mx.autograd.is_recording():
            make_local(self.owner)
        return self.call_original(*args, **options)


def note_published(
    parameters: Sequence[Parameter],
    param_indices: Collection[int],
    to_update: Collection[int],
    is_owner: bool,
) -> None:
    """These parameters' gradients hold the sum now."""
    for index in param_indices:
        parameter = parameters[index]
        first, adds = parameter.list_grad()[0], parameter.grad_req == "add"
        _SUMS[parameter] = Sum(is_owner, index in to_update, first, first.copy() if adds else None)
        if adds:
            _LocalBeforeForward(parameter)


def unused(held: dict[int, Sum]) -> list[int]:
    return [index for index, known in held.items() if known.is_unused]


def sums_among(parameters: Sequence[Parameter]) -> dict[int, Sum]:
    """By index, after forgetting those that backward or Gluon has replaced since."""
    if not _SUMS:
        return {}
    found = {}
    for index, parameter in enumerate(parameters):
        if (known := _SUMS.get(parameter)) is None:
            continue
        arrays = internals.gradient_arrays(parameter)
        if not arrays or arrays[0] is not known.first_array:
            forget(parameter)
        elif any(internals.freshness(parameter)):
            if known.added_to is not None:  # by a backward pass whose forward pass came earlier
                for copy in arrays[known.is_owner :]:
                    copy -= known.added_to.as_in_context(copy.ctx)
            forget(parameter)
        else:
            found[index] = known
    return found


def note_used(parameters: Sequence[Parameter]) -> None:
    for index, known in sums_among(parameters).items():
        known.is_unused = False
        if known.added_to is not None:
            make_local(parameters[index])


def make_local(parameter: Parameter) -> None:
    """Leave the sum on the owner alone, so that the ranks' gradients add up to it again."""
    known = sums_among([parameter]).get(0)
    forget(parameter)
    if known:
        with mx.autograd.pause():
            for copy in parameter.list_grad()[known.is_owner :]:
                internals.zero_array(copy)
        if known.is_unused:
            internals.mark_fresh(parameter)


def forget(parameter: Parameter) -> None:
    _SUMS.pop(parameter, None)
    if hook := _LocalBeforeForward.of(parameter):
        hook.remove()
