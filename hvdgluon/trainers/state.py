"""A trainer as a checkpoint sees it. Every kind stores the same form, and loads any other's."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from hvdgluon.comm.group import Group
from hvdgluon.errors import UsageError
from hvdgluon.optim.state import StateDict
from hvdgluon.trainers.optimizer_state import OptimizerState


class TrainerState(ABC):
    """Its part of a checkpoint is "optimizer" and "trainer", and any shared "weights"."""

    optimizer: OptimizerState
    save_group: Group
    """The ranks that save together."""
    load_group: Group

    @abstractmethod
    def live_state(self) -> StateDict:
        """The optimizer's state, from wherever it lives. Any rank may ask alone."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """All ranks of `save_group` call it. Only the first one's result is complete."""

    def check_state_dict(self, state: dict[str, Any]) -> None:
        """Raise `UsageError` unless `load_state_dict` would succeed."""
        if state["optimizer"] is None:
            raise UsageError("The checkpoint was saved without a trainer. Load it without one.")
        self.optimizer.check_state_dict(state["optimizer"])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The net has its weights already."""
        self.optimizer.load_state_dict(state["optimizer"])
        for index, own in zip(self.optimizer.order, state["trainer"]["parameters"], strict=True):
            parameter = self.optimizer.parameters[index]
            parameter.lr_mult, parameter.wd_mult = own["lr_mult"], own["wd_mult"]


def describe_trainer(
    multipliers: Sequence[Sequence[float]], grad_reqs: Sequence[str], **progress: Any
) -> dict[str, Any]:
    """The stored form of "trainer". The lists are in the order of the net's layers."""
    parameters = [
        {"lr_mult": lr, "wd_mult": wd, "frozen": grad_req == "null", "grad_req": grad_req}
        for (lr, wd), grad_req in zip(multipliers, grad_reqs, strict=True)
    ]
    between_updates: dict[str, Any] = {
        "window": None,
        "ignore_stale_grad": False,
        "compression": {},
    }
    return {"batches": 0, "noise": [], "parameters": parameters, **between_updates, **progress}
