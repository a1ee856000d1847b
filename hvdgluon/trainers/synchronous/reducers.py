"""Summing the ranks' flat gradients. The buffers are copies, so the sums are in place."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

import numpy as np

from hvdgluon.comm.host_group import HostGroup, SharedMemoryGroup
from hvdgluon.tensors.gradients import GradientBuffer
from hvdgluon.trainers.synchronous.transfers import Transfer


class Reducer(ABC):
    host_group = HostGroup()
    work: np.ndarray
    """The buffer in which the host's ranks build the sum."""
    transfer: Transfer | None = None

    def __init__(self, name: str, buffer: GradientBuffer) -> None:
        self.name = name
        self.work = buffer.flat
        self.buffer = buffer

    def begin(self, may_send: bool) -> bool:
        """Runs before the headers are exchanged. True if it sent the gradients ahead."""
        self.buffer.wait()
        return False

    def discard(self) -> None:  # noqa: B027 (only a reducer that sends ahead has work here)
        """Complete a round that some rank has begun, and ignore its result."""

    def sum_on_host(self, start: int, stop: int) -> None:  # noqa: B027 (for a host group alone)
        """Leave the host's sum of this range in `work`. All its ranks have filled the range."""

    @abstractmethod
    def addends(self, param_indices: Collection[int]) -> Sequence[np.ndarray]:
        """Buffers that add up to these parameters' global gradient."""

    def finish(self, param_indices: Collection[int]) -> None:
        """Leave the sum in this rank's own buffer."""
        self.addends(param_indices)


class Alone(Reducer):
    """Nothing of the flat buffer travels."""

    def begin(self, may_send: bool) -> bool:
        if not self.buffer.is_on_device:  # whose operators need no waiting
            self.buffer.wait()
        return False

    def addends(self, param_indices: Collection[int]) -> Sequence[np.ndarray]:
        return [self.work]


class EngineReducer(Reducer):
    """Every rank sends its own gradient, each bucket as soon as backward has filled it."""

    transfer: Transfer

    def __init__(self, name: str, buffer: GradientBuffer, transfer: Transfer) -> None:
        super().__init__(name, buffer)
        self.transfer = transfer
        self._sent = False

    def begin(self, may_send: bool) -> bool:
        if not may_send:
            return super().begin(may_send)
        self._send()
        return True

    def discard(self) -> None:
        self.addends(())

    def addends(self, param_indices: Collection[int]) -> Sequence[np.ndarray]:
        if not self._sent:
            self._send()
        self._sent = False
        self.transfer.receive(param_indices)
        return [self.work]

    def _send(self) -> None:
        self.transfer.send(self.buffer.wait)
        self._sent = True


class HostReducer(Reducer):
    """The ranks of a host read each other's gradients. Its first rank carries their sum onward."""

    def __init__(
        self,
        name: str,
        buffer: GradientBuffer,
        host_group: SharedMemoryGroup,
        gradients: Sequence[np.ndarray],
        between_hosts: Transfer | None,
    ) -> None:
        super().__init__(name, buffer)
        self.host_group = host_group
        self.work = gradients[0]
        self.transfer = between_hosts
        self._gradients = gradients

    def addends(self, param_indices: Collection[int]) -> Sequence[np.ndarray]:
        if self.transfer is None:
            return self._gradients
        self.sum_on_host(0, len(self.work))
        if self.host_group.rank == 0:
            self.transfer.send(lambda stop: None)
            self.transfer.receive(param_indices)
        else:
            self.transfer.stand_by()
        self.host_group.barrier()
        return [self.work]

    def finish(self, param_indices: Collection[int]) -> None:
        if self.transfer is None:
            self.sum_on_host(0, len(self.work))
        else:
            self.addends(param_indices)
        if self.host_group.rank:
            self.buffer.flat[:] = self.work
        self.host_group.barrier()  # some optimizers overwrite their gradient

    def sum_on_host(self, start: int, stop: int) -> None:
        rank, size, length = self.host_group.rank, self.host_group.size, stop - start
        shard = slice(start + length * rank // size, start + length * (rank + 1) // size)
        with np.errstate(all="ignore"):  # a sum that is not finite is reported by the step
            for gradient in self._gradients[1:]:
                self.work[shard] += gradient[shard]
        self.host_group.barrier()
