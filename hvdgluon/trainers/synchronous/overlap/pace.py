"""Whether a step should return at once. That costs about a millisecond, so short ones block."""

import os
import time

from hvdgluon.data.activity import data_seconds
from hvdgluon.errors import UsageError
from hvdgluon.tensors import holds
from hvdgluon.tensors.parameters import is_on_gpu
from hvdgluon.trainers.base import TrainerContext
from kvstore import trace

_VARIABLE = "HVDGLUON_OVERLAP"
_WORTH_HIDING_SECONDS = 0.005
_LONG_SECONDS = 0.1


class Pace:
    """This rank's recent times. A step is queued if any rank has wanted that in the one before."""

    def __init__(self, context: TrainerContext) -> None:
        forced = os.environ.get(_VARIABLE, "") if holds.ARE_POSSIBLE else "0"
        if forced not in ("", "0", "1"):
            raise UsageError(f"{_VARIABLE} must be 0, 1 or unset, not {forced!r}.")
        self._forced = None if not forced else forced == "1"
        self.overlaps = self.wants_overlap = bool(self._forced)
        self._parameter = context.parameters[0]
        self._has_network = len(context.group.hosts.leaders) > 1
        self._called = self._returned = self._forward_could_start = time.perf_counter()
        self._data_seconds = data_seconds()
        self._between_steps = 0.0
        self._would_have_gained = False

    def note_call(self) -> None:
        self._called = time.perf_counter()
        self._between_steps = self._called - self._returned
        loading, self._data_seconds = data_seconds() - self._data_seconds, data_seconds()
        self._compute_start = max(self._returned + loading, self._forward_could_start)

    def note_return(self, backward_end: float | None) -> None:
        """A queued step does not know that time yet."""
        self._returned = time.perf_counter()
        trace.add("step", "step", self._called, self._returned)
        if backward_end is not None:
            self.note_end(backward_end, self._returned)

    def note_end(self, backward_end: float, first_release: float) -> None:
        trace.add("compute", "forward and backward", self._compute_start, backward_end)
        self._forward_could_start = first_release
        seconds = time.perf_counter() - self._called
        has_other_work = self._has_network or self._between_steps > _WORTH_HIDING_SECONDS
        gains = seconds > (_WORTH_HIDING_SECONDS if has_other_work else _LONG_SECONDS)
        if self._forced is None:  # one slow step on one host may be chance
            is_sure = self._would_have_gained or self._has_network
            self.wants_overlap = (gains and is_sure) or is_on_gpu(self._parameter)
        self._would_have_gained = gains
