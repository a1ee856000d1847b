"""Summing the ranks' flat gradients. The buffers are copies, so the sums are in place."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

import numpy as np

from hvdgluon.gradients.local import LocalGradients
from hvdgluon.gradients.transfers import Transfer
from hvdgluon.group.team import HostTeam, Team


class Reducer(ABC):
    team = Team()
    work: np.ndarray
    """The buffer in which the team builds the sum."""
    transfer: Transfer | None = None

    def __init__(self, name: str, local: LocalGradients) -> None:
        self.name = name
        self.work = local.flat
        self._local = local

    def begin(self, may_send: bool) -> bool:
        """Runs before the roll call. True if it sent the gradients ahead."""
        self._local.wait()
        return False

    def discard(self) -> None:  # noqa: B027 (only a reducer that sends ahead has work here)
        """Complete a round that some rank has begun, and ignore its result."""

    @abstractmethod
    def addends(self, numbers: Collection[int]) -> Sequence[np.ndarray]:
        """Buffers that add up to these parameters' global gradient."""

    def finish(self, numbers: Collection[int]) -> None:
        """Leave the sum in this rank's own buffer."""
        self.addends(numbers)


class Alone(Reducer):
    def __init__(self, local: LocalGradients) -> None:
        super().__init__("local", local)

    def addends(self, numbers: Collection[int]) -> Sequence[np.ndarray]:
        return [self.work]


class EngineReducer(Reducer):
    """Every rank sends its own gradient, each bucket as soon as backward has filled it."""

    transfer: Transfer

    def __init__(self, name: str, local: LocalGradients, transfer: Transfer) -> None:
        super().__init__(name, local)
        self.transfer = transfer
        self._sent = False

    def begin(self, may_send: bool) -> bool:
        if not may_send:
            return super().begin(may_send)
        self._send()
        return True

    def discard(self) -> None:
        self.addends(())

    def addends(self, numbers: Collection[int]) -> Sequence[np.ndarray]:
        if not self._sent:
            self._send()
        self._sent = False
        self.transfer.receive(numbers)
        return [self.work]

    def _send(self) -> None:
        self.transfer.send(self._local.wait)
        self._sent = True


class HostReducer(Reducer):
    """The ranks of a host read each other's gradients. Its first rank carries their sum onward."""

    def __init__(
        self,
        name: str,
        local: LocalGradients,
        team: HostTeam,
        gradients: Sequence[np.ndarray],
        between_hosts: Transfer | None,
    ) -> None:
        super().__init__(name, local)
        self.team = team
        self.work = gradients[0]
        self.transfer = between_hosts
        self._gradients = gradients

    def addends(self, numbers: Collection[int]) -> Sequence[np.ndarray]:
        if self.transfer is None:
            return self._gradients
        self._sum_on_host()
        if self.team.rank == 0:
            self.transfer.send(lambda stop: None)
            self.transfer.receive(numbers)
        else:
            self.transfer.stand_by()
        self.team.barrier()
        return [self.work]

    def finish(self, numbers: Collection[int]) -> None:
        if self.transfer is None:
            self._sum_on_host()
        else:
            self.addends(numbers)
        if self.team.rank:
            self._local.flat[:] = self.work
        self.team.barrier()  # some optimizers overwrite their gradient

    def _sum_on_host(self) -> None:
        rank, size, length = self.team.rank, self.team.size, len(self.work)
        shard = slice(length * rank // size, length * (rank + 1) // size)
        with np.errstate(all="ignore"):  # a sum that is not finite is reported by the step
            for gradient in self._gradients[1:]:
                self.work[shard] += gradient[shard]
        self.team.barrier()
