"""The one step that all synchronous trainers take: count, reduce, scale, clip, update."""

import functools
import operator
import time
import warnings
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from mxnet.gluon import Trainer

from hvdgluon.errors import JobError
from hvdgluon.gradients.window import Window
from hvdgluon.group import roll_call as marks
from hvdgluon.group.roll_call import Entry
from hvdgluon.group.stopping import stop_is_requested
from hvdgluon.internals import optimizers
from hvdgluon.state.optimizer import OptimizerState
from hvdgluon.state.statistics import repair_statistics
from hvdgluon.trainers.counting import Counting
from hvdgluon.trainers.fingerprint import Fingerprint
from hvdgluon.trainers.joining import catch_up
from hvdgluon.trainers.plan import Plan
from hvdgluon.updates.path import Order, Path, Training

MAX_SKIPS_IN_A_ROW = 50
"""AMP's scaler needs about 30 to come down from its highest scale."""


@dataclass
class _Round:
    call: str
    entries: Sequence[Entry]
    active: list[int]
    flags: int


class SharedStep:
    def __init__(
        self,
        trainer: Trainer,
        training: Training,
        plan: Plan,
        window: Window,
        state: OptimizerState,
        counting: Counting,
    ) -> None:
        self._trainer = trainer
        self._training = training
        self._group = training.group
        self._plan = plan
        self._window = window
        self._state = state
        self._counting = counting
        self.should_stop = False
        self._fingerprint = Fingerprint(trainer, plan, state)
        self._summed: set[int] | None = None
        """Between allreduce_grads() and update(): the parameters that have a new gradient."""
        self._published: set[int] = set()
        self._skips_in_a_row = 0

    def run(self, call: str, ignore_stale_grad: bool = False) -> None:
        """`call` is "step", "flush" or "allreduce_grads"."""
        self._window.close()
        fits = self._plan.refresh()
        stale = self._stale() if fits else []
        if call == "step" and self._summed is not None and len(stale) == len(self._plan.trainable):
            call = "update"  # no backward pass since allreduce_grads()
        flags = marks.FOLLOWABLE | (marks.IGNORE_STALE if ignore_stale_grad else 0)
        if call != "allreduce_grads" and not self._window.batches:
            flags |= marks.EMPTY
        if stop_is_requested():
            flags |= marks.STOP
        detail = zlib.crc32(repr(stale).encode()) if stale else 0
        if not fits:
            flags |= marks.NEW_LAYOUT
        elif not flags & marks.EMPTY:
            self._path.local.stage(first_context_only=call == "update")
            counting = (self._summed or ()) if call == "update" else self._contributing(stale)
            flags |= self._path.begin(counting, may_send=not stale and call != "update")
            if call == "update":
                detail = _checksum(self._path.local.flat)
        if call == "flush" and self._group.open_joins:
            call = "step"  # one rank's short last window may meet another's full one
            flags |= marks.LAST_WINDOW
        own = Entry(
            call,
            self._training.number,
            flags,
            self._fingerprint.take(),
            self._window.weight,
            detail,
        )
        started = time.perf_counter()
        entries = self._group.roll_call(own)
        self._training.stats.wait_seconds += time.perf_counter() - started
        self._settle(entries, stale)

    def follow(self, entries: Sequence[Entry]) -> None:
        self._window.close()
        self._settle(entries, None)

    def note_stop(self, entries: Sequence[Entry]) -> None:
        self.should_stop |= any(entry.flags & marks.STOP for entry in entries)

    def discard_round(self) -> None:
        with self._group.watchdog.during("step"):
            self._path.discard()

    @property
    def _path(self) -> Path:
        assert self._plan.path is not None
        return self._plan.path

    def _stale(self) -> list[int]:
        return self._path.local.weights.stale()

    def _contributing(self, stale: Collection[int]) -> Collection[int]:
        """A stale 'write' gradient is an earlier step's. A stale 'add' one is the user's sum."""
        if not stale:
            return self._plan.trainable
        parameters = self._training.parameters
        left_over = {n for n in stale if parameters[n].grad_req == "write"}
        return [n for n in self._plan.trainable if n not in left_over]

    def _settle(self, entries: Sequence[Entry], stale: list[int] | None) -> None:
        """Every rank reaches each decision here from the same entries."""
        self.note_stop(entries)
        if all(entry.flags & (marks.EMPTY | marks.JOINED) for entry in entries):
            return
        active = [rank for rank, entry in enumerate(entries) if not entry.flags & marks.JOINED]
        flags = functools.reduce(operator.or_, (entries[rank].flags for rank in active))
        this = _Round(entries[active[0]].call, entries, active, flags)
        if flags & marks.SENT and flags & marks.NEW_LAYOUT:
            self.discard_round()
            this.flags &= ~marks.SENT
        try:
            numbers, weight = self._agree(this, stale)
        except (JobError, UserWarning):
            if this.flags & marks.SENT:
                self.discard_round()
            raise
        if this.call == "allreduce_grads":
            with self._group.watchdog.during(this.call):
                self._path.reduce(numbers)
            self._path.local.publish(set(self._plan.trainable) - self._left_over_sums(numbers))
            self._summed = set(numbers)
            self._path.local.weights.mark_used()
        else:
            self._update(this, numbers, weight)

    def _agree(self, this: _Round, stale: list[int] | None) -> tuple[Collection[int], float]:
        """The parameters that have a new gradient on any rank, and the global weight."""
        group, entries = self._group, this.entries
        if len({entries[rank].fingerprint for rank in this.active}) > 1:
            raise self._fingerprint.explain(group, this.active, this.call)
        some_joined = len(this.active) < group.size
        if some_joined:
            behind = group.rank not in this.active
            catch_up(group, self._trainer, self._state, this.active[0], behind=behind, final=False)
            self._plan.refresh()
        if this.flags & marks.NEW_LAYOUT:
            self._plan.agree(this.active[0], this.call)
        elif (period := self._training.check_drift) and self._training.stats.steps % period == 0:
            self._plan.check_equal_weights(this.call)
        uniform = len({entry.detail for entry in entries}) == 1
        numbers: Collection[int]
        if some_joined or not uniform or this.flags & (marks.NEW_LAYOUT | marks.EMPTY):
            numbers, weights, late_flags = self._confer(this)
            this.flags |= late_flags
        else:
            weights = [entry.weight for entry in entries]
            numbers = set(self._plan.trainable).difference(stale) if stale else self._plan.trainable
        if this.call == "update":
            numbers = (self._summed or set()).intersection(self._plan.trainable)
        if this.call == "allreduce_grads":
            return numbers, 0.0
        short = marks.EMPTY | marks.LAST_WINDOW
        stepping = {r: weights[r] for r in this.active if not entries[r].flags & short}
        waiting = {rank: weight for rank, weight in enumerate(weights) if rank not in stepping}
        weight = self._counting.total(stepping, waiting)
        if weight > 0 and not this.flags & marks.IGNORE_STALE:
            self._refuse_stale(numbers)
        return numbers, weight

    def _confer(self, this: _Round) -> tuple[set[int], list[float], int]:
        """The slower way to agree, for a step in which the ranks differ."""
        group, local, own = self._group, self._path.local, this.entries[self._group.rank]
        idle = bool(own.flags & (marks.JOINED | marks.EMPTY)) and not self._window.batches
        stale = self._plan.trainable if idle else self._stale()
        everyone = group.allgather((stale, self._window.weight), this.call)
        numbers = set(self._plan.trainable).difference(
            set.intersection(*(set(s) for s, _ in everyone))
        )
        if not own.flags & marks.SENT or not this.flags & marks.SENT:
            local.stage(first_context_only=this.call == "update")
            local.wait()
            if this.call == "update":
                # The user's edits differ between the ranks, or a joined rank has made none.
                local.flat[:] = group.broadcast(local.flat, this.active[0], this.call)
            else:
                local.zero(
                    local.layout.slots if idle else numbers.difference(self._contributing(stale))
                )
        # Ranks that share memory read each other's buffers once this exchange is over.
        flags = this.flags & marks.SENT
        if not own.flags & flags:
            flags |= self._path.begin(numbers, may_send=False)
        late_flags = group.allgather(flags, this.call)
        return (
            numbers,
            [weight for _, weight in everyone],
            functools.reduce(operator.or_, late_flags),
        )

    def _left_over_sums(self, numbers: Collection[int]) -> set[int]:
        """Stale gradients that an earlier allreduce_grads() has made equal on all ranks."""
        parameters = self._training.parameters
        stale = sorted(self._published.intersection(self._plan.trainable).difference(numbers))
        self._published.update(self._plan.trainable)
        if not stale:
            return set()
        own = [zlib.crc32(parameters[n].list_grad()[0].asnumpy()) for n in stale]
        everyone = self._group.allgather(own, "allreduce_grads")
        return {n for i, n in enumerate(stale) if len({sums[i] for sums in everyone}) == 1}

    def _refuse_stale(self, numbers: Collection[int]) -> None:
        parameters = self._training.parameters
        if len(numbers) + len(self._plan.frozen) < len(parameters):
            name = next(
                parameter.name
                for number, parameter in enumerate(parameters)
                if number not in numbers and number not in self._plan.frozen
            )
            raise stale_gradient_error(name, " on any rank")

    def _update(self, this: _Round, numbers: Collection[int], weight: float) -> None:
        stats = self._training.stats
        waiting = self._state.take_waiting()
        if waiting is not None:
            self._plan.restore(waiting)
        if weight == 0 or not numbers:
            if this.flags & marks.SENT:
                self.discard_round()
            if numbers:
                warnings.warn("Skipped an update in which no rank had samples.", RuntimeWarning, 5)
            self._start_window(clean=False)
            return
        scale = optimizers.gradient_scale(self._trainer) / weight
        order = Order(set(numbers), scale, this.active[0], this.flags, this.call == "update")
        with self._group.watchdog.during(this.call):
            applied = self._path.apply(order)
        self._start_window(clean=not applied)
        scaler = optimizers.loss_scaler(self._trainer)
        if scaler is not None:
            optimizers.report_overflow(scaler, not applied)
        if applied:
            stats.steps += 1
            stats.samples += weight
            self._skips_in_a_row = 0
        else:
            stats.skipped += 1
            repair_statistics(self._group, self._training.parameters, this.call)
            self._note_skip(expected=scaler is not None)

    def _note_skip(self, expected: bool) -> None:
        self._skips_in_a_row += 1
        if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise JobError(
                f"The gradient was not finite in {self._skips_in_a_row} updates in a row, so "
                "training has stopped. Lower the learning rate, or look for NaN in the data."
            )
        if not expected:  # AMP overflows on purpose, to find its scale
            warnings.warn(
                "Skipped an update on all ranks: the gradient is non-finite (NaN or infinity) "
                f"after {self._training.optimizer.num_update} updates.",
                RuntimeWarning,
                stacklevel=6,
            )

    def _start_window(self, clean: bool) -> None:
        self._path.local.weights.mark_used()
        if clean or self._window.length > 1:
            self._path.local.clear(self._plan.trainable)
        elif self._plan.unwritten_biases:
            self._path.local.clear(self._plan.unwritten_biases)
        self._window.reset()
        self._summed = None


def stale_gradient_error(name: str, where: str = "") -> UserWarning:
    """Of the type that gluon.Trainer raises."""
    return UserWarning(
        f"Gradient of Parameter `{name}` has not been updated by backward{where} since the last "
        "step. If the model uses only some of its parameters on purpose, pass "
        "ignore_stale_grad=True, and they are left as they are."
    )


def _checksum(flat: np.ndarray) -> int:
    return int(flat.view(np.uint64).sum())
