"""Work for which the workers sum their gradients: gather, sum, check, and use each bucket."""

import math
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from hvdgluon.comm.headers import Flag
from hvdgluon.optim.flat import checked_scale
from hvdgluon.trainers.synchronous.sparse.row_sum import sum_rows
from hvdgluon.trainers.synchronous.work.base import Callback, Plan, Work
from kvstore import trace

if TYPE_CHECKING:
    from hvdgluon.trainers.synchronous.strategy import UpdateStrategy


class SummingWork(Work):
    updates = True

    def __init__(self, strategy: "UpdateStrategy", plan: Plan) -> None:
        super().__init__(strategy.context, strategy.buffer, plan)
        self._strategy, (self._reducer, stream) = strategy, strategy.summing()
        self._stream = stream if plan.is_queued and not plan.already_summed else None
        self._clip_norm = strategy.clip_norm if self.updates else None
        self._by_bucket = self._stream is not None and self.updates and not self._clip_norm
        """Each bucket is used when its sum arrives. Otherwise the norm of all comes first."""
        self._rows = self._buffer.rows
        self._summed_rows = strategy.rows_to_sum(plan.param_indices, self.updates)
        self._total = self._reducer.work

    def queue(self) -> None:
        super().queue()
        summed = self._gathered if self._plan.already_summed else ()
        self._rows = self._buffer.rows.queue_copy(summed)

    def run(self, on_backward_end: Callback, on_approval: Callback) -> bool:
        def after_backward() -> None:
            on_backward_end()
            self._sum_rows()

        def approve(scale: float = self._plan.scale) -> None:
            started, self._scale = time.perf_counter(), scale
            self._approve()
            self._note_time("approve", started)
            on_approval()

        if self._stream and self._by_bucket:
            is_finite = self._stream.sum_and_apply(self, after_backward, approve)
        else:
            scale = self._checked_scale(self._sum_everything(after_backward))
            if is_finite := scale is not None:
                approve(scale)
                for number in reversed(range(len(self._buckets))):
                    self.apply(number)
        self._reducer.host_group.barrier()  # the next gradient goes where the others still read
        self._finish() if is_finite else self._restore()
        return is_finite

    def apply(self, number: int) -> None:
        """Use one bucket's sum, and let the script's next operators have what that has written."""
        started = time.perf_counter()
        self._apply(number)
        if self.ready:
            self.ready[number].release()
        self._note_time(f"update {number}", started)

    def is_own_finite(self) -> bool:
        """After all buckets are filled. True on all ranks means that the sum is finite too."""
        return math.isfinite(self._rows_squared()) and self._is_dense_finite()

    def _is_dense_finite(self) -> bool:
        return True

    @abstractmethod
    def _measure(self, addends: Sequence[np.ndarray]) -> float:
        """The squared norm of their sum."""

    @abstractmethod
    def _approve(self) -> None: ...

    @abstractmethod
    def _apply(self, number: int) -> None: ...

    @abstractmethod
    def _finish(self) -> None: ...

    @abstractmethod
    def _restore(self) -> None: ...

    def _addends(self) -> Sequence[np.ndarray]:
        self._reducer.finish(self._plan.param_indices)
        return [self._buffer.flat]

    def _sum_everything(self, after_backward: Callback) -> Sequence[np.ndarray]:
        if self._stream:
            self._stream.sum_all(self, after_backward)
            return [self._total]
        for number in range(len(self.ready)):
            self.fill(number)
        after_backward()
        if self._plan.is_queued:  # otherwise the headers have told that all buffers are filled
            self._reducer.host_group.barrier()
        addends = [self._buffer.flat] if self._plan.already_summed else self._addends()
        self._total = addends[0]
        return addends

    def _checked_scale(self, addends: Sequence[np.ndarray]) -> float | None:
        started = time.perf_counter()
        squared_norm = self._measure(addends) + self._rows_squared()
        self._note_time("norm", started)
        return checked_scale(self._plan.scale, squared_norm, self._clip_norm)

    def _rows_squared(self) -> float:
        is_flagged = self._plan.flags & Flag.NOT_FINITE
        return math.nan if is_flagged else self._rows.squared_norm(self._summed_rows)

    def _sum_rows(self) -> None:
        if self._plan.is_queued and (self._rows.specs or self._plan.already_summed):
            self._compare_gradients()
        if not self._plan.already_summed:
            sum_rows(self._context, self._rows, self._summed_rows, self._plan.row_counts)

    def _compare_gradients(self) -> None:
        failed = Flag.NONE if self._rows.wait_for_copy() else Flag.NOT_FINITE
        plan, compares = self._plan, self._plan.already_summed and self._group.size > 1
        flags, count = self._strategy.inspect_rows(self._rows, plan.param_indices, self.updates)
        checksum = self._buffer.checksum(self._rows) if compares else 0
        if self._complete_headers(flags | failed, count, checksum):
            return
        # The ranks have edited the sum differently, and the leader's holds.
        if self._group.rank != plan.leader:
            for number in range(len(self._buckets)):
                self._buffer.overwrite(number, 0)
            for index in self._rows.specs:
                self._rows.zero(index)
        self._plan = self._plan._replace(already_summed=False)
        self._compare_gradients()

    def _note_time(self, name: str, started: float) -> None:
        now = time.perf_counter()
        self.update_seconds += now - started
        trace.add("update", name, started, now)
