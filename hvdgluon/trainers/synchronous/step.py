"""The usual synchronous step, from top to bottom: count, reduce, agree, update.

`uneven.py` has the steps in which the ranks differ, and `sums.py` what allreduce_grads() adds.
"""

import time
import warnings
import zlib
from collections.abc import Collection, Sequence

from hvdgluon.comm import background
from hvdgluon.comm.headers import Flag, Header
from hvdgluon.errors import JobError
from hvdgluon.tensors import optimizers
from hvdgluon.tensors.edits import EditLog
from hvdgluon.tensors.parameters import zero_gradients
from hvdgluon.trainers.base import MAX_SKIPS_IN_A_ROW, TrainerContext, stale_gradient_error
from hvdgluon.trainers.optimizer_state import OptimizerState
from hvdgluon.trainers.synchronous import sums
from hvdgluon.trainers.synchronous.accumulator import Accumulator
from hvdgluon.trainers.synchronous.decision import Counting, Decision, decide, total_samples
from hvdgluon.trainers.synchronous.fingerprint import Fingerprint
from hvdgluon.trainers.synchronous.layout_manager import LayoutManager
from hvdgluon.trainers.synchronous.overlap.pace import Pace
from hvdgluon.trainers.synchronous.overlap.queued_step import QueuedCall, QueuedStep
from hvdgluon.trainers.synchronous.uneven import UnevenStep
from hvdgluon.trainers.synchronous.work.base import Plan, Work
from hvdgluon.trainers.synchronous.work.publishing import Publishing
from kvstore import trace

_PASSING = Flag.NEW_LAYOUT | Flag.COMPARE_WEIGHTS
"""Reasons for an uneven step that the next one is not likely to have."""


