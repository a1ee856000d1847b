"""One synchronous step, from top to bottom: exchange headers, decide, carry out."""

import functools
import operator
import time
import warnings
import zlib
from collections.abc import Collection, Sequence

from hvdgluon.comm import background
from hvdgluon.comm.headers import Flag, Header
from hvdgluon.comm.stopping import stop_is_requested
from hvdgluon.errors import JobError
from hvdgluon.tensors import optimizers
from hvdgluon.tensors.parameters import zero_gradients
from hvdgluon.trainers.base import TrainerContext, stale_gradient_error
from hvdgluon.trainers.optimizer_state import OptimizerState
from hvdgluon.trainers.statistics import repair_statistics, statistics_of
from hvdgluon.trainers.synchronous import sums
from hvdgluon.trainers.synchronous.accumulator import Accumulator
from hvdgluon.trainers.synchronous.decision import (
    Counting,
    Decision,
    Gradients,
    Report,
    asks_to_stop,
    combine,
    decide,
    total_samples,
)
from hvdgluon.trainers.synchronous.fingerprint import Fingerprint
from hvdgluon.trainers.synchronous.joining import catch_up
from hvdgluon.trainers.synchronous.layout_manager import LayoutManager
from hvdgluon.trainers.synchronous.overlap.pace import Pace
from hvdgluon.trainers.synchronous.overlap.queued_step import QueuedStep
from hvdgluon.trainers.synchronous.strategy import Update, UpdateStrategy
from kvstore import trace


