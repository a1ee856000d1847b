"""The global order of an epoch and its batches: the same on every rank, at any job size."""

import zlib
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from hvdgluon.data.batching import regular_ends, shuffled
from hvdgluon.data.sampler_state import SamplerState
from hvdgluon.errors import UsageError
from hvdgluon.tensors.randomness import derive_seed, seeded_numpy_and_python

_COMPARED = 256


class _Draw(NamedTuple):
    indices: np.ndarray
    batch_ends: list[int]  # Empty unless a batch sampler chose them.


class GlobalOrder:
    """Maps an epoch to its indices. With `global_batch=None`, `sampler` yields whole batches."""

    def __init__(
        self,
        dataset: Any,
        global_batch: int | None,
        last_batch: str,
        shuffle: bool,
        sampler: Any,
        seed: int,
    ) -> None:
        self._dataset, self._length = dataset, len(dataset)
        self._global_batch = global_batch
        self._last_batch = last_batch
        self._shuffle = shuffle
        self._sampler = sampler
        self._seed = seed
        self._recent_draws: dict[int, _Draw] = {}
        self._sampler_lengths: dict[int, int] = {}
        if sampler is not None:
            _require_length(sampler)
        self._unread: SamplerState | None = None
        self._state_names: set[str] = set()
        """The sampler's attributes that reading it has changed."""
        self._next_epoch = 0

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
        return regular_ends(
            start, self._total(epoch), self._global_batch, self._last_batch == "keep"
        )

    def skip_full_batches(self, epoch: int, start: int) -> tuple[int, int]:
        """The number of full batches after `start`, less the last, and where they end.

        A short tail may join the last one.
        """
        if self._global_batch is None:
            return 0, start
        count = max(0, (self._total(epoch) - start) // self._global_batch - 1)
        return count, start + count * self._global_batch

    def require_same_on_all_ranks(self) -> None:
        """Refuse a sampler that would make ranks skip or repeat samples without a sign."""
        sampler = self._sampler
        if sampler is None:
            return
        kind = type(sampler)
        from_gluoncv = kind.__module__.startswith("gluoncv.") and "Split" in kind.__name__
        if from_gluoncv or getattr(sampler, "num_parts", 1) > 1:
            raise UsageError(
                f"{kind.__name__} already gives one rank's share, which DataLoader would split "
                "again. Use shuffle=True in its place, or pass shard=False."
            )
        first = self._draw(0)
        self._rewind()
        second = self._draw_from_sampler(0)
        if first.batch_ends != second.batch_ends or list(first.indices) != list(second.indices):
            raise UsageError(
                f"{kind.__name__} gave two different orders for the same seed and epoch, so the "
                "ranks would not agree on the batches. Draw from numpy.random or random, which "
                "DataLoader seeds, or give it a set_epoch(epoch) method that fixes its order. If "
                "it yields only this rank's samples, pass shard=False."
            )

    def checksum(self, epoch: int) -> int | None:
        """Of a sampler's order, which may depend on more than the seed and the epoch."""
        if self._sampler is None:
            return None
        indices, ends = self._draw(epoch)
        return zlib.crc32(repr((indices[:_COMPARED].tolist(), ends[:_COMPARED])).encode())

    def _total(self, epoch: int) -> int:
        return self._rolled_into(epoch) + self._drawn_length(epoch)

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
        if self._state_names and epoch not in self._recent_draws and epoch < self._next_epoch:
            self._rewind()
        # Recent draws are kept, so that len() does not advance a sampler with state.
        while epoch not in self._recent_draws:
            # Such a sampler reaches an epoch only through all the earlier ones.
            is_stateless = self._unread is not None and not self._state_names
            drawn = epoch if is_stateless else min(epoch, self._next_epoch)
            near = {e: draw for e, draw in self._recent_draws.items() if abs(e - drawn) == 1}
            self._recent_draws = {**near, drawn: self._draw_from_sampler(drawn)}
            self._sampler_lengths[drawn] = len(self._recent_draws[drawn].indices)
        return self._recent_draws[epoch]

    def _rewind(self) -> None:
        assert self._unread is not None
        self._unread.restore(self._state_names)
        self._next_epoch = 0

    def _draw_from_sampler(self, epoch: int) -> _Draw:
        sampler = self._sampler
        with seeded_numpy_and_python(derive_seed(self._seed, epoch)):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            before = SamplerState(sampler, self._dataset)
            batches = [sampler] if self._global_batch else [list(batch) for batch in sampler]
            # Objects, because a data set may be indexed by any key.
            indices = np.fromiter(chain.from_iterable(batches), dtype=object)
        self._unread = self._unread or before
        self._state_names |= before.changed()
        self._next_epoch = epoch + 1
        lengths = () if self._global_batch else filter(None, map(len, batches))
        return _Draw(indices, list(accumulate(lengths)))


def _require_length(sampler: Any) -> None:
    try:
        len(sampler)
    except (TypeError, NotImplementedError):
        raise UsageError(
            f"A sampler needs __iter__ and __len__, and {type(sampler).__name__} has no length. "
            "DataLoader reads it to the end in every epoch: pass a list, or add __len__."
        ) from None
