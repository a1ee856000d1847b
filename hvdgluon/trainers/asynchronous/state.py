"""The checkpoint that one worker takes of the shared model, while the others train on."""

from typing import Any

from hvdgluon.comm.group import Group
from hvdgluon.comm.job import solo_group
from hvdgluon.errors import UsageError
from hvdgluon.optim.state import StateDict
from hvdgluon.trainers.optimizer_state import OptimizerState
from hvdgluon.trainers.state import TrainerState, describe_trainer
from hvdgluon.trainers.statistics import is_statistic


class SharedModelState(TrainerState):
    def __init__(
        self,
        optimizer: OptimizerState,
        group: Group,
        fetch: Any,
        resume: Any,
    ) -> None:
        """`fetch` and `resume` are weak methods. `resume` shares a model that has been loaded."""
        self.optimizer = optimizer
        self.save_group, self.load_group = solo_group(), group
        self._fetch = fetch
        self._resume = resume

    def live_state(self) -> StateDict:
        state: StateDict = self._fetch()()
        return state

    def state_dict(self) -> dict[str, Any]:
        state, parameters, order = (
            self.live_state(),
            self.optimizer.parameters,
            self.optimizer.order,
        )
        shared = {parameters[index]: values for index, values in state["weights"].items()}
        return {
            # Only the workers gather batch-norm statistics.
            "weights": {p: values for p, values in shared.items() if not is_statistic(p)},
            "optimizer": self.optimizer.describe(state),
            "trainer": describe_trainer(
                [state["multipliers"][index] for index in order],
                [parameters[index].grad_req for index in order],
            ),
        }

    def check_state_dict(self, state: dict[str, Any]) -> None:
        super().check_state_dict(state)
        if (window := state["trainer"]["window"]) and window["batches"]:
            raise UsageError(
                "The checkpoint was saved inside an accumulation window, which only Trainer can "
                "finish. Load it there, call flush(), and save again."
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        saved = () if "served" in state else state["trainer"]["parameters"]  # a primary has no net
        for index, own in zip(self.optimizer.order, saved, strict=False):
            parameter = self.optimizer.parameters[index]
            if parameter.grad_req != "null":  # the shared model has no place for a thawed one
                parameter.grad_req = own.get("grad_req", parameter.grad_req)
        self._resume()()
