"""Random numbers that all ranks draw alike, without making their other draws alike."""

from collections.abc import Iterator
from contextlib import contextmanager

import mxnet as mx
import numpy as np

_SEEDS = 2**31 - 1


def draw_seed() -> int:
    """A seed from MXNet's generator, so that mx.random.seed still decides the whole run."""
    with mx.autograd.pause():
        return int(mx.nd.random.randint(0, _SEEDS, ctx=mx.cpu()).asscalar())


def derive_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0]) % _SEEDS


@contextmanager
def seeded(*parts: int) -> Iterator[None]:
    # MXNet's state cannot be saved, so its stream goes on from a seed that it drew itself.
    continuation, numpy_state = draw_seed(), np.random.get_state()
    seed = derive_seed(*parts)
    mx.random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        mx.random.seed(continuation)
        np.random.set_state(numpy_state)
