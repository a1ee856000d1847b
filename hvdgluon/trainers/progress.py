"""What a trainer has in hand between two updates, in a form that any job can take over."""

from collections.abc import Callable
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter

from hvdgluon.errors import UsageError
from hvdgluon.gradients.local import as_gradient
from hvdgluon.gradients.window import Window
from hvdgluon.state.optimizer import OptimizerState
from hvdgluon.trainers.counting import Counting
from hvdgluon.trainers.dropout import DropoutSeeds
from hvdgluon.trainers.plan import Plan
from hvdgluon.updates.path import Training
from kvstore.native import as_ndarray


class Progress:
    """Lists go by the parameters' order in the net."""

    def __init__(
        self,
        training: Training,
        plan: Plan,
        window: Window,
        optimizer: OptimizerState,
        counting: Counting,
    ) -> None:
        self.optimizer = optimizer
        self.dropout = DropoutSeeds(training.group)
        self._group = training.group
        self._plan = plan
        self._window = window
        self._counting = counting

    def capture(self, call: str) -> dict[str, Any]:
        """All ranks call it together."""
        window = self._capture_window(call)
        if window is not None:
            # The run goes on as a resumed one would, so that the two agree to the last bit.
            self._restore_window(window)
        self.dropout.reseed()
        return {
            "batches": self.dropout.batches,
            "dropout_seed": self.dropout.seed,
            "window": window,
            "ignore_stale_grad": self._window.ignore_stale_grad,
            "parameters": [
                {"lr_mult": p.lr_mult, "wd_mult": p.wd_mult, "frozen": p.grad_req == "null"}
                for p in self._in_order()
            ],
            "compression": self._capture_compression(call),
        }

    def prepare(self, saved: dict[str, Any]) -> Callable[[], None]:
        """The function that restores `saved`, once the net has its weights."""
        window = saved["window"]
        if window and window["batches"] and window["length"] != self._window.length:
            raise UsageError(
                f"The checkpoint was saved {window['batches']} batches into an accumulation "
                f"window. Build the trainer with accumulate={window['length']}, as it was then."
            )

        def restore() -> None:
            self.dropout.batches = saved["batches"]
            if saved["dropout_seed"] is not None:
                self.dropout.seed = saved["dropout_seed"]
            self._window.ignore_stale_grad = saved["ignore_stale_grad"]
            for parameter, own in zip(self._in_order(), saved["parameters"], strict=True):
                parameter.lr_mult, parameter.wd_mult = own["lr_mult"], own["wd_mult"]
                if own["frozen"] != (parameter.grad_req == "null"):
                    parameter.grad_req = "null" if own["frozen"] else "write"
            self._restore_window(window or {"batches": 0, "weight": 0.0, "gradients": []})
            self._plan.carry_over(saved["compression"])

        return restore

    def _in_order(self) -> list[Parameter]:
        return [self.optimizer.parameters[number] for number in self.optimizer.order]

    def _capture_window(self, call: str) -> dict[str, Any] | None:
        group, window, plan = self._group, self._window, self._plan
        fits = plan.refresh()
        everyone = group.allgather((window.batches, window.weight, window.filling(), fits), call)
        numbers = {number for _, _, filling, _ in everyone for number in filling}
        if not numbers and not any(batches for batches, *_ in everyone):
            return None
        if not all(fits for *_, fits in everyone):
            plan.agree(0, call)
        assert plan.path is not None
        local, own = plan.path.local, window.filling()
        window.close()
        local.stage()
        local.wait()
        local.zero(local.layout.slots.keys() - own)
        total = group.allreduce(local.flat, call)
        slots = {number: local.layout.slots[number] for number in numbers}
        gradients = {
            number: as_gradient(slot, total, as_ndarray(slot.values(total)), mx.cpu())
            for number, slot in slots.items()
        }
        weights = {rank: weight for rank, (_, weight, _, _) in enumerate(everyone)}
        return {
            "length": window.length,
            "batches": max(batches for batches, *_ in everyone),
            "weight": self._counting.total({}, weights),
            "gradients": [gradients.get(number) for number in self.optimizer.order],
        }

    def _restore_window(self, saved: dict[str, Any]) -> None:
        """Rank 0 takes the whole sum."""
        rank = self._group.rank
        pairs = zip(self.optimizer.order, saved["gradients"] if rank == 0 else (), strict=False)
        self._plan.refresh()
        self._window.refill(
            saved["batches"],
            self._counting.share(saved["weight"], rank),
            {number: gradient for number, gradient in pairs if gradient is not None},
        )

    def _capture_compression(self, call: str) -> dict[str, np.ndarray]:
        memory = self._plan.carried()
        if "residual" in memory:
            memory["residual"] = self._group.allreduce(memory["residual"], call)
            self._plan.carry_over(memory)  # as with the window
        return memory
