"""What loaders, trainers and metrics, which are never handed to each other, know of each other."""

import time
import zlib
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvstore import trace

_steps = 0
_is_cut_short = False
_sampler_checksum = 0
_data_seconds = 0.0
_loops: deque["LoadedSamples"] = deque(maxlen=8)


@dataclass
class LoadedSamples:
    """The indices that one loop has given this rank. They are kept only while it does not train."""

    dataset_length: int
    steps_at_start: int
    runs: list[Sequence[Any]] = field(default_factory=list)

    def add(self, indices: Sequence[Any]) -> None:
        self.runs.append(indices)
        self.forget_if_trained()

    def forget_if_trained(self) -> None:
        if _steps != self.steps_at_start:
            self.runs.clear()


def note_loop(dataset_length: int) -> LoadedSamples:
    _loops.append(LoadedSamples(dataset_length, _steps))
    return _loops[-1]


def loaded_indices(count: int, dataset_lengths: Collection[int]) -> list[Any] | None:
    """Those of the latest loop that gave `count` samples of such a data set, and did not train."""
    for loop in reversed(_loops):
        if loop.dataset_length in dataset_lengths and sum(map(len, loop.runs)) == count:
            return [index for run in loop.runs for index in run]
    return None if count else []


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
