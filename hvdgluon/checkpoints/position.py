"""The loader's part of a checkpoint: a batch counts as used exactly if its gradient is in there."""

import math
from typing import Any

from hvdgluon.comm.group import Group
from hvdgluon.errors import UsageError

_CALL = "save_checkpoint"


class Position:
    """A user's own loader needs only `state_dict` and `load_state_dict`."""

    def __init__(self, loader: Any, trainer: Any, group: Group) -> None:
        if not hasattr(loader, "load_state_dict"):
            raise UsageError(
                f"A {type(loader).__name__} cannot tell its position. Use hvdgluon.DataLoader, or "
                "leave the loader out and keep the epoch in `extra`."
            )
        self._loader, self._trainer, self._group = loader, trainer, group
        self._can_go_back = trainer is not None and hasattr(loader, "first_yield_after")
        self.until: float | None = None
        """After `state_dict`: when the first batch was yielded that a resumed run will repeat."""

    def state_dict(self) -> dict[str, Any]:
        loader, trainer, group = self._loader, self._trainer, self._group
        if self._can_go_back:
            until = loader.first_yield_after(trainer.used_until())
            # A rank that had no samples for a batch has no sign that the others have used it.
            self.until = until if all(group.allgather(until < math.inf, _CALL)) else math.inf
            # The code after a loop that was cut short, such as flush(), has still to run.
            is_interrupted = trainer.should_stop or trainer.has_open_window
            own = loader.state_dict(self.until, is_interrupted)
        else:
            own = loader.state_dict()
        positions = group.allgather(own, _CALL)
        return {
            "loader": positions[:1] if positions.count(positions[0]) == group.size else positions
        }

    def check_state_dict(self, state: dict[str, Any]) -> None:
        loader, position = self._loader, self._own(state["loader"])
        if hasattr(loader, "check_state_dict"):
            loader.check_state_dict(position)
            return
        before = loader.state_dict()
        try:
            loader.load_state_dict(position)
        finally:
            loader.load_state_dict(before)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        join = [getattr(self._trainer, "join", None)] if self._can_go_back else []
        self._loader.load_state_dict(self._own(state["loader"]), *join)

    def _own(self, positions: list[Any]) -> Any:
        group = self._group
        if len(positions) not in (1, group.size):
            raise UsageError(
                f"Each of the {len(positions)} ranks that saved had data of its own, so "
                f"{group.size} cannot take over their positions. Resume at that size, or leave the "
                "loader out."
            )
        if (position := positions[group.rank % len(positions)]) is None:
            raise UsageError("The checkpoint was saved without a loader. Load it without one.")
        return position
