"""Setting up shared memory on all hosts together, or on none."""

import mmap
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from hvdgluon.comm import shared_memory
from hvdgluon.comm.backends.base import Backend
from hvdgluon.comm.host_group import SharedMemoryGroup
from hvdgluon.comm.hosts import Hosts
from hvdgluon.cores import core_quota
from hvdgluon.tensors.layout import aligned


class Sharing:
    """All ranks call each method together. `host_group` is None without shared memory."""

    def __init__(
        self, allgather: Callable[[Any, str], list[Any]], hosts: Hosts, backend: Backend
    ) -> None:
        self._allgather, self._hosts, self._backend = allgather, hosts, backend
        self._has_warned = False
        self.host_group: SharedMemoryGroup | None = None
        self.header_group: SharedMemoryGroup | None = None
        """A second one, so that headers can pass while a thread sums in the first."""
        if len(hosts.leaders) == backend.size:
            return
        allowed = os.environ.get("HVDGLUON_SHARED_MEMORY") != "0"
        everyone = self._allgather((allowed, os.getpid(), [*os.sched_getaffinity(0)]), "init")
        if not all(allowed for allowed, _, _ in everyone):
            return
        memory = self._map(2 * SharedMemoryGroup.bytes_needed(hosts.local_size), "init")
        if memory is not None:
            pids = {rank: everyone[rank][1] for rank in hosts.local_ranks}
            cores = {core for rank in hosts.local_ranks for core in everyone[rank][2]}
            has_spare_cores = min(len(cores), core_quota() or len(cores)) >= len(pids)
            self.host_group, self.header_group = (
                SharedMemoryGroup(half, hosts.local_rank, pids, has_spare_cores)
                for half in np.split(np.frombuffer(memory, np.uint8), 2)
            )
            allgather(None, "init")  # every semaphore exists before any rank posts to it

    def allocate(self, lengths: Sequence[int]) -> list[np.ndarray] | None:
        """Zeroed float32 buffers that this host's ranks share. None if some host has no room."""
        memory = self._map(4 * max(1, sum(map(aligned, lengths))), "Trainer")
        if memory is None:
            return None
        starts = np.cumsum([0, *map(aligned, lengths)])
        flat = np.frombuffer(memory, np.float32)
        return [
            flat[start : start + length] for start, length in zip(starts, lengths, strict=False)
        ]

    def _map(self, size: int, call: str) -> mmap.mmap | None:
        made, memory, problem = None, None, None
        try:
            if self._hosts.local_rank == 0:
                made = shared_memory.create(size)
        except OSError as error:
            problem = str(error)
        try:
            handle = self._allgather(made, call)[self._hosts.local_ranks[0]]
            try:
                memory = handle and shared_memory.attach(shared_memory.Handle(*handle), size)
            except OSError as error:
                problem = str(error)
            problems = [found for found in self._allgather(problem, call) if found]
        finally:
            if made:
                with suppress(OSError):
                    os.close(made.descriptor)
        if problems and self._backend.rank == 0 and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Could not get {size / 2**20:.1f} MiB of shared memory in {shared_memory.FOLDER} "
                f"({problems[0]}), so gradients go through {self._backend.name}, which is "
                "slower. In a container, raise --shm-size. HVDGLUON_SHARED_MEMORY=0 silences this.",
                RuntimeWarning,
                stacklevel=2,
            )
        return None if problems else memory
