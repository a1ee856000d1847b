"""The hosts of a job, how to reach them, and how many workers each gets."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from hvdgluon.errors import UsageError
from hvdgluon.launch.host_ranges import MOST_HOSTS
from hvdgluon.launch.hostfile import HostEntry

Launcher = Literal["ssh", "mpi", "slurm", "nodes"]

DEFAULT_WAIT_SECONDS = 600.0


@dataclass(frozen=True)
class Nodes:
    """`count` hosts that each start their own share. Node 0 listens at `master` and `port`."""

    count: int
    rank: int
    master: str
    port: int

    def __post_init__(self) -> None:
        if not 1 <= self.count <= MOST_HOSTS:
            raise UsageError(f"--nodes must be from 1 to {MOST_HOSTS:,}, not {self.count}.")
        if not 0 <= self.rank < self.count:
            raise UsageError(f"--node-rank must be from 0 to {self.count - 1}, not {self.rank}.")

    @property
    def hosts(self) -> list[HostEntry]:
        return [HostEntry(f"node {rank}") for rank in range(self.count)]


@dataclass(frozen=True)
class Cluster:
    """`ssh_options` are words for ssh's command line. `python` is the hosts' interpreter, by
    default at the launcher's own path. `interface` names the network for the engines. With
    `sync_folder`, the working folder is copied there on each host, and the job runs in the copy.

    With `min_workers`, or a `discovery_script` in place of `hosts`, the job is elastic: it goes on
    at another size when its hosts change. It waits for missing ones for `wait_seconds`.
    """

    hosts: Sequence[HostEntry]
    launcher: Launcher = "ssh"
    ssh_options: Sequence[str] = ()
    python: str | None = None
    interface: str | None = None
    sync_folder: str | None = None
    nodes: Nodes | None = None
    min_workers: int | None = None
    discovery_script: str | None = None
    wait_seconds: float = DEFAULT_WAIT_SECONDS

    def __post_init__(self) -> None:
        if not self.hosts and not self.discovery_script:
            raise UsageError("A cluster needs at least one host.")
        if not self.wait_seconds >= 0:
            raise UsageError(
                f"--wait-for-hosts must be 0 or more seconds, not {self.wait_seconds}."
            )
        if self.sync_folder is not None and not os.path.isabs(self.sync_folder):
            raise UsageError(
                f"--sync-dst-dir needs an absolute path, like /tmp/job, not {self.sync_folder!r}."
            )
        if self.launcher == "mpi" and any(len(word.split()) != 1 for word in self.ssh_options):
            raise UsageError(
                "mpirun cannot pass an ssh option that contains a space. "
                "Put it in an ssh config file, and give --ssh-options '-F FILE'."
            )

    @property
    def is_elastic(self) -> bool:
        return self.min_workers is not None or self.discovery_script is not None

    def host_of_each_worker(self, workers: int) -> list[HostEntry]:
        """Hosts with slots are filled in order. Those without share the rest evenly.

        Slurm's tasks are no limit, since an agent gets all of the job's cores on its node. They
        count only if they are as many as the workers.
        """
        slots_count = self.launcher != "slurm" or sum(h.slots or 0 for h in self.hosts) == workers
        unlimited = [host for host in self.hosts if host.slots is None or not slots_count]
        counts, left = dict.fromkeys(self.hosts, 0), workers
        for host in self.hosts if slots_count else ():
            counts[host] = min(host.slots or 0, left)
            left -= counts[host]
        if left and not unlimited:
            slots = workers - left
            raise UsageError(
                f"{workers} workers do not fit: the hosts have {slots} slots in all. "
                f"Use -n {slots}, add a host, or give a host more slots."
            )
        for index, host in enumerate(unlimited):
            counts[host] = len(range(index, left, len(unlimited)))
        return [host for host, count in counts.items() for _ in range(count)]
