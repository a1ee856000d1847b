"""What the loader needs from Gluon's samplers and cannot get in public."""

from typing import Any

from mxnet.gluon.data import BatchSampler


def batch_sampler_arguments(batch_sampler: BatchSampler) -> tuple[Any, int, str]:
    """The sampler, batch size and `last_batch` that a stock `BatchSampler` was built from."""
    # It has no accessors, and it keeps rolled-over samples in itself, where a peek would lose them
    # and a checkpoint would miss them.
    return batch_sampler._sampler, batch_sampler._batch_size, batch_sampler._last_batch
