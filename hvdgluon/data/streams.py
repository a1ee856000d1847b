"""A language model's streams: each row of a batch continues the same row of the batch before."""

from typing import Any

from mxnet.gluon.contrib.data import IntervalSampler

from hvdgluon.errors import UsageError
from hvdgluon.tensors.loader import interval_sampler_arguments


def with_global_streams(sampler: Any, rank_rows: int, global_rows: int) -> Any:
    """For an `IntervalSampler` with one rank's streams, the one with the job's. Others stay."""
    if not isinstance(sampler, IntervalSampler):
        return sampler
    length, interval, rollover = interval_sampler_arguments(sampler)
    ours, wanted = _intervals(length, rank_rows), _intervals(length, global_rows)
    if not rollover or interval not in ours or rank_rows == global_rows:
        return sampler
    if type(sampler).__iter__ is not IntervalSampler.__iter__:
        raise UsageError(
            f"{type(sampler).__name__} lays out {rank_rows} streams, but a global batch has "
            f"{global_rows} rows, so a row would not continue the one before. Compute its interval "
            "from batch_size * job.size."
        )
    if length < global_rows:
        raise UsageError(
            f"{length} samples cannot fill {global_rows} streams, which is batch_size on each "
            "rank. Lower batch_size, or run fewer ranks."
        )
    if length % rank_rows:
        return IntervalSampler(length, wanted[ours.index(interval)])
    # A remainder shifts Gluon's rows. This script had none, so the job's goes to the end.
    whole = wanted[0] * global_rows
    return [*IntervalSampler(whole, wanted[0]), *range(whole, length)]


def _intervals(length: int, rows: int) -> tuple[int, int]:
    """Scripts round the number of batches down or up."""
    return length // rows, -(-length // rows)
