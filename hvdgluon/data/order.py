"""The global order of an epoch and its batches: the same on every rank, at any job size."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from hvdgluon.data.batching import derive_seed, regular_ends, shuffled
from hvdgluon.data.sampler import SplitSampler
from hvdgluon.errors import UsageError


class _Draw(NamedTuple):
    indices: np.ndarray
    batch_ends: list[int]  # Empty unless a batch sampler chose them.


class GlobalOrder:
    """Maps an epoch to its indices. With `global_batch=None`, `sampler` yields whole batches."""

    def __init__(
        self,
        length: int,
        global_batch: int | None,
        last_batch: str,
        shuffle: bool,
        sampler: Any,
        seed: int,
    ) -> None:
        self._length = length
        self._global_batch = global_batch
        self._last_batch = last_batch
        self._shuffle = shuffle
        self._sampler = sampler
        self._seed = seed
        self._recent_draws: dict[int, _Draw] = {}
        self._sampler_lengths: dict[int, int] = {}
        if sampler is not None:
            _require_length(sampler)

    def identity(self) -> dict[str, Any]:
        """What two loaders must share for a position in one to mean the same in the other."""
        if self._sampler is None:
            order = "shuffled" if self._shuffle else "sequential"
        else:
            order = "sampler" if self._global_batch else "batch_sampler"
        return {
            "length": self._length,
            "seed": self._seed,
            "order": order,
            # What rolls into an epoch depends on the batch size.
            "rollover_batch": self._global_batch if self._last_batch == "rollover" else None,
        }

    def indices(self, epoch: int) -> np.ndarray:
        """The epoch's samples in order, after those that rolled over into it."""
        parts = [self._draw(epoch).indices]
        missing = self._rolled_into(epoch)
        while missing:  # More than once only if the data set is smaller than a batch.
            epoch -= 1
            parts.append(self._draw(epoch).indices[-missing:])
            missing -= len(parts[-1])
        return np.concatenate(parts[::-1])

    def batch_ends(self, epoch: int, start: int) -> list[int]:
        """Where each global batch after position `start` ends."""
        if self._global_batch is None:
            return [end for end in self._draw(epoch).batch_ends if end > start]
        length = self._rolled_into(epoch) + self._drawn_length(epoch)
        return regular_ends(start, length, self._global_batch, self._last_batch == "keep")

    def require_same_on_all_ranks(self) -> None:
        """Refuse a sampler that would make ranks skip or repeat samples without a sign."""
        sampler = self._sampler
        if sampler is None:
            return
        kind = type(sampler)
        from_gluoncv = kind.__module__.startswith("gluoncv.") and "Split" in kind.__name__
        if from_gluoncv or (isinstance(sampler, SplitSampler) and sampler.num_parts > 1):
            raise UsageError(
                f"{kind.__name__} already gives one rank's share, which DataLoader would split "
                "again. Use shuffle=True in its place, or pass shard=False."
            )
        first, second = self._draw(0), self._draw_from_sampler(0)
        if first.batch_ends != second.batch_ends or list(first.indices) != list(second.indices):
            raise UsageError(
                f"{kind.__name__} gave two different orders for the same seed and epoch, so the "
                "ranks would not agree on the batches. Draw from numpy.random or random, which "
                "DataLoader seeds, or give it a set_epoch(epoch) method that fixes its order. If "
                "it yields only this rank's samples, pass shard=False."
            )

    def _rolled_into(self, epoch: int) -> int:
        if self._last_batch != "rollover" or self._global_batch is None:
            return 0
        if self._sampler is None:
            return epoch * self._length % self._global_batch
        return sum(map(self._drawn_length, range(epoch))) % self._global_batch

    def _drawn_length(self, epoch: int) -> int:
        if self._sampler is None:
            return self._length
        if epoch not in self._sampler_lengths:
            self._draw(epoch)
        return self._sampler_lengths[epoch]

    def _draw(self, epoch: int) -> _Draw:
        if self._sampler is None:
            if self._shuffle:
                return _Draw(shuffled(self._length, self._seed, epoch), [])
            return _Draw(np.arange(self._length), [])
        # Kept, so that len() and a peek do not run a sampler that has a state of its own again.
        if epoch not in self._recent_draws:
            near = {e: draw for e, draw in self._recent_draws.items() if abs(e - epoch) == 1}
            self._recent_draws = {**near, epoch: self._draw_from_sampler(epoch)}
            self._sampler_lengths[epoch] = len(self._recent_draws[epoch].indices)
        return self._recent_draws[epoch]

    def _draw_from_sampler(self, epoch: int) -> _Draw:
        # Objects, because a data set may be indexed by any key.
        with _seeded_generators(derive_seed(self._seed, epoch)):
            if hasattr(self._sampler, "set_epoch"):
                self._sampler.set_epoch(epoch)
            if self._global_batch is not None:
                return _Draw(np.fromiter(self._sampler, dtype=object), [])
            batches = [list(batch) for batch in self._sampler]
        ends = list(accumulate(len(batch) for batch in batches if batch))
        return _Draw(np.fromiter(chain.from_iterable(batches), dtype=object), ends)


def _require_length(sampler: Any) -> None:
    try:
        len(sampler)
    except (TypeError, NotImplementedError):
        raise UsageError(
            f"A sampler needs __iter__ and __len__, and {type(sampler).__name__} has no length. "
            "DataLoader reads it to the end in every epoch: pass a list, or add __len__."
        ) from None


@contextmanager
def _seeded_generators(seed: int) -> Iterator[None]:
    numpy_state, python_state = np.random.get_state(), random.getstate()
    np.random.seed(seed)
    random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
