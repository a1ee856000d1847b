"""The contract between the shared step and the place where the update happens."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mxnet.gluon import Parameter
from mxnet.optimizer import Optimizer

from hvdgluon.gradients.local import LocalGradients
from hvdgluon.gradients.transfers import Transfer
from hvdgluon.group.group import Group
from hvdgluon.stats import Stats
from hvdgluon.updates.plain import States


@dataclass(frozen=True)
class Training:
    """What stays the same for the life of a trainer."""

    group: Group
    number: int
    parameters: Sequence[Parameter]
    optimizer: Optimizer
    clip_norm: float | None
    check_drift: int | None
    seed: int | None
    stats: Stats


class Order(NamedTuple):
    """One update, as all ranks have agreed on it."""

    numbers: Collection[int]
    """The parameters to update."""
    scale: float
    """What turns the gradient sum into the mean."""
    leader: int
    """The first rank that is not waiting in join()."""
    flags: int
    """Those of all ranks' roll-call entries."""
    summed: bool
    """Each rank's gradients are the global sum already."""


class Path(ABC):
    """All ranks call `discard`, `reduce`, `apply` and `restore` together."""

    name: str
    local: LocalGradients
    transfer: Transfer | None = None

    @abstractmethod
    def begin(self, numbers: Collection[int], may_send: bool) -> int:
        """Runs before the roll call, given the gradients that count here. Returns flags for it."""

    @abstractmethod
    def discard(self) -> None:
        """Complete a round that some rank has begun, and ignore its result."""

    @abstractmethod
    def reduce(self, numbers: Collection[int]) -> None:
        """Leave the sum of all ranks' gradients for these parameters in `local.flat`."""

    @abstractmethod
    def apply(self, order: Order) -> bool:
        """Update the weights. False, with nothing changed, if the gradient is not finite."""

    @abstractmethod
    def export(self) -> tuple[States, dict[str, Any]]:
        """A copy of the state, and the attributes that the optimizer has changed elsewhere."""

    @abstractmethod
    def restore(self, states: States) -> None:
        """Replace the state. The trainer's optimizer already has the matching attributes."""
