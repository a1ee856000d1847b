"""What loaders and trainers, which are never handed to each other, know of each other."""

import zlib

_steps = 0
_is_cut_short = False
_sampler_checksum = 0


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
