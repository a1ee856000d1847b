"""What a synchronous trainer has in hand between two updates, in a form for any job."""

from typing import Any

import mxnet as mx
import numpy as np

from hvdgluon.comm import background
from hvdgluon.errors import UsageError
from hvdgluon.optim.state import StateDict, state_of
from hvdgluon.tensors.gradients import as_gradient
from hvdgluon.trainers.base import TrainerContext
from hvdgluon.trainers.noise import NoiseSeeds
from hvdgluon.trainers.optimizer_state import OptimizerState
from hvdgluon.trainers.state import TrainerState, describe_trainer
from hvdgluon.trainers.synchronous.accumulator import (
    Accumulator,
    set_users_grad_req,
    users_grad_req,
)
from hvdgluon.trainers.synchronous.decision import Counting
from hvdgluon.trainers.synchronous.layout_manager import LayoutManager
from hvdgluon.trainers.synchronous.sparse.row_sum import RowSum
from kvstore.native import as_ndarray

_CALL = "save_checkpoint"
_NO_WINDOW = {"batches": 0, "weight": 0.0, "gradients": []}


class SynchronousState(TrainerState):
    """After a save the run goes on as a resumed one would, so the two agree to the last bit."""

    def __init__(
        self,
        context: TrainerContext,
        layouts: LayoutManager,
        accumulator: Accumulator,
        optimizer: OptimizerState,
        counting: Counting,
        noise: NoiseSeeds,
    ) -> None:
        self.optimizer = optimizer
        self.save_group = self.load_group = self._group = context.group
        self._context = context
        self._layouts = layouts
        self._accumulator = accumulator
        self._counting = counting
        self._noise = noise

    def live_state(self) -> StateDict:
        background.finish()
        context, loaded = self._context, self.optimizer.loaded
        if loaded is None:
            return self._layouts.state_dict()
        return state_of(context.optimizer, len(context.parameters), loaded)

    def state_dict(self) -> dict[str, Any]:
        in_order = [self._context.parameters[index] for index in self._context.order]
        if window := self._gather_window():
            self._load_window(window)
        state: dict[str, Any] = {"optimizer": None}
        state["trainer"] = describe_trainer(
            [(parameter.lr_mult, parameter.wd_mult) for parameter in in_order],
            list(map(users_grad_req, in_order)),
            batches=self._noise.batches,
            noise=self._group.allgather(self._noise.state_dict(), _CALL),
            window=window,
            ignore_stale_grad=self._accumulator.ignore_stale_grad,
            compression=self._gather_residuals(),
        )

        def add_optimizer() -> None:
            state["optimizer"] = self.optimizer.describe(self.live_state())

        self._group.on_root(add_optimizer, _CALL)
        return state

    def check_state_dict(self, state: dict[str, Any]) -> None:
        super().check_state_dict(state)
        window = state["trainer"]["window"]
        if window and window["batches"] and window["length"] != self._accumulator.length:
            raise UsageError(
                f"The checkpoint was saved {window['batches']} batches into an accumulation "
                f"window. Build the trainer with accumulate={window['length']}, as it was then."
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        saved = state["trainer"]
        self._accumulator.reset()
        self._accumulator.ignore_stale_grad = saved["ignore_stale_grad"]
        for index, own in zip(self._context.order, saved["parameters"], strict=True):
            parameter = self._context.parameters[index]
            if "grad_req" in own:
                set_users_grad_req(parameter, own["grad_req"])
            elif own["frozen"] != (parameter.grad_req == "null"):  # saved by the first release
                set_users_grad_req(parameter, "null" if own["frozen"] else "write")
        self._load_window(saved["window"] or _NO_WINDOW)
        self._layouts.import_residuals(saved["compression"])
        self._noise.batches = saved["batches"]
        noises = saved.get("noise")
        if saved.get("dropout_seed") is not None:  # the first release had one seed for all ranks
            noises = [{"seed": saved["dropout_seed"], "script_draws": True}]
        if noises:
            self._noise.load_state_dict(noises[self._group.rank % len(noises)])

    def _gather_window(self) -> dict[str, Any] | None:
        group, accumulator, layouts = self._group, self._accumulator, self._layouts
        background.finish()
        fits = layouts.refresh()
        own_fresh, own_left_over = accumulator.filling()
        own = (accumulator.batches, accumulator.sample_count, own_fresh, own_left_over, fits)
        batches, counts, fresh, left_over, fit = zip(*group.allgather(own, _CALL), strict=True)
        held = {index for indices in (*fresh, *left_over) for index in indices}
        if not held and not any(batches):
            return None
        if not all(fit):
            layouts.agree(0, _CALL)
        assert layouts.strategy is not None
        buffer = layouts.strategy.buffer
        accumulator.close()
        buffer.stage()
        buffer.wait()
        buffer.zero(buffer.layout.spec_by_index.keys() - {*own_fresh, *own_left_over})
        total = group.allreduce(buffer.on_host(), _CALL)
        segments = {i: s for i, s in buffer.layout.segments.items() if i in held}
        gradients = {
            index: as_gradient(segment, total, as_ndarray(segment.values(total)), mx.cpu())
            for index, segment in segments.items()
        }
        if sparse := held - segments.keys():
            rows = RowSum(self._context, buffer.rows)
            rows.finish(group.allgather(rows.begin(sparse), _CALL), _CALL)
            gradients |= {index: buffer.gradient(index, mx.cpu()) for index in sparse}
        order, only_left_over = self._context.order, held.difference(*fresh)
        return {
            "length": accumulator.length,
            "batches": max(batches),
            "weight": self._counting.total({}, dict(enumerate(counts))),
            "gradients": [gradients.get(index) for index in order],
            "left_over": [position for position, i in enumerate(order) if i in only_left_over],
        }

    def _load_window(self, saved: dict[str, Any]) -> None:
        """Rank 0 takes the whole sum."""
        rank, order = self._group.rank, self._context.order
        pairs = zip(order, saved["gradients"] if rank == 0 else (), strict=False)
        self._layouts.refresh()
        self._accumulator.refill(
            saved["batches"],
            self._counting.share(saved["weight"], rank),
            {index: gradient for index, gradient in pairs if gradient is not None},
            {order[position] for position in saved.get("left_over", ())},
        )

    def _gather_residuals(self) -> dict[str, np.ndarray]:
        memory = self._layouts.export_residuals()
        if "residual" in memory:
            memory["residual"] = self._group.allreduce(memory["residual"], _CALL)
            self._layouts.import_residuals(memory)
        return memory
