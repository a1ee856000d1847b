"""`Trainer`: a gluon.Trainer for any engine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from mxnet import gluon
from mxnet.optimizer import Optimizer

from hvdgluon.data.activity import note_training_step
from hvdgluon.errors import UsageError
from hvdgluon.gradients.compression import parse_compression
from hvdgluon.gradients.window import Window
from hvdgluon.group import roll_call as marks
from hvdgluon.group.roll_call import Entry
from hvdgluon.group.stopping import listen_for_sigterm, stop_is_requested
from hvdgluon.internals.optimizers import unwrap
from hvdgluon.internals.parameters import is_initialized
from hvdgluon.job import current_group
from hvdgluon.randomness import draw_seed
from hvdgluon.state import states_file
from hvdgluon.state.initial_weights import equalize
from hvdgluon.state.optimizer import OptimizerState
from hvdgluon.state.weights import in_common_order, named, number_parameters
from hvdgluon.stats import Stats
from hvdgluon.trainers.counting import Counting
from hvdgluon.trainers.joining import catch_up
from hvdgluon.trainers.options import (
    Options,
    check_parameters,
    check_ranks_agree,
    check_store,
    check_weight,
)
from hvdgluon.trainers.plan import Plan
from hvdgluon.trainers.progress import Progress
from hvdgluon.trainers.step import SharedStep
from hvdgluon.updates.path import Training
from hvdgluon.updates.settings import may_draw_random_numbers


class Trainer(gluon.Trainer):
    """Takes the steps of one process on the global batch, on any engine.

    All ranks build it together, which gives them rank 0's weights. They also call `step`,
    `allreduce_grads`, `update` and `flush` together.

    Args:
        params, optimizer, optimizer_params: as for gluon.Trainer.
        kvstore: any synchronous store or its name. The launcher decides the engine all the same.
        compression_params: gluon.Trainer's name for `compression`.
        accumulate: update, and communicate, once in this many calls of `step`.
        clip_norm: scale the global mean gradient down to at most this norm.
        compression: "fp16", "powersgd" or "2bit", or a dict with that "type" and its settings.
        shared_memory: whether ranks on one host meet in shared memory. By default they do.
        update_on_kvstore: run the optimizer on the parameter servers. By default the workers do.
        check_drift: compare the ranks' weights once in this many updates, and raise if they differ.
    """

    _counting = Counting()
    _listen_for_sigterm = staticmethod(listen_for_sigterm)

    def __init__(
        self,
        params: Any,
        optimizer: str | Optimizer,
        optimizer_params: dict[str, Any] | None = None,
        kvstore: Any = "device",
        compression_params: dict[str, Any] | None = None,
        update_on_kvstore: bool | None = None,
        *,
        accumulate: int = 1,
        clip_norm: float | None = None,
        compression: Any = None,
        shared_memory: bool | None = None,
        check_drift: int | None = None,
    ) -> None:
        check_store(kvstore, type(self).__name__)
        if compression_params and compression is not None:
            raise UsageError("Pass compression or compression_params, not both.")
        compression = parse_compression(compression_params or compression)
        self._options = options = Options(
            accumulate, clip_norm, compression, shared_memory, bool(update_on_kvstore), check_drift
        )
        pairs = named(params)
        check_parameters([parameter for _, parameter in pairs])
        options.check_fit([parameter for _, parameter in pairs])
        group = current_group()
        if options.update_on_kvstore:
            group.backend.servers("update_on_kvstore=True")

        pairs = in_common_order(group, pairs, "Trainer")
        parameters, order = number_parameters(params, pairs)
        self._equalize([parameter for _, parameter in pairs])
        super().__init__(parameters, unwrap(optimizer), optimizer_params, kvstore=None)
        check_ranks_agree(group, self._counting.name, asdict(options), self.optimizer, parameters)

        draws = group.size > 1 and may_draw_random_numbers(self.optimizer)
        seed = group.broadcast(draw_seed(), 0, "Trainer") if draws else None
        number = group.next_number()
        self._stats = Stats()
        self._training = Training(
            group, number, parameters, self.optimizer, clip_norm, check_drift, seed, self._stats
        )
        self._window = Window(parameters, accumulate)
        self._plan = Plan(self._training, options, order, self._window)
        self._state = OptimizerState(self, parameters, order, self._plan.export)
        self._step = SharedStep(
            self, self._training, self._plan, self._window, self._state, self._counting
        )
        self._progress = Progress(
            self._training, self._plan, self._window, self._state, self._counting
        )
        self._listen_for_sigterm()
        group.members[number] = self._step
        self._window.set_grad_reqs()
        if all(is_initialized(parameter) for parameter in parameters):
            self._plan.lay_out()

    @property
    def stats(self) -> dict[str, Any]:
        """This rank's counters so far. Any rank may read them alone."""
        return asdict(self._stats)

    @property
    def should_stop(self) -> bool:
        """True on all ranks from the same update on, once any of them has been sent SIGTERM."""
        return self._step.should_stop

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Update the weights with the sum of all ranks' gradients, over the sum of their counts.

        Args:
            batch_size: the samples that this rank saw, or any other weight, zero included.
            ignore_stale_grad: leave alone the parameters that backward reached on no rank.
        """
        weight = check_weight(batch_size)
        note_training_step()
        self._window.ignore_stale_grad = ignore_stale_grad
        self._plan.refresh()
        if self._window.add(weight):
            try:
                self._step.run("step", ignore_stale_grad)
            except Exception:
                self._window.take_back(weight)  # so that the caller may mend things and try again
                raise
        self._progress.dropout.advance()

    def allreduce_grads(self) -> None:
        """Leave the global gradient sum in every rank's `grad()`. Call `update` next."""
        if self._window.length > 1:
            raise UsageError(
                "With accumulate, most steps have no global gradient to show. Use clip_norm, or "
                "leave accumulate out and set grad_req='add' yourself."
            )
        self._step.run("allreduce_grads")

    def update(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Apply the gradients of `allreduce_grads`, edits included. The arguments are `step`'s."""
        Trainer.step(self, batch_size, ignore_stale_grad)

    def flush(self) -> None:
        """Apply an accumulation window that is not full, at its true weight."""
        self._step.run("flush", self._window.ignore_stale_grad)

    @contextmanager
    def join(self) -> Iterator[None]:
        """Put it around a loop in which the ranks may have different numbers of batches.

        A rank that has finished goes on applying the others' updates, so all leave with the same
        weights. All ranks enter it together.
        """
        group = self._training.group
        batches_before = self._progress.dropout.batches
        group.open_joins += 1
        try:
            yield
        finally:
            group.open_joins -= 1
        while True:
            flags = marks.JOINED | (marks.STOP if stop_is_requested() else 0)
            entries = group.roll_call(Entry("join", self._training.number, flags))
            self._step.note_stop(entries)
            active = [entry for entry in entries if not entry.flags & marks.JOINED]
            if not active:
                break
            group.members[active[0].subject].follow(entries)
        self._leave_join(self._progress.dropout.batches - batches_before)

    def save_states(self, fname: str | os.PathLike) -> None:
        """Write the optimizer's state, wherever it lives. Any rank may call it alone."""
        states_file.save(self._state.capture(), fname)

    def load_states(self, fname: str | os.PathLike, allow_pickle: bool = False) -> None:
        """Read a file of `save_states`: on every rank, or on one and `broadcast_optimizer_state`.

        Args:
            allow_pickle: also accept a file of the stock trainers, which can run any code.
        """
        states_file.load(self._state, fname, allow_pickle)

    def _equalize(self, parameters: list[gluon.Parameter]) -> None:
        equalize(current_group(), parameters, 0, "Trainer")

    def _leave_join(self, batches: int) -> None:
        group, window = self._training.group, self._window
        if group.size == 1:
            return
        dropout = self._progress.dropout
        everyone = group.allgather(
            (batches, window.batches, window.weight, dropout.batches), "join"
        )
        leader = max(range(group.size), key=lambda rank: everyone[rank][0])
        catch_up(group, self, self._state, leader, behind=group.rank != leader, final=True)
        dropout.batches = everyone[leader][3]
        # An open window goes on as one window of all ranks.
        window.batches = max(own[1] for own in everyone)
        weight = self._counting.total({}, {rank: own[2] for rank, own in enumerate(everyone)})
        window.weight = self._counting.share(weight, group.rank)


def progress_of(trainer: Any) -> Progress:
    if not isinstance(trainer, Trainer):
        raise UsageError(
            f"This needs one of hvdgluon's trainers, not a {type(trainer).__module__}."
            f"{type(trainer).__name__}. Replace it with hvdgluon.Trainer."
        )
    return trainer._progress  # noqa: SLF001 (our own attribute, kept out of the public API)
