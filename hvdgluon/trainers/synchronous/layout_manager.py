"""Keeps the flat buffer and the update strategy in step with parameters that may change."""

import operator
import warnings
from collections.abc import Sequence

import numpy as np
from mxnet.gluon import Parameter

from hvdgluon.comm import background
from hvdgluon.comm.headers import by_rank
from hvdgluon.errors import JobError
from hvdgluon.optim import attributes
from hvdgluon.optim.settings import is_built_in, may_draw_random_numbers
from hvdgluon.optim.state import Snapshot, States, map_arrays, snapshot_of
from hvdgluon.tensors import parameters as internals
from hvdgluon.tensors.layout import spec_of
from hvdgluon.tensors.passes import UseLog
from hvdgluon.tensors.randomness import draw_seed
from hvdgluon.trainers.base import TrainerContext
from hvdgluon.trainers.replicas import Summary, gather_summaries, share_weights, summarize
from hvdgluon.trainers.statistics import RunningAverage, is_statistic, without_trainer
from hvdgluon.trainers.synchronous.accumulator import Accumulator
from hvdgluon.trainers.synchronous.choose import choose_strategy
from hvdgluon.trainers.synchronous.options import Options
from hvdgluon.trainers.synchronous.strategy import UpdateStrategy
from kvstore.heap import release_freed_memory


