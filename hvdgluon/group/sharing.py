"""Setting up shared memory on all hosts together, or on none."""

import mmap
import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from hvdgluon.gradients.layout import aligned
from hvdgluon.group import shared_memory
from hvdgluon.group.team import HostTeam

if TYPE_CHECKING:
    from hvdgluon.group.group import Group


class Sharing:
    """`team` is None where the job uses no shared memory. All ranks call each method together."""

    def __init__(self, group: "Group") -> None:
        self._group = group
        self._has_warned = False
        self.team: HostTeam | None = None
        hosts = group.hosts
        if len(hosts.leaders) == group.size:
            return
        allowed = os.environ.get("HVDGLUON_SHARED_MEMORY") != "0"
        everyone = group.allgather((allowed, os.getpid(), [*os.sched_getaffinity(0)]), "init")
        if not all(allowed for allowed, _, _ in everyone):
            return
        memory = self._map(HostTeam.bytes_needed(hosts.local_size), "init")
        if memory is not None:
            pids = {rank: everyone[rank][1] for rank in hosts.local_ranks}
            cores = {core for rank in hosts.local_ranks for core in everyone[rank][2]}
            self.team = HostTeam(memory, hosts.local_rank, pids, len(cores) >= len(pids))
            group.barrier("init")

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
        group = self._group
        made, memory, problem = None, None, None
        try:
            if group.hosts.local_rank == 0:
                made = shared_memory.create(size)
        except OSError as error:
            problem = str(error)
        try:
            handle = group.allgather(made, call)[group.hosts.local_ranks[0]]
            try:
                memory = handle and shared_memory.attach(shared_memory.Handle(*handle), size)
            except OSError as error:
                problem = str(error)
            problems = [found for found in group.allgather(problem, call) if found]
        finally:
            if made:
                with suppress(OSError):
                    os.close(made.descriptor)
        if problems and group.rank == 0 and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Could not get {size / 2**20:.1f} MiB of shared memory in {shared_memory.FOLDER} "
                f"({problems[0]}), so gradients go through {group.backend.name}, which is slower. "
                "In a container, raise --shm-size. HVDGLUON_SHARED_MEMORY=0 silences this.",
                RuntimeWarning,
                stacklevel=2,
            )
        return None if problems else memory
