"""The global order of an epoch and its batches: the same on every rank, at any job size."""

import zlib
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
from mxnet.gluon.data import RandomSampler, SequentialSampler

from hvdgluon.data.batching import regular_ends, shuffled
from hvdgluon.errors import UsageError
from hvdgluon.tensors.randomness import derive_seed, seeded_numpy_and_python

_COMPARED = 256
_KEPT_INDICES = 1 << 20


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
        self._draws: dict[int, _Draw] = {}
        """The latest ones, because a sampler with state cannot go back."""
        self._sampler_lengths: dict[int, int] = {}
        if sampler is not None:
            _require_length(sampler)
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
        if epoch not in self._draws:
            # A sampler may keep state anywhere, so it reaches an epoch through all earlier ones.
            is_gluons = type(self._sampler) in (RandomSampler, SequentialSampler)
            for drawn in (*range(epoch if is_gluons else self._next_epoch, epoch), epoch):
                self._draws[drawn] = self._draw_from_sampler(drawn)
                self._sampler_lengths[drawn] = len(self._draws[drawn].indices)
                while len(self._draws) > max(
                    2, _KEPT_INDICES // (self._sampler_lengths[drawn] + 1)
                ):
                    del self._draws[next(iter(self._draws))]
            self._next_epoch = max(self._next_epoch, epoch + 1)
        return self._draws[epoch]

    def _draw_from_sampler(self, epoch: int) -> _Draw:
        sampler = self._sampler
        with seeded_numpy_and_python(derive_seed(self._seed, epoch)):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            batches = [sampler] if self._global_batch else [list(batch) for batch in sampler]
            # Objects, because a data set may be indexed by any key.
            indices = np.fromiter(chain.from_iterable(batches), dtype=object)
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
