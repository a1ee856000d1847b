"""The index arithmetic of loading: shuffles, batch boundaries and shares. It needs no job."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np

from hvdgluon.errors import UsageError
from hvdgluon.tensors.randomness import derive_seed


def whole_number(name: str, value: Any, minimum: int | None = None) -> int:
    """`value` as an int, or an error that names the argument."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise UsageError(f"{name} must be a whole number, not {value!r}.")
    if minimum is not None and int(value) < minimum:
        raise UsageError(f"{name} must be at least {minimum}, not {value}.")
    return int(value)


def shuffled(length: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy freezes RandomState's streams across versions, and not Generator's.
    return np.random.RandomState(derive_seed(seed, epoch)).permutation(length)


def share(start: int, stop: int, rank: int, size: int) -> slice:
    """One rank's run of [start, stop). Runs differ by at most one, the longer ones first."""
    each, extra = divmod(stop - start, size)
    first = start + rank * each + min(rank, extra)
    return slice(first, first + each + (rank < extra))


def regular_ends(start: int, length: int, global_batch: int, keep_tail: bool) -> list[int]:
    """Where each global batch of [start, length) ends."""
    ends = list(range(start + global_batch, length + 1, global_batch))
    if keep_tail and (length - start) % global_batch:
        ends.append(length)
    return ends


def rank_batches(start: int, ends: Iterable[int], rank: int, size: int) -> list[tuple[slice, int]]:
    """For each global batch, this rank's run of the order and the position after the batch.

    A batch too small to give every rank a sample joins the one before it (or after it, if it is
    the first), so that all ranks take the same number of steps.
    """
    bounds = [start]
    previous_end = start
    for end in ends:
        if len(bounds) > 1 and min(end - previous_end, bounds[-1] - bounds[-2]) < size:
            bounds[-1] = end
        else:
            bounds.append(end)
        previous_end = end
    runs = ((share(bounds[i - 1], bounds[i], rank, size), bounds[i]) for i in range(1, len(bounds)))
    return [(run, end) for run, end in runs if run.stop > run.start]
