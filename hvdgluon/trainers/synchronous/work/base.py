"""The part of a step or of allreduce_grads() that needs the gradients."""

import functools
import operator
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
from mxnet.ndarray import NDArray

from hvdgluon.tensors.gradients import GradientBuffer
from hvdgluon.tensors.holds import Hold
from hvdgluon.trainers.base import TrainerContext
from kvstore import trace

Callback = Callable[[], None]


class Plan(NamedTuple):
    """What all ranks have agreed on."""

    param_indices: Collection[int]
    scale: float
    """What turns the gradient sum into the mean."""
    leader: int
    """The first rank that is not waiting in join()."""
    flags: int
    already_summed: bool
    """Each rank's gradients are the global sum."""
    row_counts: Sequence[int]
    """By rank, the rows in its sparse gradients."""
    is_queued: bool


class Work(ABC):
    """Unless it is queued, the buffer is filled, and `run` is all that it needs.

    If it is, the script calls `queue`, starts the thread, and calls `call_optimizer`. The thread
    calls `run` and, whatever happens, `close`.
    """

    def __init__(self, context: TrainerContext, buffer: GradientBuffer, plan: Plan) -> None:
        self.ready: list[Hold] = []
        """By bucket. Each starts when its gradient can be read."""
        self.backward_end = time.perf_counter()
        self.update_seconds = 0.0
        self._context, self._group = context, context.group
        self._buffer, self._buckets = buffer, buffer.layout.buckets
        self._plan = plan
        self._gathered = plan.param_indices
        self._holds: list[Hold] = []

    def queue(self) -> None:
        """Place the holds. Whatever the script changes afterwards must not reach this work."""
        summed = self._gathered if self._plan.already_summed else ()
        by_bucket = enumerate(self._buffer.queue_gathering(self._gathered, summed))
        self.ready = [self._hold([*arrays, *self._written_with(n)]) for n, arrays in by_bucket]

    def call_optimizer(self) -> None:  # noqa: B027 (for MXNet's optimizers, which may read arrays)
        """The part of `queue` that may wait for the thread."""

    @abstractmethod
    def run(self, on_backward_end: Callback, on_approval: Callback) -> bool:
        """False if the gradient is not finite. The weights and the optimizer are then as before."""

    def fill(self, number: int) -> None:
        """Wait for a bucket's gradient, and put it into the buffer."""
        hold = self.ready[number]
        if hold.wait():
            self._buffer.gather(number, hold, self._gathered)
        else:  # all ranks skip, and this one's script gets the operator's error
            self._buffer.overwrite(number, np.nan)
        self.backward_end = max(self.backward_end, hold.started_at)

    def close(self, error: BaseException | None = None) -> None:
        for hold in list(self._holds):
            hold.release(error)

    def wait(self) -> None:
        """After `close`: until the engine is done with all holds."""
        for hold in self._holds:
            hold.wait()

    def _written_with(self, number: int) -> Sequence[NDArray]:
        """What else the thread needs when it uses this bucket."""
        return ()

    def _hold(self, arrays: Sequence[NDArray]) -> Hold:
        self._holds.append(hold := Hold(arrays))
        return hold

    def _complete_headers(self, flags: int, row_count: int = 0, checksum: int = 0) -> bool:
        """Exchange what a queued step's header could not tell yet. True if the checksums agree."""
        rows = np.zeros((self._group.size, 3), np.int64)
        rows[self._group.rank] = flags, row_count, checksum
        with trace.span("exchange", "rest of the headers"):
            self._group.sum_in_place(rows.reshape(-1).view(np.uint16), "step")
        all_flags, row_counts, checksums = rows.T.tolist()
        flags = functools.reduce(operator.or_, all_flags, self._plan.flags)
        self._plan = self._plan._replace(flags=flags, row_counts=row_counts)
        return len(set(checksums)) == 1
