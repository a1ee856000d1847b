"""`FlatOptimizer`: the finite check, clipping, the update and its state, over a flat gradient."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from mxnet.ndarray import NDArray
from mxnet.optimizer import Optimizer

from hvdgluon.optim.state import States
from hvdgluon.tensors.layout import Layout

_BLOCK = 1 << 15
_FLOAT16_OVERFLOW = 65520.0  # the least value that rounds to infinity


class Weights(Protocol):
    """What an update writes to: a net's arrays on a worker, or a flat buffer elsewhere."""

    def addresses(self) -> Any:
        """For the kernel, by parameter index. Call `note_written` afterwards."""

    def note_written(self) -> None: ...

    def arrays(self, param_indices: Collection[int]) -> dict[int, NDArray]:
        """For MXNet's optimizers. Call `write_back` afterwards."""

    def write_back(self, arrays: Mapping[int, NDArray]) -> None: ...


class FlatOptimizer(ABC):
    """`plain` is the reference for every optimizer and type, and `fused` the fast version."""

    suffix = ""
    """For the path's name in `trainer.stats`."""

    def __init__(self, optimizer: Optimizer, layout: Layout, gradient: np.ndarray) -> None:
        """`gradient` is the buffer that holds the sum. The optimizer may overwrite it."""
        self.optimizer = optimizer
        self.layout = layout
        self.gradient = gradient

    @abstractmethod
    def measure(self, addends: Sequence[np.ndarray], param_indices: Collection[int]) -> float:
        """Leave the addends' sum in `gradient`, and return its squared norm."""

    @abstractmethod
    def update(
        self, gradient: np.ndarray, weights: Weights, param_indices: Collection[int], scale: float
    ) -> None:
        """Indices outside the layout are another server's, and only advance the counts here."""

    @abstractmethod
    def export_states(self) -> States:
        """For the parameters that have been updated. The next update may change these arrays."""

    @abstractmethod
    def import_states(self, states: States) -> None:
        """Replace all of them. It takes them out of `states`, so that none is held twice."""


def checked_scale(scale: float, squared_norm: float, clip_norm: float | None) -> float | None:
    """None if the gradient is not finite. Else `scale`, lowered so that `clip_norm` holds."""
    if not math.isfinite(squared_norm):
        return None
    if clip_norm is None:
        return scale
    # The constant is that of gluon.utils.clip_global_norm.
    return scale * min(1.0, clip_norm / (abs(scale) * math.sqrt(squared_norm) + 1e-8))


def square_norm(layout: Layout, gradient: np.ndarray, param_indices: Collection[int]) -> float:
    """Not finite if any value is not, or would not be in its parameter's type.

    It sums in float64, where no finite float32 overflows. BLAS would round differently on each CPU.
    """
    for index in layout.segments.keys() & param_indices:
        segment = layout.segments[index]
        if (
            segment.spec.dtype == "float16"
            and np.abs(segment.values(gradient)).max() >= _FLOAT16_OVERFLOW
        ):
            return math.inf
    blocks = (
        gradient[first : min(first + _BLOCK, stop)]
        for start, stop in layout.runs(param_indices)
        for first in range(start, stop, _BLOCK)
    )
    return sum(float(np.square(block, dtype=np.float64).sum()) for block in blocks)


def stays_finite(gradient: np.ndarray, addends: int = 1) -> bool:
    """The check for a gradient that is applied where its sum cannot be looked at first.

    True if a sum of `addends` gradients that all pass it is finite.
    """
    limit = np.finfo(np.float32).max / addends
    return not len(gradient) or bool(-limit <= gradient.min() <= gradient.max() <= limit)
