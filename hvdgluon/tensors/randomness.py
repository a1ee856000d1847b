"""Seeding the generators. The state of MXNet's can be neither read nor saved."""

import functools
import hashlib
import os
import random
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import mxnet as mx
import numpy as np

_SEEDS = 2**31 - 1  # MXNet's seed is a C int


def derive_seed(*parts: int | str) -> int:
    """32 bits. Hashed, so that (seed 0, epoch 1) is unrelated to (seed 1, epoch 0)."""
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:4], "little")


def draw_seed() -> int:
    """A seed that follows from mx.random.seed.

    It comes from MXNet's second generator, which serves only shuffle, multinomial and the image
    operators. Initialisers, dropout and the other distributions go on as if nothing was drawn.
    """
    with mx.autograd.pause():
        digits = mx.nd.random.multinomial(mx.nd.full(256, 1 / 256, mx.cpu()), shape=4)
    return zlib.crc32(digits.asnumpy().tobytes())


def seed_mxnet(seed: int, ctx: mx.Context | None = None) -> None:
    """Seed every device. The numbers of the CPU and of `ctx` do not depend on a device id."""
    mx.random.seed(seed % _SEEDS)  # mixes each GPU's id into its seed
    # All CPU contexts share their generators, for which `ctx=` would only give other numbers.
    if ctx is not None and ctx.device_type == "gpu":
        mx.random.seed(seed % _SEEDS, ctx=ctx)


def seed_mxnet_for(rank: int) -> None:
    """Rank 0 goes on with the script's numbers, and every other rank gets its own."""
    if rank:
        seed_mxnet(derive_seed(draw_seed(), rank))


def seed_numpy_and_python_for(rank: int) -> None:
    if rank:
        np.random.seed(derive_seed(np.random.randint(_SEEDS), rank))
        random.seed(derive_seed(random.getrandbits(32), rank))


@contextmanager
def seeded_numpy_and_python(seed: int) -> Iterator[None]:
    """Afterwards both go on as if nothing was drawn."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    np.random.seed(seed)
    random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


@contextmanager
def seeded(*parts: int, ctx: mx.Context | None = None) -> Iterator[None]:
    """Inside, all ranks draw the same numbers, on the CPU and each on its device `ctx`.

    Afterwards each goes on with its own.
    """
    continuation, seed = draw_seed(), derive_seed(*parts)
    seed_mxnet(seed, ctx)
    try:
        with seeded_numpy_and_python(seed):
            yield
    finally:
        seed_mxnet(continuation)


def call_seeded(call: Callable[[], None], *parts: int, ctx: mx.Context) -> None:
    """Like `seeded`, but it waits for no operator, and MXNet's generators go on undisturbed.

    MXNet has generators for each thread, so the call runs in another while this one waits.
    """
    seed, default = derive_seed(*parts), mx.current_context()
    np_shape, np_array = mx.util.is_np_shape(), mx.util.is_np_array()

    def run() -> None:
        seed_mxnet(seed, ctx)
        with mx.Context(default), mx.util.np_shape(np_shape), mx.util.np_array(np_array):
            call()

    with seeded_numpy_and_python(seed):
        _seeded_thread(os.getpid()).submit(run).result()


@functools.cache
def _seeded_thread(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, thread_name_prefix="hvdgluon-optimizer")


@contextmanager
def own_mxnet_draws(rank: int) -> Iterator[None]:
    """Inside, MXNet draws the rank's own numbers. Ranks that were alike are alike afterwards."""
    continuation = draw_seed()
    seed_mxnet(derive_seed(continuation, rank))
    try:
        yield
    finally:
        seed_mxnet(continuation)


@contextmanager
def own_draws(rank: int) -> Iterator[None]:
    """Inside, NumPy and Python draw numbers that follow from their state and from the rank.

    A generator that was used inside has then advanced by one number. So ranks that seed alike stay
    alike, however much each has drawn.
    """
    numpy_before, python_before = np.random.get_state(), random.getstate()
    np.random.seed(derive_seed(np.random.randint(_SEEDS), rank))
    random.seed(derive_seed(random.getrandbits(32), rank))
    numpy_seeded, python_seeded = _numpy_position(), random.getstate()
    try:
        yield
    finally:
        uses_numpy = _numpy_position() != numpy_seeded
        uses_python = random.getstate() != python_seeded
        np.random.set_state(numpy_before)
        random.setstate(python_before)
        if uses_numpy:
            np.random.randint(_SEEDS)
        if uses_python:
            random.getrandbits(32)


def _numpy_position() -> tuple[int, int]:
    state = np.random.get_state(legacy=False)["state"]
    return state["key"][0], state["pos"]
