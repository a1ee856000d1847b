"""Counting the samples in a script's update."""

from typing import Any

from mxnet.io import DataDesc
from mxnet.ndarray import NDArray

from hvdgluon.tensors.arrays import arrays_in


class SampleCount:
    """Counts by the first input of each forward pass, on each device.

    Asking an array for its shape or its device takes time, so what can be is remembered.
    """

    def __init__(self) -> None:
        self.rule = "one an update, since no block was called under autograd.record()"
        self._most_devices: int | None = None
        self._shapes: dict[Any, tuple[int, ...]] = {}
        self._counts: dict[tuple[int, ...], int] = {}
        self._counted = 0
        self._last = 1

    def note_devices(self, count: int) -> None:
        self._most_devices = max(count, self._most_devices or 0)

    def note_input(self, inputs: tuple[Any, ...]) -> None:
        first = inputs[0] if inputs and isinstance(inputs[0], NDArray) else None
        first = next(arrays_in(inputs), None) if first is None else first
        if first is not None and (device := self._device(first)) not in self._shapes:
            self._shapes[device] = first.shape

    def note_backward(self, heads: NDArray | list[NDArray]) -> None:
        for head in (heads,) if isinstance(heads, NDArray) else heads:
            if shape := self._shapes.pop(self._device(head), None):
                if shape not in self._counts:
                    self._counts[shape] = self._count(shape, head)
                self._counted += self._counts[shape]

    def note_batch(self, batch: Any, descriptions: list[Any]) -> None:
        """Of a Module."""
        axis = max(0, DataDesc.get_batch_axis(getattr(descriptions[0], "layout", None)))
        self.rule = "counted by the batch axis of the Module's data"
        self._counted += (batch[0] if isinstance(batch, list) else batch).data[0].shape[axis]

    def take(self) -> int:
        """Those since the last step. A second trainer on one backward pass gets the same."""
        self._last, self._counted = self._counted or self._last, 0
        return self._last

    def _device(self, array: NDArray) -> Any:
        return None if self._most_devices == 1 else array.ctx

    def _count(self, shape: tuple[int, ...], loss: NDArray) -> int:
        length = loss.shape[0] if loss.size > 1 else shape[0]
        if length != shape[0] and shape[1:] and length in (shape[1], shape[0] * shape[1]):
            self.rule = "counted by the length of the loss"  # time-major, or one for each token
            return length
        self.rule = "counted by the first axis of the net's input"
        return shape[0]
