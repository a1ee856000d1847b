"""The contract between the step and the place where the update happens."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from hvdgluon.optim.state import Snapshot, States
from hvdgluon.tensors.gradients import GradientBuffer
from hvdgluon.trainers.synchronous.transfers import Transfer

if TYPE_CHECKING:
    from hvdgluon.trainers.synchronous.overlap.update import QueuedUpdate


class Update(NamedTuple):
    """One update, as all ranks have agreed on it."""

    param_indices: Collection[int]
    scale: float
    """What turns the gradient sum into the mean."""
    leader: int
    """The first rank that is not waiting in join()."""
    flags: int
    already_summed: bool
    """Each rank's buffer holds the global sum."""
    row_counts: Sequence[int]
    """By rank, the rows in its sparse gradients."""


class UpdateStrategy(ABC):
    """All ranks call `discard`, `reduce`, `apply` and `import_states` together."""

    name: str
    buffer: GradientBuffer
    transfer: Transfer | None = None
    row_count = 0
    """For this rank's header, after `begin`."""

    @abstractmethod
    def begin(self, param_indices: Collection[int], may_send: bool) -> int:
        """Runs before the headers are exchanged, and returns flags for this rank's."""

    @abstractmethod
    def discard(self) -> None:
        """Complete a sum that some rank has begun, and ignore its result."""

    @abstractmethod
    def reduce(self, param_indices: Collection[int], row_counts: Sequence[int]) -> None:
        """Leave the sum of all ranks' gradients for these parameters in the buffer."""

    @abstractmethod
    def apply(self, update: Update) -> bool:
        """Update the weights. False, with nothing changed, if the gradient is not finite."""

    def can_queue(self, param_indices: Collection[int]) -> bool:
        """Whether `queue` could stand in for the buffer's `stage`, for `begin` and for `apply`."""
        return False

    def queue(self, update: Update) -> "QueuedUpdate":
        raise NotImplementedError

    @abstractmethod
    def snapshot(self) -> Snapshot: ...

    @abstractmethod
    def import_states(self, states: States) -> None:
        """Replace the optimizer's arrays. It already has the matching attributes."""
