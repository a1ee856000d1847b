"""A step in which the ranks differ. It takes two more exchanges than the usual one of `step.py`.

A gradient is stale on some ranks, one waits in join(), a layer has been thawed, or the script has
edited arrays by hand. A trainer's first step goes this way too.
"""

import functools
import operator
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hvdgluon.comm.headers import Flag, Header, by_rank
from hvdgluon.errors import JobError
from hvdgluon.tensors.edits import CLIPPING_CURE, EditLog
from hvdgluon.trainers.base import TrainerContext
from hvdgluon.trainers.optimizer_state import OptimizerState
from hvdgluon.trainers.synchronous import sums
from hvdgluon.trainers.synchronous.accumulator import Accumulator
from hvdgluon.trainers.synchronous.decision import Decision
from hvdgluon.trainers.synchronous.fingerprint import Fingerprint
from hvdgluon.trainers.synchronous.joining import catch_up
from hvdgluon.trainers.synchronous.layout_manager import LayoutManager


class Report(NamedTuple):
    """What one rank's gradient arrays hold."""

    fresh: Collection[int]
    """The parameters that its backward has reached."""
    unused_sums: Collection[int]
    """Those that hold the result of an allreduce_grads() that no update has used."""
    sum_checksums: Mapping[int, int]
    """For allreduce_grads(): of each gradient that holds an earlier call's result."""
    sample_count: float
    factors: Sequence[float] | None = None
    """Those by which the script has scaled its gradients, if it has also read them."""


class Gradients(NamedTuple):
    fresh: set[int]
    """The parameters that backward has reached on any rank."""
    to_update: set[int]
    equal_sums: set[int]
    """Those that hold one and the same earlier sum on all active ranks."""
    rewritten_sums: set[int]
    """Those that held one, until each rank wrote its own values there."""


def combine(reports: Sequence[Report], active: Sequence[int]) -> Gradients:
    fresh = {index for report in reports for index in report.fresh}
    unused_sums = {index for report in reports for index in report.unused_sums}
    checksums = [reports[rank].sum_checksums for rank in active]
    everywhere = set(checksums[0]).intersection(*checksums) - fresh
    equal = {index for index in everywhere if len({own[index] for own in checksums}) == 1}
    return Gradients(fresh, fresh | unused_sums, equal, everywhere - equal)


@dataclass
class UnevenStep:
    context: TrainerContext
    layouts: LayoutManager
    accumulator: Accumulator
    optimizer_state: OptimizerState
    fingerprint: Fingerprint
    edits: EditLog

    def agree(self, headers: Sequence[Header], decision: Decision) -> tuple[Decision, Gradients]:
        """Fill the buffer anew. Returns what the headers of a usual step would have told."""
        group, call = self.context.group, decision.call
        self._align(headers, decision)
        is_idle = bool(headers[group.rank].flags & (Flag.JOINED | Flag.EMPTY))
        is_idle &= not self.accumulator.batches
        held = sums.sums_among(self.context.parameters)
        own = self._report(held, call, is_idle)
        reports = [Report(*other) for other in group.allgather(own, call)]
        _refuse_own_clipping(reports)
        gradients = combine(reports, decision.active)

        strategy = self.layouts.strategy
        strategy.buffer.stage(held)
        strategy.buffer.wait()
        everything = strategy.buffer.layout.spec_by_index
        strategy.buffer.zero(everything if is_idle else self._left_out(own, held, gradients))
        flags = decision.flags & ~(Flag.NOT_FINITE | Flag.IN_FLIGHT)
        own_flags, row_count = strategy.begin(gradients.to_update, call != "allreduce_grads", False)
        # Ranks that share memory read each other's buffers once this exchange is over.
        all_flags, rows = zip(*group.allgather((own_flags, row_count), call), strict=True)
        flags = functools.reduce(operator.or_, all_flags, flags)
        counts = [report.sample_count for report in reports]
        return decision._replace(flags=flags, sample_counts=counts, row_counts=rows), gradients

    def _align(self, headers: Sequence[Header], decision: Decision) -> None:
        """Make sure that all ranks have the same settings, weights and layout."""
        active, call = decision.active, decision.call
        if len({headers[rank].fingerprint for rank in active}) > 1:
            raise self.fingerprint.explain(active, call)
        if len(active) < self.context.group.size:
            behind = self.context.group.rank not in active
            catch_up(self.context, self.optimizer_state, active[0], behind=behind, final=False)
            self.layouts.refresh()
        if decision.flags & Flag.NEW_LAYOUT:
            self.layouts.agree(active[0], call)
        elif decision.flags & Flag.COMPARE_WEIGHTS:
            self.layouts.compare_weights(call)

    def _report(self, held: dict[int, sums.Sum], call: str, is_idle: bool) -> Report:
        parameters, edits = self.context.parameters, self.edits
        checksums = {
            index: zlib.crc32(parameters[index].list_grad()[0].asnumpy().data)
            for index in (held if call == "allreduce_grads" else ())
        }
        return Report(
            [] if is_idle else self.layouts.fresh(),
            [] if is_idle else sums.unused(held),
            checksums,
            self.accumulator.sample_count,
            None if is_idle else edits.factors(),
        )

    def _left_out(self, own: Report, held: dict[int, sums.Sum], gradients: Gradients) -> list[int]:
        """The parameters for which this rank's gradient array is no part of the global gradient."""
        left_out = []
        for index in set(self.layouts.trainable).difference(own.fresh):
            # With 'write', a backward pass on any rank replaces the old gradient on all.
            adds = self.context.parameters[index].grad_req == "add"
            is_replaced = index in gradients.fresh and not adds
            is_copy = index in held and not held[index].is_owner
            if is_replaced or (is_copy and index not in gradients.rewritten_sums):
                left_out.append(index)
        return left_out


def _refuse_own_clipping(reports: Sequence[Report]) -> None:
    factors = {rank: own.factors for rank, own in enumerate(reports) if own.factors is not None}
    plain = np.array(list(factors.values()))
    counts = [[reports[rank].sample_count or 1] for rank in factors]  # as after a mean loss
    if factors and not any(np.allclose(each, each[0], 1e-3, 0) for each in (plain, plain / counts)):
        shown = {rank: f"{own[0]:.3g}" for rank, own in factors.items()}
        raise JobError(
            "Each rank has measured its own share of the gradient, and scaled it by a factor of "
            f"its own ({by_rank(shown)}). That does not clip the global gradient. {CLIPPING_CURE}"
        )
