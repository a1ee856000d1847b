"""The devices on which a collective call's arrays arrive.

A sender's device id means nothing to a receiver, for whom gpu(0) may be another rank's device.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray


class OwnDevices:
    """Built from the value that this rank passed to the call, and from the job's `ctx`."""

    def __init__(self, own_value: Any, ctx: mx.Context) -> None:
        self._ctx = ctx
        self._own: dict[str, mx.Context] = {}
        _replace_arrays(own_value, self._note)

    @property
    def on_device(self) -> list[str]:
        """The places in the value whose arrays belong on a receiver's `ctx`."""
        own = self._own.items()
        return [place for place, ctx in own if ctx == self._ctx or ctx.device_type == "gpu"]

    def receive(self, value: Any, on_device: Collection[str]) -> Any:
        """A sender's value, with its arrays on this rank's devices."""
        targets = dict.fromkeys(on_device, self._ctx) | self._own

        def move(place: str, array: NDArray) -> NDArray:
            target = targets.get(place, array.ctx)
            return array if array.ctx == target else array.copyto(target)

        with mx.autograd.pause():
            return _replace_arrays(value, move)

    def _note(self, place: str, array: NDArray) -> NDArray:
        self._own[place] = array.ctx
        return array


def _replace_arrays(
    value: Any,
    replace: Callable[[str, NDArray], NDArray],
    place: str = "",
    outer_ids: tuple[int, ...] = (),
) -> Any:
    """Changes lists and dicts in place, and only where `replace` gives another array."""
    if isinstance(value, NDArray):
        return replace(place, value)
    # A pickled object may contain itself.
    if not isinstance(value, list | tuple | Mapping) or id(value) in outer_ids:
        return value
    changes = {}
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        if isinstance(item, NDArray | list | tuple | Mapping):
            new = _replace_arrays(item, replace, f"{place}/{key}", (*outer_ids, id(value)))
            if new is not item:
                changes[key] = new
    if changes and isinstance(value, tuple):
        items = [changes.get(index, item) for index, item in enumerate(value)]
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, list | dict):
        for key, new in changes.items():
            value[key] = new
    return value
