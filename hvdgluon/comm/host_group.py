"""The ranks of one host, meeting in shared memory."""

import ctypes
import errno
import functools
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hvdgluon.comm.headers import HEADER_BYTES, Header, unpack
from hvdgluon.launch.exits import lost_peer_error
from hvdgluon.tensors.batch_norm import Meeting

_LINE = 64  # a cache line, which holds a semaphore (32 bytes) and then a count of barriers
_PAGE_VALUES = 1 << 15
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
    """It serves one thread at a time. `tensors/batch_norm.c` repeats its `exchange`."""

    room = _PAGE_VALUES

    def __init__(
        self, memory: np.ndarray, rank: int, pids: dict[int, int], spare_cores: bool
    ) -> None:
        """`pids` are by rank in the job. All ranks must have built theirs before any waits."""
        self.rank = rank
        self.size = size = len(pids)
        self._pids = pids
        self._spins = spare_cores
        lines, headers, pages = np.split(memory, [size * _LINE, size * (_LINE + 2 * HEADER_BYTES)])
        self._lines = lines.view(np.int64).reshape(size, -1)
        self._barriers = self._lines[:, -1]
        # Two sets of rows take turns, as a fast rank writes its next entry while others read.
        self._headers = headers.reshape(2, size, -1)
        self._pages = pages.view(np.float32).reshape(2, size, -1)
        semaphores = [ctypes.c_void_p(line.ctypes.data) for line in self._lines]
        self._own = semaphores.pop(rank)
        self._others = semaphores
        if _libc.sem_init(self._own, 1, 0):
            raise OSError(ctypes.get_errno(), "sem_init failed")

    @staticmethod
    def bytes_needed(size: int) -> int:
        return size * (_LINE + 2 * HEADER_BYTES + 2 * 4 * _PAGE_VALUES)

    def open_to(self, meeting: Meeting) -> None:
        meeting.lines, meeting.headers = self._lines.ctypes.data, self._headers.ctypes.data
        meeting.pages, meeting.page_length = self._pages.ctypes.data, _PAGE_VALUES
        meeting.spins = self._spins

    def barrier(self) -> None:
        # No rank can post for the next barrier until all have reached this one, so counting works.
        self._barriers[self.rank] += 1
        for semaphore in self._others:
            _libc.sem_post(semaphore)
        self._take_posts(len(self._others))

    def exchange(self, header: Header, values: np.ndarray | None = None) -> list[Header]:
        """The exchange of headers, for a job on one host."""
        turn = self._barriers[self.rank] % 2
        self._headers[turn, self.rank].data[:] = header.pack()
        if values is not None:
            self._pages[turn, self.rank, : len(values)] = values
        self.barrier()
        return unpack(self._headers[turn].tobytes())

    def finish_exchange(self, missing: int) -> list[Header]:
        """One that C has begun, and that lacks the posts of so many ranks."""
        self._take_posts(missing)
        return unpack(self._headers[1 - self._barriers[self.rank] % 2].tobytes())

    def read_sum(self, ranks: Sequence[int], values: np.ndarray) -> None:
        pages = self._pages[1 - self._barriers[self.rank] % 2, :, : len(values)]
        with np.errstate(all="ignore"):  # a sum that is not finite is the caller's to report
            values[:] = functools.reduce(np.add, (pages[rank] for rank in ranks))

    def make_room(self, length: int) -> None:
        """The pages have one length."""

    def sum_in_place(self, values: np.ndarray) -> None:
        for start in range(0, len(values), _PAGE_VALUES):
            part = values[start : start + _PAGE_VALUES]
            self._pages[self._barriers[self.rank] % 2, self.rank, : len(part)] = part
            self.barrier()
            self.read_sum(range(self.size), part)

    def late_ranks(self) -> list[int]:
        """Those, by rank in the job, that have not reached the barrier at which this one waits."""
        pairs = zip(self._pids, self._barriers, strict=True)
        return [rank for rank, barriers in pairs if barriers < self._barriers[self.rank]]

    def _take_posts(self, count: int) -> None:
        for _ in range(count):
            if _libc.sem_trywait(self._own) and not self._spin():
                self._sleep()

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