class Step:
    def __init__(
        self,
        context: TrainerContext,
        layouts: LayoutManager,
        accumulator: Accumulator,
        optimizer_state: OptimizerState,
        counting: Counting,
    ) -> None:
        self.should_stop = False
        self._context = context
        self._group = context.group
        self._layouts = layouts
        self._accumulator = accumulator
        self._optimizer_state = optimizer_state
        self._counting = counting
        self._fingerprint = Fingerprint(context, layouts, optimizer_state)
        self._may_send = True
        """Whether to send gradients along with the headers. Not while the ranks keep differing."""
        self._pace = Pace(context)

    def run(self, call: str, ignore_stale_grad: bool = False) -> None:
        """`call` is "step", "flush" or "allreduce_grads"."""
        self._group.finish_queued_work()
        self._pace.note_call()
        own, report = self._prepare(call, ignore_stale_grad)
        started = time.perf_counter()
        headers = self._group.exchange_headers(own)
        exchanged = time.perf_counter()
        self._context.stats.wait_seconds += exchanged - started
        is_queued = self._carry_out(headers, report)
        self._pace.note_return(None if is_queued else started)
        trace.add("step", "headers", started, exchanged)

    def follow(self, headers: Sequence[Header]) -> None:
        """Take part in the other ranks' call, from join()."""
        self._accumulator.close()
        self._carry_out(headers, None)

    def discard_round(self) -> None:
        with self._group.watchdog.during("step"):
            self._strategy.discard()

    @property
    def _strategy(self) -> UpdateStrategy:
        assert self._layouts.strategy is not None
        return self._layouts.strategy

    # Before the exchange

    def _prepare(self, call: str, ignore_stale_grad: bool) -> tuple[Header, Report | None]:
        """Copy the gradients into the flat buffer, and describe them in this rank's header."""
        self._accumulator.close()
        flags = Flag.FOLLOWABLE | (Flag.WANTS_OVERLAP if self._pace.wants_overlap else Flag.NONE)
        if ignore_stale_grad:
            flags |= Flag.IGNORE_STALE
        if stop_is_requested():
            flags |= Flag.STOP
        if call != "allreduce_grads" and not self._accumulator.batches:
            flags |= Flag.EMPTY
        report, detail, row_count = None, 0, 0
        if not self._layouts.refresh():
            flags |= Flag.NEW_LAYOUT
        elif not flags & Flag.EMPTY:
            report, own_flags, detail = self._stage_own(call)
            flags, row_count = flags | own_flags, self._strategy.row_count
        if call == "flush" and self._group.open_joins:
            call = "step"  # one rank's short last window may meet another's full one
            flags |= Flag.LAST_WINDOW
        counts = self._accumulator.sample_count, detail, row_count
        header = Header(call, self._context.trainer_id, flags, self._fingerprint.take(), *counts)
        return header, report

    def _stage_own(self, call: str) -> tuple[Report, int, int]:
        """Returns this rank's report, and the flags and the detail for its header."""
        held, buffer = sums.sums_among(self._context.parameters), self._strategy.buffer
        report = self._report(held)
        is_complete = len(report.fresh) == len(self._layouts.trainable)  # the usual case
        detail = 0 if is_complete else zlib.crc32(repr((report.fresh, report.unused_sums)).encode())
        if call != "allreduce_grads" and not held and self._can_queue(report.fresh):
            return report, Flag.QUEUED, detail
        buffer.stage(held)
        if is_complete:
            return report, self._strategy.begin(report.fresh, self._may_send), detail
        if call != "allreduce_grads" and report.unused_sums and not report.fresh:
            flags = Flag.SUMMED | self._strategy.begin(report.unused_sums, may_send=False)
            if self._group.size > 1:  # the ranks' edits may differ
                detail = buffer.rows.checksum(zlib.crc32(buffer.on_host().data, detail))
            return report, flags, detail
        if report.unused_sums or (held and call == "allreduce_grads"):
            return report, Flag.HAS_OLD_SUMS, detail
        return report, self._strategy.begin(report.fresh, may_send=False), detail

    def _can_queue(self, param_indices: Collection[int]) -> bool:
        """Not if the caller needs the outcome: for AMP's next loss scale, or after a skip."""
        context = self._context
        return (
            self._pace.overlaps
            and not context.skips_in_a_row
            and optimizers.loss_scaler(context.trainer) is None
            and self._optimizer_state.loaded is None
            and self._strategy.can_queue(param_indices)
        )

    def _report(self, held: dict[int, sums.Sum], with_checksums: bool = False) -> Report:
        parameters, trainable = self._context.parameters, self._layouts.trainable
        stale = set(self._strategy.buffer.weights.stale())
        checksums = {
            index: zlib.crc32(parameters[index].list_grad()[0].asnumpy().data)
            for index in (held if with_checksums else ())
        }
        return Report(
            [index for index in trainable if index not in stale] if stale else trainable,
            [index for index, known in held.items() if known.is_unused],
            checksums,
            self._accumulator.sample_count,
        )

    # After the exchange

    def _carry_out(self, headers: Sequence[Header], report: Report | None) -> bool:
        """True if the step goes on in the background."""
        self.should_stop |= asks_to_stop(headers)
        if (decision := decide(headers)) is None:
            return False
        flags, row_counts = decision.flags, [header.row_count for header in headers]
        self._pace.overlaps = bool(flags & Flag.WANTS_OVERLAP)
        self._may_send = not decision.needs_reports or bool(flags & Flag.NEW_LAYOUT)
        if flags & Flag.SENT and decision.needs_reports:
            # Only some ranks have sent. Reading a weight would wait for that unfinished sum.
            self.discard_round()
            flags &= ~Flag.SENT
        try:
            self._align_ranks(decision)
            if decision.needs_reports or report is None:
                reports, gradients = self._exchange_reports(headers, decision)
                flags, row_counts = self._begin_again(decision.call, flags, gradients)
                counts = [other.sample_count for other in reports]
            else:
                gradients = combine([report], [0])
                counts = [header.sample_count for header in headers]
            only_sums = decision.call == "allreduce_grads"
            sample_count = 0 if only_sums else total_samples(headers, counts, self._counting)
            if sample_count and not flags & Flag.IGNORE_STALE:
                self._refuse_stale(gradients.to_update)
        except (JobError, UserWarning):
            if flags & Flag.SENT:
                self.discard_round()
            raise
        if only_sums:
            self._publish_sums(decision, gradients, row_counts)
            return False
        scale = optimizers.gradient_scale(self._context.trainer) / (sample_count or 1)
        update = Update(
            gradients.to_update,
            scale,
            decision.active[0],
            flags,
            decision.already_summed,
            row_counts,
        )
        return self._update(decision, update, sample_count)

    def _align_ranks(self, decision: Decision) -> None:
        """Make sure that all ranks have the same settings, weights and layout."""
        context, active, call = self._context, decision.active, decision.call
        if decision.settings_differ:
            raise self._fingerprint.explain(active, call)
        if len(active) < self._group.size:
            behind = self._group.rank not in active
            catch_up(context, self._optimizer_state, active[0], behind=behind, final=False)
            self._layouts.refresh()
        if decision.flags & Flag.NEW_LAYOUT:
            self._layouts.agree(active[0], call)
        else:
            self._layouts.check_drift(call)

    def _exchange_reports(
        self, headers: Sequence[Header], decision: Decision
    ) -> tuple[list[Report], Gradients]:
        """The slower way, for a step in which the ranks differ. It takes two more exchanges."""
        group, call, own_flags = self._group, decision.call, headers[self._group.rank].flags
        is_idle = bool(own_flags & (Flag.JOINED | Flag.EMPTY)) and not self._accumulator.batches
        held = sums.sums_among(self._context.parameters)
        own = self._report(held, with_checksums=call == "allreduce_grads")
        own = own._replace(fresh=[], unused_sums=[]) if is_idle else own
        reports = [Report(*other) for other in group.allgather(own, call)]
        gradients = combine(reports, decision.active)
        buffer = self._strategy.buffer
        buffer.stage(held)
        buffer.wait()
        everything = buffer.layout.spec_by_index
        buffer.zero(everything if is_idle else self._left_out(own, held, gradients))
        return reports, gradients

    def _begin_again(self, call: str, flags: int, gradients: Gradients) -> tuple[int, list[int]]:
        """Returns what the headers would have told: the flags, and each rank's row count."""
        flags = flags & ~Flag.NOT_FINITE | self._strategy.begin(gradients.to_update, may_send=False)
        # Ranks that share memory read each other's buffers once this exchange is over.
        everyones = self._group.allgather((flags, self._strategy.row_count), call)
        all_flags, row_counts = zip(*everyones, strict=True)
        return functools.reduce(operator.or_, all_flags), list(row_counts)

    def _left_out(self, own: Report, held: dict[int, sums.Sum], gradients: Gradients) -> list[int]:
        """The parameters for which this rank's gradient array is no part of the global gradient."""
        left_out = []
        for index in set(self._layouts.trainable).difference(own.fresh):
            # With 'write', a backward pass on any rank replaces the old gradient on all.
            adds = self._context.parameters[index].grad_req == "add"
            is_replaced = index in gradients.fresh and not adds
            is_copy = index in held and not held[index].is_owner
            if is_replaced or (is_copy and index not in gradients.rewritten_sums):
                left_out.append(index)
        return left_out

    def _refuse_stale(self, param_indices: Collection[int]) -> None:
        parameters, frozen = self._context.parameters, self._layouts.frozen
        if len(param_indices) + len(frozen) < len(parameters):
            stale = set(range(len(parameters))).difference(param_indices, frozen)
            raise stale_gradient_error(parameters[min(stale)].name, " on any rank")

    def _publish_sums(
        self, decision: Decision, gradients: Gradients, row_counts: list[int]
    ) -> None:
        with self._group.watchdog.during(decision.call):
            self._strategy.reduce(gradients.to_update, row_counts)
        changed = set(self._layouts.trainable) - gradients.equal_sums
        self._strategy.buffer.publish(changed)
        self._strategy.buffer.weights.mark_used()  # so that a later backward pass is noticed
        is_owner = self._group.rank == decision.active[0]
        for index in changed:
            sums.note_sum(self._context.parameters[index], is_owner, index in gradients.to_update)

    def _update(self, decision: Decision, update: Update, sample_count: float) -> bool:
        context, call = self._context, decision.call
        if (loaded := self._optimizer_state.take_loaded()) is not None:
            self._layouts.import_states(loaded)
        if not sample_count or not update.param_indices:
            if update.flags & Flag.SENT:
                self.discard_round()
            if update.param_indices:
                warnings.warn("Skipped an update in which no rank had samples.", RuntimeWarning, 2)
            self._strategy.buffer.clear(self._end_window())
            return False
        if decision.is_queued:
            with self._group.watchdog.during(call):
                step = QueuedStep(context, self._strategy, update, sample_count, self._pace)
            background.start(functools.partial(step.finish, call))
            for index in self._end_window():
                zero_gradients(context.parameters[index])
            return True
        with self._group.watchdog.during(call):
            applied = self._strategy.apply(update)
        to_clear = self._end_window()
        if to_clear or not applied:
            self._strategy.buffer.clear(to_clear if applied else self._layouts.trainable)
        if not applied:
            statistics = statistics_of(context.parameters)
            repair_statistics(self._group, context.parameters, statistics, call)
        context.note_update(applied, sample_count, optimizers.loss_scaler(context.trainer))
        return False

    def _end_window(self) -> list[int]:
        """Returns the parameters whose gradients must be cleared."""
        parameters = self._context.parameters
        for index in sums.sums_among(parameters):
            sums.note_used(parameters[index])
        self._strategy.buffer.weights.mark_used()
        self._accumulator.reset()
        if self._accumulator.length > 1:
            return self._layouts.trainable
        return self._layouts.unwritten_biases
