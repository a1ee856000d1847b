"""Whether a step should return at once. That has a cost, so it needs something to hide."""

import os
import time

from hvdgluon.data.activity import data_seconds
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


def gains_from_overlap(step: float, pause: float, param_count: int, has_network: bool) -> bool:
    """`step` is the seconds until the update is done, and `pause` those until the next call."""
    if has_network:
        return step > _SHORT_SECONDS
    other_work = pause - param_count * _SECONDS_TO_QUEUE_A_PARAMETER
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
        self._has_network = len(context.group.hosts.leaders) > 1
        self._returned = self._weights_released = time.perf_counter()
        self._data_seconds = data_seconds()
        self._has_blocked = False
        self._pauses = (0.0, 0.0)
        self._step_seconds = 0.0

    def note_call(self) -> None:
        self._called = time.perf_counter()
        if self._has_blocked:  # after a queued step, the script may have waited for that step
            self._pauses = (self._pauses[1], self._called - self._returned)
        loading, self._data_seconds = data_seconds() - self._data_seconds, data_seconds()
        self._compute_start = max(self._returned + loading, self._weights_released)

    def note_return(self, backward_end: float | None) -> None:
        """A queued step passes None, and later calls `note_end`."""
        self._returned = time.perf_counter()
        self._has_blocked = backward_end is not None
        trace.add("step", "step", self._called, self._returned)
        if backward_end is not None:
            self.note_end(backward_end, self._returned)

    def note_end(self, backward_end: float, weights_released: float) -> None:
        trace.add("compute", "forward and backward", self._compute_start, backward_end)
        self._weights_released = weights_released
        before, self._step_seconds = self._step_seconds, time.perf_counter() - self._called
        if self._is_forced:
            return
        # One long time may be chance, so the shorter of two counts.
        seconds = self._step_seconds if self._has_network else min(before, self._step_seconds)
        looks = self._stats.steps % _STEPS_BETWEEN_LOOKS == 0  # a blocking step shows the pause
        pause = 0.0 if looks else min(self._pauses)
        self.wants_overlap = is_on_gpu(self._parameters[0]) or gains_from_overlap(
            seconds, pause, len(self._parameters), self._has_network
        )
