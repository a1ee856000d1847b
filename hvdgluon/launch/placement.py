"""Which processes a job has, the host of each, and the cores that each may use."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from hvdgluon.cores import core_quota
from hvdgluon.launch.cluster import Cluster
from hvdgluon.launch.hostfile import HostEntry
from hvdgluon.launch.spec import JobSpec

Role = Literal["worker", "server", "scheduler"]

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Host:
    """Where the job's other hosts reach this one, and its interface that has that address."""

    address: str = LOOPBACK
    interface: str = "lo"
    name: str = ""  # as the user listed it, if on a cluster
    label: str = ""  # tells hosts apart that may share an address


@dataclass(frozen=True)
class Slot:
    """The place of one process.

    `local_rank` and `local_size` count its role on its host. `cross_rank` and `cross_size` count
    the hosts that have a process of its role and local rank, as Horovod does.
    """

    role: Role
    rank: int
    local_rank: int
    local_size: int
    threads: int
    cores: tuple[int, ...] = ()  # empty: not pinned
    host: Host = Host()
    cross_rank: int = 0
    cross_size: int = 1

    @property
    def name(self) -> str:
        return self.role if self.role == "scheduler" else f"{self.role} {self.rank}"


def place_on_this_host(spec: JobSpec) -> list[Slot]:
    """Workers in rank order, then any servers and their scheduler."""
    return place(spec, _allowed_cores(), core_quota())


def place(spec: JobSpec, cores: Sequence[int], quota: int | None = None) -> list[Slot]:
    """Divide `cores`, of which a container may keep only `quota` busy, among the job."""
    workers, servers = spec.workers, spec.server_count
    usable = min(len(cores), quota or len(cores))
    # Equal shares, even if cores are left over: a synchronous job runs at its slowest rank's pace.
    share = len(cores) // workers if spec.pin_cores else 0
    slots = [
        Slot(
            "worker",
            rank,
            local_rank=rank,
            local_size=workers,
            threads=max(1, usable // workers),
            cores=tuple(cores[rank * share : (rank + 1) * share]),
        )
        for rank in range(workers)
    ]
    # Servers are not pinned: they work while the workers wait, on whichever core is idle.
    server_threads = max(1, usable // max(workers, servers))
    slots += [Slot("server", rank, rank, servers, server_threads) for rank in range(servers)]
    if servers:
        slots.append(Slot("scheduler", rank=0, local_rank=0, local_size=1, threads=1))
    return slots


def host_of_each_slot(spec: JobSpec, cluster: Cluster) -> list[HostEntry]:
    """In the order of `place`. Servers go round the hosts, and the scheduler is on the first."""
    hosts = cluster.host_of_each_worker(spec.workers)
    hosts += [cluster.hosts[rank % len(cluster.hosts)] for rank in range(spec.server_count)]
    return [*hosts, cluster.hosts[0]] if spec.server_count else hosts


def divide_this_hosts_cores(spec: JobSpec, slots: Sequence[Slot]) -> list[Slot]:
    """Give cores to `slots`, which are this host's part of a larger job."""
    counts = Counter(slot.role for slot in slots)
    part = replace(spec, workers=counts["worker"] or 1, servers=counts["server"] or None)
    shares = {(share.role, share.rank): share for share in place_on_this_host(part)}
    own = (shares[slot.role, slot.local_rank] for slot in slots)
    return [
        replace(slot, threads=share.threads, cores=share.cores)
        for slot, share in zip(slots, own, strict=True)
    ]


def assign_hosts(slots: Sequence[Slot], hosts: Sequence[Host]) -> list[Slot]:
    """Move each slot to the host at the same index, and count local and cross ranks anew."""
    on_host: Counter[tuple[Role, Host]] = Counter()
    across_hosts: Counter[tuple[Role, int]] = Counter()
    moved = []
    for slot, host in zip(slots, hosts, strict=True):
        local_rank = on_host[slot.role, host]
        cross_rank = across_hosts[slot.role, local_rank]
        moved.append(replace(slot, host=host, local_rank=local_rank, cross_rank=cross_rank))
        on_host[slot.role, host] += 1
        across_hosts[slot.role, local_rank] += 1
    return [
        replace(
            slot,
            local_size=on_host[slot.role, slot.host],
            cross_size=across_hosts[slot.role, slot.local_rank],
        )
        for slot in moved
    ]


def _allowed_cores() -> list[int]:
    """The launcher's cores, with hardware threads of one physical core next to each other."""

    def physical_order(core: int) -> tuple[int, ...]:
        topology = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
        try:
            package = int((topology / "physical_package_id").read_text())
            return package, int((topology / "core_id").read_text()), core
        except (OSError, ValueError):
            return 0, core, core

    return sorted(os.sched_getaffinity(0), key=physical_order)
