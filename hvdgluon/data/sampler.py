"""`SplitSampler`: one rank's share of the indices, for a stock Gluon loader."""

import zlib
from collections.abc import Iterator

from mxnet.gluon.data import Sampler

from hvdgluon.comm.job import current_group, current_job, has_joined
from hvdgluon.data.batching import share, shuffled, whole_number
from hvdgluon.errors import UsageError


class SplitSampler(Sampler):
    """Part `part_index` of `num_parts` of the indices below `length`; by default, this rank's.

    The parts hold each index once, with no padding. Their sizes differ by at most one, which can
    be a whole batch more, so train inside `with trainer.join():`. `epoch` advances when the sampler
    is exhausted, and each epoch deals the indices out anew, from `seed` and `epoch` alone.
    """

    def __init__(
        self,
        length: int,
        num_parts: int | None = None,
        part_index: int | None = None,
        *,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        self._length = whole_number("length (pass len(dataset))", length, 0)
        self._seed = whole_number("seed", seed)
        self._shuffle = shuffle
        self._epoch = 0
        if num_parts is None:
            num_parts = current_job().size
        self.num_parts = whole_number("num_parts", num_parts, 1)
        if part_index is None:
            part_index = current_job().rank if self.num_parts > 1 else 0
        self.part_index = whole_number("part_index", part_index, 0)
        if self.part_index >= self.num_parts:
            raise UsageError(
                f"part_index must be below num_parts ({num_parts}), not {part_index}. "
                "Leave both out to use the job's rank and size."
            )
        self._share = share(0, self._length, self.part_index, self.num_parts)

    @property
    def epoch(self) -> int:
        """The epoch that the next loop runs."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's shuffle: after a resume, or when loops end with `break`."""
        self._epoch = whole_number("epoch", epoch, 0)

    def __len__(self) -> int:
        return self._share.stop - self._share.start

    def __iter__(self) -> Iterator[int]:
        epoch = self._epoch
        order = shuffled(self._length, self._seed, epoch) if self._shuffle else range(self._length)
        indices, loaded = list(map(int, order[self._share])), []
        if has_joined():
            loading = current_group().loading
            loaded = loading.note_loop(self._length)
            if self.num_parts == current_job().size > 1:
                deal = (self._length, self._shuffle and (self._seed, epoch))
                loading.orders.add(zlib.crc32(repr(deal).encode()))
        yield from indices
        loaded.append(indices)
        if self._epoch == epoch:
            self._epoch += 1
