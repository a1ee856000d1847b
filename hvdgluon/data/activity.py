"""What loaders and trainers, which are never handed to each other, know of each other."""

import time
import zlib

from kvstore import trace

_steps = 0
_is_cut_short = False
_sampler_checksum = 0
_data_seconds = 0.0


def note_training_step(is_cut_short: bool = False) -> None:
    global _steps
    _steps += 1
    note_cut_short(is_cut_short)


def note_cut_short(is_cut_short: bool) -> None:
    global _is_cut_short
    _is_cut_short = is_cut_short


def is_cut_short() -> bool:
    """Whether the latest step left an accumulation window open, or was told to stop."""
    return _is_cut_short


def training_steps() -> int:
    """A loader tells from it whether a batch has been trained on."""
    return _steps


def note_sampler_order(order: bytes) -> None:
    global _sampler_checksum
    _sampler_checksum = zlib.crc32(order)


def sampler_checksum() -> int:
    """Of the latest order that a sampler with state gave. A trainer compares it between ranks."""
    return _sampler_checksum


def note_wait_for_batch(since: float, epoch: int, batch: int) -> None:
    """The script asked for the batch at the `time.perf_counter` of `since`, and gets it now."""
    global _data_seconds
    now = time.perf_counter()
    _data_seconds += now - since
    trace.add("data", "data", since, now, epoch=epoch, batch=batch)


def data_seconds() -> float:
    """How long this process has waited for batches, of all its loaders together."""
    return _data_seconds
