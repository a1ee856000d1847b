"""Seeding MXNet's generators, whose state can be neither read nor saved."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import mxnet as mx
import numpy as np

_SEEDS = 2**31 - 1


def draw_seed() -> int:
    """A seed that follows from mx.random.seed.

    It comes from MXNet's second generator, which serves only shuffle, multinomial and the image
    operators. Initialisers, dropout and the other distributions go on as if nothing was drawn.
    """
    with mx.autograd.pause():
        digits = mx.nd.random.multinomial(mx.nd.full(256, 1 / 256, mx.cpu()), shape=4)
    return zlib.crc32(digits.asnumpy().tobytes()) % _SEEDS


def derive_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0]) % _SEEDS


def seed_generators(seed: int, ctx: mx.Context | None = None) -> None:
    """Seed every device. The numbers of the CPU and of `ctx` do not depend on a device id."""
    mx.random.seed(seed)  # mixes each GPU's id into its seed
    # All CPU contexts share their generators, for which `ctx=` would only give other numbers.
    if ctx is not None and ctx.device_type == "gpu":
        mx.random.seed(seed, ctx=ctx)


@contextmanager
def seeded(*parts: int, ctx: mx.Context | None = None) -> Iterator[None]:
    """Inside, all ranks draw the same numbers, on the CPU and each on its device `ctx`.

    Afterwards each goes on with its own.
    """
    continuation, numpy_state = draw_seed(), np.random.get_state()
    seed = derive_seed(*parts)
    seed_generators(seed, ctx)
    np.random.seed(seed)
    try:
        yield
    finally:
        mx.random.seed(continuation)
        np.random.set_state(numpy_state)


class DrawDetector:
    """Tells whether anything has drawn from MXNet's generators between two seedings."""

    def __init__(self) -> None:
        self.detections = 0
        self._expected: tuple[int, float] | None = None
        self._ctx = mx.cpu()

    def look(self) -> int:
        """Returns a new seed. Looking draws numbers, so `seed` must follow."""
        found = self._draw()
        self.detections += found != self._expected
        return found[0]

    def seed(self, seed: int, ctx: mx.Context | None = None) -> None:
        self._ctx = ctx or self._ctx
        seed_generators(seed, ctx)
        self._expected = self._draw()
        seed_generators(seed, ctx)

    def _draw(self) -> tuple[int, float]:
        with mx.autograd.pause():
            return draw_seed(), mx.nd.random.uniform(shape=1, ctx=self._ctx).asnumpy().item()


DETECTOR = DrawDetector()
"""One for the process, as the generators are."""
