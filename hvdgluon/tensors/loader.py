"""What the loader needs from Gluon's loader and samplers, and cannot get in public."""

from collections.abc import Callable, Iterator
from typing import Any

from mxnet.gluon.contrib.data import IntervalSampler
from mxnet.gluon.data import BatchSampler, DataLoader, Sampler


class GluonLoader(DataLoader):
    """Gluon's type and the attributes that scripts read from it, without its worker pool."""

    _worker_pool = None

    def _set_gluon_attributes(
        self, dataset: Any, batchify_fn: Callable, num_workers: int, batch_size: int | None
    ) -> None:
        self._dataset = dataset
        self._batchify_fn = batchify_fn
        self._num_workers = num_workers
        self._rank_batch_size = batch_size

    @property
    def _batch_sampler(self) -> Sampler:
        # Not stored: a cycle would keep the workers alive after the loader is dropped.
        return _RankBatches(self._next_batches, self.__len__, self._rank_batch_size)

    def _next_batches(self) -> Iterator[list[Any]]:
        """The indices of each batch that the next loop gives this rank."""
        raise NotImplementedError


class _RankBatches(Sampler):
    def __init__(
        self, batches: Callable[[], Iterator[list[Any]]], count: Callable[[], int], size: int | None
    ) -> None:
        self._batches, self._count, self._batch_size = batches, count, size

    def __iter__(self) -> Iterator[list[Any]]:
        return self._batches()

    def __len__(self) -> int:
        return self._count()


def batch_sampler_arguments(batch_sampler: BatchSampler) -> tuple[Any, int, str]:
    """The sampler, batch size and `last_batch` that a stock `BatchSampler` was built from."""
    # It has no accessors, and it keeps rolled-over samples in itself, where a peek would lose them
    # and a checkpoint would miss them.
    return batch_sampler._sampler, batch_sampler._batch_size, batch_sampler._last_batch


def interval_sampler_arguments(sampler: IntervalSampler) -> tuple[int, int, bool]:
    """Its length, interval and `rollover`."""
    return sampler._length, sampler._interval, sampler._rollover
