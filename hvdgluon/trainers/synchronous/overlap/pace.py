"""Whether a step should return at once. That has a cost, so it needs something to hide."""

import operator
import os
import time
from collections import deque
from typing import NamedTuple

from hvdgluon.comm.link import Link, link_of
from hvdgluon.cores import usable_cores
from hvdgluon.errors import UsageError
from hvdgluon.tensors import holds
from hvdgluon.tensors.parameters import is_on_gpu
from hvdgluon.trainers.base import TrainerContext
from kvstore import trace

_VARIABLE = "HVDGLUON_OVERLAP"
_SHORT_SECONDS = 0.005
_LONG_SECONDS = 0.3  # the cost is then below half a percent
_SECONDS_TO_QUEUE_A_PARAMETER = 0.0001  # a script's forward and backward calls take that long
_STEPS_BETWEEN_LOOKS = 100


class _Clocks(NamedTuple):
    wall: float
    process: float
    thread: float

    @classmethod
    def now(cls) -> "_Clocks":
        return cls(time.perf_counter(), time.process_time(), time.thread_time())


def gains_from_overlap(step: float, other_work: float, link: Link | None) -> bool:
    """`step` is the seconds until the update is done. `other_work` could go on meanwhile.

    Between hosts that is the loading and the passes. They must outlast the headers of a queued
    step, since one that waits sends its headers with its gradients.
    """
    if link:
        return step > _SHORT_SECONDS and (
            link.latency < _SHORT_SECONDS or other_work > link.latency
        )
    return step > _LONG_SECONDS or min(step, other_work) > _SHORT_SECONDS


class Pace:
    """This rank's recent times. A step is queued if any rank has wanted that in the one before."""

    def __init__(self, context: TrainerContext) -> None:
        forced = os.environ.get(_VARIABLE, "") if holds.ARE_POSSIBLE else "0"
        if forced not in ("", "0", "1"):
            raise UsageError(f"{_VARIABLE} must be 0, 1 or unset, not {forced!r}.")
        self.overlaps = self.wants_overlap = forced == "1"
        self._is_forced = bool(forced)
        self._parameters, self._stats = context.parameters, context.stats
        self._link = link_of(context.group)
        self._returned = self._weights_released = time.perf_counter()
        self._loading = context.group.loading
        self._data_seconds = self._loading.seconds
        self._after_blocking: _Clocks | None = None
        self._other_work = deque([0.0], maxlen=2 if self._link else 4)
        self._step_seconds = 0.0
        self._has_second_core = usable_cores() > 1

    def note_call(self) -> None:
        self._called = time.perf_counter()
        if self._after_blocking:  # after a queued step, the script may have waited for that step
            self._other_work.append(self._other_work_since(self._after_blocking))
        loading, self._data_seconds = (
            self._loading.seconds - self._data_seconds,
            self._loading.seconds,
        )
        self._compute_start = max(self._returned + loading, self._weights_released)

    def note_return(self, backward_end: float | None) -> None:
        """A queued step passes None, and later calls `note_end`."""
        self._returned = time.perf_counter()
        self._after_blocking = None
        trace.add("step", "step", self._called, self._returned)
        if backward_end is not None:
            if self._link:
                self._other_work.append(backward_end - self._weights_released)
            self.note_end(backward_end, self._returned)
            if self._step_seconds > _SHORT_SECONDS and not self._link:  # these are system calls
                self._after_blocking = _Clocks.now()

    def note_end(self, backward_end: float, weights_released: float) -> None:
        trace.add("compute", "forward and backward", self._compute_start, backward_end)
        self._weights_released = weights_released
        before, self._step_seconds = self._step_seconds, time.perf_counter() - self._called
        if self._is_forced:
            return
        # One long time may be chance, so the shorter of two counts.
        seconds = self._step_seconds if self._link else min(before, self._step_seconds)
        looks = self._stats.steps % _STEPS_BETWEEN_LOOKS == 0  # by way of a blocking step
        other_work = 0.0 if looks else min(self._other_work)
        gains = gains_from_overlap(seconds, other_work, self._link)
        self.wants_overlap = gains or is_on_gpu(self._parameters[0])

    def _other_work_since(self, start: _Clocks) -> float:
        """The time in which the process slept or, with a core for it, the script computed."""
        wall, process, thread = map(operator.sub, _Clocks.now(), start)
        computed = thread - len(self._parameters) * _SECONDS_TO_QUEUE_A_PARAMETER
        return max(wall - process, computed if self._has_second_core else 0.0)