class LayoutManager:
    """The layout only grows: a frozen parameter keeps its segment, so toggling costs nothing."""

    def __init__(
        self,
        context: TrainerContext,
        options: Options,
        accumulator: Accumulator,
        rest_of_net: Sequence[Parameter],
    ) -> None:
        keeps_replicas_equal = context.group.size > 1 and not context.keeps_stock_meaning
        self.trainable: list[int] = []
        """The parameters that take a gradient and have been initialised."""
        self.frozen: tuple[int, ...] = ()
        others = without_trainer(context.group, rest_of_net) if keeps_replicas_equal else []
        self.watched = watched = [*context.parameters, *others]
        """With the net's other statistics, which a script may leave out as not trainable."""
        indices = [*context.order, *range(len(context.order), len(watched))]
        self.statistic_indices = [i for i in indices if is_statistic(watched[i])]
        self.statistics = RunningAverage(context.group, watched, self.statistic_indices)
        self.keeps_replicas_equal = keeps_replicas_equal
        self.averages_statistics = keeps_replicas_equal and bool(self.statistic_indices)
        self._strategy: UpdateStrategy | None = None
        self._rest_of_net = UseLog(rest_of_net if keeps_replicas_equal else ())
        self._edited_steps, self._has_warned = 0, False
        self._context = context
        self._options = options
        self._accumulator = accumulator
        self._changes = internals.ChangeDetector(context.parameters)
        self._fits = False
        self._weights_were_compared = False
        self._initializations: list[object] = []
        self._states_without_segment: States = {}
        self._loaded_residuals: dict[str, np.ndarray] = {}

    @property
    def strategy(self) -> UpdateStrategy:
        """There is one once the ranks have agreed."""
        assert self._strategy is not None
        return self._strategy

    def refresh(self) -> bool:
        """Follow what the user did to the parameters. False if the ranks must `agree` first."""
        if self._changes.has_changed():
            background.finish()  # it works on the buffer's arrays
            parameters, strategy = self._context.parameters, self._strategy
            self._accumulator.set_grad_reqs()
            current = internals.initializations(parameters)
            self._weights_were_compared &= all(map(operator.is_, current, self._initializations))
            self.frozen = tuple(i for i, p in enumerate(parameters) if p.grad_req == "null")
            self.trainable = [i for i, p in enumerate(parameters) if internals.gradient_arrays(p)]
            self._fits = strategy is not None and all(
                strategy.buffer.layout.holds(index, parameters[index]) for index in self.trainable
            )
            if strategy and self._fits:
                strategy.buffer.attach()
            self._changes.accept()
        return self._fits and self._weights_were_compared

    def agree(self, leader: int, call: str) -> None:
        """Check that all ranks hold the same weights, and lay out the parameters that are new."""
        context, group = self._context, self._context.group
        share_weights(group, context.parameters, self.compare_weights(call), leader, call)
        self._compare_rest_of_net(call)
        if self.statistic_indices:
            self.statistics.lay_out(call)
        self._weights_were_compared = True
        self._initializations = internals.initializations(context.parameters)
        draws = may_draw_random_numbers(context.optimizer)
        draws &= is_built_in(context.optimizer) or not context.keeps_stock_meaning
        if group.size > 1 and context.noise_seed is None and draws:
            context.noise_seed = group.broadcast(draw_seed(), leader, call)
        self.lay_out()
        release_freed_memory()

    def fresh(self) -> list[int]:
        """The parameters whose gradient backward has written since the last update."""
        stale = set(self.strategy.buffer.weights.stale())
        return (
            [index for index in self.trainable if index not in stale] if stale else self.trainable
        )

    def is_due_to_compare(self, has_written_weights: bool) -> bool:
        """Of a run of steps before which weights were written: the 1st, 2nd, 4th and so on."""
        self._edited_steps = self._edited_steps + 1 if has_written_weights else 0
        context, period = self._context, self._options.check_drift
        is_periodic = bool(period and context.stats.steps % period == 0)
        if context.keeps_stock_meaning and context.group.size > 1:
            is_periodic |= context.stats.steps in (1, 4, 16, 64) or context.stats.steps % 256 == 0
        return is_periodic or self._edited_steps.bit_count() == 1

    def lay_out(self) -> None:
        """All ranks call it together, with the same parameters initialised."""
        context = self._context
        self.refresh()
        if all(context.group.allgather(self._fits, "Trainer")):
            return
        before = self._strategy.buffer.layout.spec_by_index if self._strategy else {}
        specs = before | {i: spec_of(i, context.parameters[i]) for i in self.trainable}
        state = self.snapshot()
        if self._strategy:  # the servers may have changed some of the optimizer's attributes
            attributes.assign(attributes.prepare(context.optimizer, state["optimizer"]))
        # Last layer first: that is the order in which backward produces them.
        in_order = [specs[index] for index in reversed(context.order) if index in specs]
        with context.group.watchdog.during("Trainer"):
            self._strategy = choose_strategy(context, self._options, in_order)
        self.import_residuals(self._loaded_residuals)
        context.stats.path = self._strategy.name
        # State of the old type would not fit a parameter that has been cast.
        cast = {index for index, spec in before.items() if spec.dtype != specs[index].dtype}
        self.import_states({i: own for i, own in state["states"].items() if i not in cast})
        self._changes.forget()
        self.refresh()

    def snapshot(self) -> Snapshot:
        context = self._context
        if self._strategy is None:
            return snapshot_of(context.optimizer, len(context.parameters), {})
        state = self._strategy.snapshot()
        state["states"] = self._states_without_segment | state["states"]
        return state

    def import_states(self, states: States) -> None:
        """It takes them out of `states`."""
        background.finish()
        parameters = self._context.parameters
        for index in [i for i in states if internals.storage_types(parameters[i])[0] != "default"]:
            # A stock trainer's file has these sparse, and our copy of the weight is dense.
            states[index] = map_arrays(lambda a: a.tostype("default"), states[index])
        placed = self.strategy.buffer.layout.spec_by_index
        self._states_without_segment = {i: states.pop(i) for i in states.keys() - placed.keys()}
        self.strategy.import_states(states)
        release_freed_memory()

    def gather_residuals(self, call: str) -> dict[str, np.ndarray]:
        """A copy of what compression has still to send, summed over the ranks."""
        if self._strategy is None:
            return self._loaded_residuals
        transfer = self._strategy.transfer
        memory = (
            {name: values.copy() for name, values in transfer.memory.items()} if transfer else {}
        )
        if "residual" in memory:
            memory["residual"] = self._context.group.allreduce(memory["residual"], call)
            self.import_residuals(memory)
        return memory

    def import_residuals(self, memory: dict[str, np.ndarray]) -> None:
        self._loaded_residuals = {} if self._strategy else memory
        if self._strategy and self._strategy.transfer:
            self._strategy.transfer.take_over(memory)

    def compare_weights(self, call: str) -> dict[int, dict[int, Summary]]:
        parameters = self._context.parameters
        indices = [index for index in range(len(parameters)) if index not in self.frozen]
        summaries = gather_summaries(self._context.group, parameters, indices, call)
        for index, held in summaries.items():
            if len({summary.checksum for summary in held.values()}) > 1:
                checksums = by_rank({rank: f"{s.checksum:08x}" for rank, s in held.items()})
                error = JobError(
                    f"The replicas have drifted: the ranks hold different values of "
                    f"{parameters[index].name} (checksums {checksums}). After loading, editing or "
                    "initialising weights, call hvdgluon.broadcast_parameters(params)."
                )
                if not self._context.keeps_stock_meaning or self._options.check_drift:
                    raise error
                # A stock script may part them on purpose, and average them later.
                if not self._has_warned:
                    warnings.warn(str(error), RuntimeWarning, stacklevel=2)
                self._has_warned = True
        return summaries

    def _compare_rest_of_net(self, call: str) -> None:
        used, self._rest_of_net = self._rest_of_net.stop(), UseLog(())
        everyone = self._context.group.allgather({p.name: summarize(p) for p in used}, call)
        for name in sorted(set().union(*everyone)):
            if len({own[name] for own in everyone if own.get(name)}) > 1:
                raise JobError(
                    f"The net uses {name}, which the trainer was not given, and the ranks hold "
                    "different values of it. Call hvdgluon.broadcast_parameters("
                    "net.collect_params()) before the first forward pass."
                )