class Step:
    def __init__(
        self,
        context: TrainerContext,
        layouts: LayoutManager,
        accumulator: Accumulator,
        optimizer_state: OptimizerState,
        counting: Counting,
        edits: EditLog,
    ) -> None:
        self._context, self._group = context, context.group
        self._layouts, self._accumulator = layouts, accumulator
        self._optimizer_state, self._counting, self._edits = optimizer_state, counting, edits
        self._fingerprint = Fingerprint(context, layouts, optimizer_state)
        parts = layouts, accumulator, optimizer_state, self._fingerprint, edits
        self._uneven = UnevenStep(context, *parts)
        self._pace = Pace(context)
        self._timed: Pace | None = None
        self._has_summed = False
        self.keeps_sum = False
        self._may_send = True
        """Whether to send gradients along with the headers. Not while the ranks keep differing."""

    def run(self, call: str, ignore_stale_grad: bool = False) -> None:
        """`call` is "step", "flush" or "allreduce_grads"."""
        # An update may be queued behind its own allreduce_grads(), and behind other trainers' work.
        background.finish(self._context.optimizer)
        if call == "allreduce_grads":
            background.finish(self)
        self._group.free_the_headers()
        # Only the first call after backward has something to hide.
        is_first = call == "allreduce_grads" or not self._has_summed
        self._timed, self._has_summed = self._pace if is_first else None, call == "allreduce_grads"
        if self._timed:
            self._timed.note_call()
        own, offered = self._offer(call, ignore_stale_grad)
        started = time.perf_counter()
        headers = self._group.exchange_headers(own)
        exchanged = time.perf_counter()
        self._context.stats.wait_seconds += exchanged - started
        is_queued = self._agree_and_update(headers, offered)
        if self._timed:
            self._timed.note_return(None if is_queued else started)
        trace.add("step", "headers", started, exchanged)

    def follow(self, headers: Sequence[Header]) -> None:
        """Take part in the other ranks' call, from join()."""
        self._accumulator.close()
        self._agree_and_update(headers, ())

    def discard(self, flags: int) -> None:
        """Complete the sums that some rank has sent beside its header, and ignore them."""
        if flags & Flag.IN_FLIGHT:
            background.finish()
        with self._group.watchdog.during("step"):
            if flags & Flag.SENT:
                self._layouts.strategy.discard()
            if flags & Flag.SENT_STATISTICS:
                self._layouts.statistics.discard()

    def _offer(self, call: str, ignore_stale_grad: bool) -> tuple[Header, Collection[int]]:
        """Count and begin to reduce. Returns the header, and the parameters with a gradient."""
        accumulator, layouts = self._accumulator, self._layouts
        accumulator.close()
        flags = Flag.FOLLOWABLE | (Flag.WANTS_OVERLAP if self._pace.wants_overlap else Flag.NONE)
        if self._context.keeps_stock_meaning and call == "step":
            flags |= Flag.STOCK | (Flag.KEEPS_SUM if self.keeps_sum else Flag.NONE)
        if ignore_stale_grad:
            flags |= Flag.IGNORE_STALE
        if call != "allreduce_grads" and not accumulator.batches:
            flags |= Flag.EMPTY
        offered: Collection[int] = ()
        detail = row_count = 0
        if not layouts.refresh():
            flags |= Flag.NEW_LAYOUT
        elif layouts.is_due_to_compare(self._edits.has_written_weights):
            flags |= Flag.COMPARE_WEIGHTS
        elif not flags & Flag.EMPTY:
            offered, own_flags, detail, row_count = self._begin_to_reduce(call != "allreduce_grads")
            flags |= own_flags
        if self._edits.has_read_gradients and (factors := self._edits.factors()) not in (
            None,
            [1, 1],
        ):
            detail = zlib.crc32(repr(factors).encode(), detail)
        if call == "flush" and self._group.open_joins:
            call = "step"  # one rank's short last window may meet another's full one
            flags |= Flag.LAST_WINDOW
        counts = accumulator.sample_count, detail, row_count
        header = Header(call, self._context.trainer_id, flags, self._fingerprint.take(), *counts)
        return header, offered

    def _begin_to_reduce(self, updates: bool) -> tuple[Collection[int], int, int, int]:
        """Returns the parameters with a gradient, and the header's flags, detail and rows."""
        layouts, strategy = self._layouts, self._layouts.strategy
        fresh, held = layouts.fresh(), sums.sums_among(self._context.parameters)
        summed, is_complete = sums.unused(held), len(fresh) == len(layouts.trainable)
        detail = 0 if is_complete else zlib.crc32(repr((fresh, summed)).encode())
        if held and (not updates or (summed and fresh)):
            return fresh, Flag.HAS_OLD_SUMS, detail, 0
        offered, flags = summed or fresh, Flag.SUMMED if summed else Flag.NONE
        # The last skip in a row raises, and step() itself should do that.
        may_raise = self._context.skips_in_a_row + 1 >= MAX_SKIPS_IN_A_ROW
        if self._pace.overlaps and strategy.can_queue() and not may_raise:
            return offered, flags | Flag.QUEUED, detail, 0

        background.finish()
        strategy.buffer.stage(held)
        own_flags, row_count = strategy.begin(offered, updates, self._may_send and is_complete)
        if summed and self._group.size > 1:  # the ranks' edits may differ
            detail ^= strategy.buffer.checksum(strategy.buffer.rows)
        if updates and layouts.averages_statistics and self._may_send:
            self._send_statistics()
            flags |= Flag.SENT_STATISTICS
        return offered, flags | own_flags, detail, row_count

    def _agree_and_update(self, headers: Sequence[Header], offered: Collection[int]) -> bool:
        """True if the step goes on in the background."""
        if (decision := decide(headers)) is None:
            return False
        self._pace.overlaps = bool(decision.flags & Flag.WANTS_OVERLAP)
        self._may_send = not decision.is_uneven or bool(decision.flags & _PASSING)
        equal_sums: Collection[int] = ()
        if decision.is_uneven:
            self.discard(decision.flags)
            decision, gradients = self._uneven.agree(headers, decision)
            offered, equal_sums = gradients.to_update, gradients.equal_sums
        if decision.call == "allreduce_grads":
            changed = set(self._layouts.trainable).difference(equal_sums)
            self._publish(decision, offered, changed)
            self._layouts.strategy.buffer.weights.mark_used()  # so that a later backward is noticed
            is_owner = self._group.rank == decision.active[0]
            sums.note_published(self._context.parameters, changed, offered, is_owner)
            return decision.is_queued
        try:
            sample_count = total_samples(headers, decision.sample_counts, self._counting)
            if sample_count and not decision.flags & Flag.IGNORE_STALE:
                self._refuse_stale(offered)
        except (JobError, UserWarning):
            self.discard(decision.flags)
            raise
        return self._update(decision, set(offered), sample_count)

    def _refuse_stale(self, param_indices: Collection[int]) -> None:
        parameters, frozen = self._context.parameters, self._layouts.frozen
        if len(param_indices) + len(frozen) < len(parameters):
            stale = set(range(len(parameters))).difference(param_indices, frozen)
            raise stale_gradient_error(parameters[min(stale)].name, " on any rank")

    def _update(self, decision: Decision, param_indices: set[int], sample_count: float) -> bool:
        context, layouts, strategy = self._context, self._layouts, self._layouts.strategy
        if self._optimizer_state.loaded is not None:
            layouts.import_states(self._optimizer_state.take_loaded())
        if not sample_count or not param_indices:
            self.discard(decision.flags)
            if param_indices:
                warnings.warn("Skipped an update in which no rank had samples.", RuntimeWarning, 2)
            strategy.buffer.clear(self._end_window())
            return False
        if decision.flags & Flag.KEEPS_SUM and not decision.already_summed:
            self._publish(decision, param_indices, param_indices)
            decision = decision._replace(already_summed=True)
        scale = optimizers.gradient_scale(context.trainer) / sample_count
        with self._group.watchdog.during(decision.call):
            work = strategy.update(_plan(decision, param_indices, scale))
        if decision.is_queued:
            counts = sample_count, self._accumulator.sample_count
            step = QueuedStep(context, work, self._timed, layouts, *counts)
            step.start(decision.call, context.optimizer)
            for index in self._end_window():
                zero_gradients(context.parameters[index])
            return True
        with self._group.watchdog.during(decision.call):
            if layouts.averages_statistics and not decision.flags & Flag.SENT_STATISTICS:
                self._send_statistics()
            is_applied = self._run_now(work)
            if not layouts.averages_statistics and not is_applied:  # a NaN would stay for good
                self._send_statistics()
            if layouts.averages_statistics or not is_applied:
                layouts.statistics.receive(layouts.statistics.arrays())
        if (to_clear := self._end_window()) or not is_applied:
            strategy.buffer.clear(to_clear if is_applied else layouts.trainable)
        context.note_update(is_applied, sample_count, optimizers.loss_scaler(context.trainer))
        return False

    def _publish(
        self, decision: Decision, param_indices: Collection[int], targets: Collection[int]
    ) -> None:
        with self._group.watchdog.during(decision.call):
            work = Publishing(self._layouts.strategy, _plan(decision, param_indices), targets)
            if decision.is_queued:
                QueuedCall(self._context, work, self._timed).start(decision.call, self)
            else:
                self._run_now(work)

    def _run_now(self, work: Work) -> bool:
        is_applied = work.run(lambda: None, lambda: None)
        self._context.stats.count_seconds(work.backward_end, work.update_seconds)
        return is_applied

    def _send_statistics(self) -> None:
        statistics = self._layouts.statistics
        statistics.send(statistics.arrays(), self._accumulator.sample_count)

    def _end_window(self) -> list[int]:
        """Returns the parameters whose gradients must be cleared."""
        sums.note_used(self._context.parameters)
        self._layouts.strategy.buffer.weights.mark_used()
        self._accumulator.reset()
        return self._layouts.trainable if self._accumulator.length > 1 else []


def _plan(decision: Decision, param_indices: Collection[int], scale: float = 1.0) -> Plan:
    agreed = decision.flags, decision.already_summed, decision.row_counts, decision.is_queued
    return Plan(param_indices, scale, decision.active[0], *agreed)
