"""Short stand-ins for arrays and samples, which the ranks' reports can be compared by."""

import hashlib
from functools import cache
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from hvdgluon.tensors.learners import Weight

_SKETCHED_VALUES, _LEAST_FOR_A_WEIGHT = 2048, 16


def digest(value: Any) -> int:
    """Of arrays, numbers and text, and of lists of those."""
    if isinstance(value, list | tuple):
        value = repr([digest(part) for part in value])
    array = value.asnumpy() if isinstance(value, NDArray) else np.asarray(value)
    data = repr(value).encode() if array.dtype.hasobject else array.tobytes()
    return int.from_bytes(hashlib.blake2b(data, digest_size=6).digest(), "big")


def weight_digests(weights: list[Weight]) -> list[int]:
    mx.nd.waitall()  # a running oneDNN operator may be rearranging a weight in place
    return [digest(weight.values[:1]) for weight in weights]


def gradient_sketches(weights: list[Weight], devices: int | None = None) -> list[list[float]]:
    """Of each gradient, summed over the first `devices`, the same few elements in every run."""
    count = max(_LEAST_FOR_A_WEIGHT, _SKETCHED_VALUES // (len(weights) or 1))
    sketches = []
    for weight in weights:
        parts = [gradient.asnumpy().ravel() for gradient in weight.gradients[:devices]]
        chosen = [part[_places(part.size, count)].astype(np.float64) for part in parts]
        sketches.append(np.sum(chosen, axis=0).tolist() if chosen else [])
    return sketches


@cache
def _places(size: int, count: int) -> np.ndarray:
    return np.arange(size) if size <= count else np.random.RandomState(0).randint(size, size=count)
