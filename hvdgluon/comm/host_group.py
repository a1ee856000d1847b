"""The ranks of one host, meeting in shared memory."""

import ctypes
import errno
import mmap
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hvdgluon.comm.headers import HEADER_BYTES, Header, unpack
from hvdgluon.launch.exits import lost_peer_error

_LINE = 64  # a cache line, which holds a semaphore (32 bytes) and then a count of barriers
_PAGE_VALUES = 1 << 13
_SPIN_SECONDS = 0.001
_CHECK_NANOSECONDS = 200_000_000

_libc = ctypes.CDLL(None, use_errno=True)


class HostGroup:
    """This base is a rank that shares memory with no other."""

    rank = 0
    size = 1

    def barrier(self) -> None:
        """Wait for the host's ranks. What each rank wrote before it, all can read after it."""


class SharedMemoryGroup(HostGroup):
    def __init__(
        self, memory: mmap.mmap, rank: int, pids: dict[int, int], spare_cores: bool
    ) -> None:
        """`pids` are by rank in the job. All ranks must have built theirs before any waits."""
        self.rank = rank
        self.size = len(pids)
        self._pids = pids
        self._spins = spare_cores
        self._memory = memory
        lines = np.frombuffer(memory, np.int64, self.size * _LINE // 8).reshape(self.size, -1)
        self._arrivals = lines[:, -1]
        pages = np.frombuffer(memory, np.float32, offset=self.size * (_LINE + 2 * HEADER_BYTES))
        self._pages = pages.reshape(self.size, _PAGE_VALUES)
        self._barriers = 0
        semaphores = [ctypes.c_void_p(line.ctypes.data) for line in lines]
        self._own = semaphores.pop(rank)
        self._others = semaphores
        if _libc.sem_init(self._own, 1, 0):
            raise OSError(ctypes.get_errno(), "sem_init failed")

    @staticmethod
    def bytes_needed(size: int) -> int:
        return size * (_LINE + 2 * HEADER_BYTES + 4 * _PAGE_VALUES)

    def barrier(self) -> None:
        # No rank can post for the next barrier until all have reached this one, so counting works.
        self._barriers += 1
        self._arrivals[self.rank] = self._barriers
        for semaphore in self._others:
            _libc.sem_post(semaphore)
        for _ in self._others:
            if _libc.sem_trywait(self._own) and not self._spin():
                self._sleep()

    def exchange(self, header: Header) -> list[Header]:
        """The exchange of headers, for a job on one host."""
        # Two sets of rows take turns, as a fast rank writes its next entry while others read.
        start = self.size * (_LINE + self._barriers % 2 * HEADER_BYTES)
        own = start + self.rank * HEADER_BYTES
        self._memory[own : own + HEADER_BYTES] = header.pack()
        self.barrier()
        return unpack(self._memory[start : start + self.size * HEADER_BYTES])

    def sum_in_place(self, values: np.ndarray) -> None:
        for start in range(0, len(values), _PAGE_VALUES):
            part = values[start : start + _PAGE_VALUES]
            self._pages[self.rank, : len(part)] = part
            self.barrier()
            with np.errstate(all="ignore"):  # a sum that is not finite is the caller's to report
                part[:] = self._pages[:, : len(part)].sum(axis=0)
            self.barrier()

    def late_ranks(self) -> list[int]:
        """Those, by rank in the job, that have not reached the barrier at which this one waits."""
        pairs = zip(self._pids, self._arrivals, strict=True)
        return [rank for rank, arrivals in pairs if arrivals < self._barriers]

    def _spin(self) -> bool:
        """Waking a sleeping core takes longer than most waits. Only done with a core to spare."""
        deadline = time.perf_counter() + _SPIN_SECONDS
        while self._spins and time.perf_counter() < deadline:
            if not _libc.sem_trywait(self._own):
                return True
            _libc.sched_yield()
        return False

    def _sleep(self) -> None:
        while True:
            deadline = (ctypes.c_long * 2)(*divmod(time.time_ns() + _CHECK_NANOSECONDS, 10**9))
            if not _libc.sem_timedwait(self._own, deadline):
                return
            if ctypes.get_errno() == errno.ETIMEDOUT:
                dead = _dead(self._pids)
                if dead and _libc.sem_trywait(self._own):
                    raise lost_peer_error(
                        f"Lost rank {dead[0]}, which shares this host: it has died, and its own "
                        "output may say why."
                    )
                if dead:
                    return


def _dead(pids: dict[int, int]) -> Sequence[int]:
    def is_dead(pid: int) -> bool:
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in "ZX"
        except OSError:
            return True

    return [rank for rank, pid in pids.items() if is_dead(pid)]
