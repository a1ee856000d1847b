"""The contract between the step and the place where the update happens."""

from abc import ABC, abstractmethod
from collections.abc import Collection

from hvdgluon.comm.headers import Flag
from hvdgluon.optim.state import Snapshot, States
from hvdgluon.tensors.gradients import GradientBuffer
from hvdgluon.tensors.rows import SparseGradients
from hvdgluon.trainers.base import TrainerContext
from hvdgluon.trainers.synchronous.overlap.stream import Stream
from hvdgluon.trainers.synchronous.reducers import Reducer
from hvdgluon.trainers.synchronous.transfers import Transfer
from hvdgluon.trainers.synchronous.work.base import Plan, Work


class UpdateStrategy(ABC):
    """All ranks call `discard`, `update` and `import_states` together."""

    name: str
    transfer: Transfer | None = None

    def __init__(
        self, context: TrainerContext, buffer: GradientBuffer, clip_norm: float | None
    ) -> None:
        self.context, self.buffer, self.clip_norm = context, buffer, clip_norm

    @abstractmethod
    def summing(self) -> tuple[Reducer, Stream | None]:
        """How the workers sum, and how a queued sum travels in parts if it can."""

    @abstractmethod
    def begin(
        self, param_indices: Collection[int], updates: bool, may_send: bool
    ) -> tuple[int, int]:
        """For a call that is not queued, once the buffer is staged: its flags and its rows."""

    @abstractmethod
    def discard(self) -> None:
        """Complete a sum that some rank has begun, and ignore its result."""

    @abstractmethod
    def update(self, plan: Plan) -> Work: ...

    def can_queue(self) -> bool:
        return True

    def rows_to_sum(self, param_indices: Collection[int], updates: bool) -> set[int]:
        """The parameters whose gradients the workers sum as rows."""
        return self.buffer.layout.sparse.keys() & param_indices

    def inspect_rows(
        self, rows: SparseGradients, param_indices: Collection[int], updates: bool
    ) -> tuple[int, int]:
        """Flags for the header, and the number of rows that this rank adds to the sum."""
        indices = self.rows_to_sum(param_indices, updates) if self.context.group.size > 1 else ()
        return Flag.NONE, sum(len(rows.rows(index).ids) for index in indices)

    @abstractmethod
    def snapshot(self) -> Snapshot:
        """Its arrays may be the live ones, which the next update changes."""

    @abstractmethod
    def import_states(self, states: States) -> None:
        """Replace the optimizer's arrays. It already has the matching attributes."""
