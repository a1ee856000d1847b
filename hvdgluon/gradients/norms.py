"""The gradient's squared norm, which also tells whether it is finite."""

import math
from collections.abc import Collection

import numpy as np

from hvdgluon.gradients.layout import Layout

_BLOCK = 1 << 15
_FLOAT16_OVERFLOW = 65520.0  # the least value that rounds to infinity


def square_sum(values: np.ndarray) -> float:
    """In float64, where no finite float32 overflows. BLAS would round differently on each CPU."""
    blocks = (values[start : start + _BLOCK] for start in range(0, len(values), _BLOCK))
    return sum(float(np.square(block, dtype=np.float64).sum()) for block in blocks)


def square_norm(layout: Layout, flat: np.ndarray, numbers: Collection[int]) -> float:
    """Not finite if any value is not, or would not be in its parameter's type."""
    for number in numbers:
        slot = layout.slots[number]
        if slot.spec.dtype == "float16" and np.abs(slot.values(flat)).max() >= _FLOAT16_OVERFLOW:
            return math.inf
    return sum(square_sum(flat[start:stop]) for start, stop in layout.runs(numbers))


def clipped_scale(scale: float, squared_norm: float, clip_norm: float | None) -> float:
    """`scale`, lowered so that the scaled gradient's norm is at most `clip_norm`."""
    if clip_norm is None:
        return scale
    # The constant is that of gluon.utils.clip_global_norm.
    return scale * min(1.0, clip_norm / (abs(scale) * math.sqrt(squared_norm) + 1e-8))
