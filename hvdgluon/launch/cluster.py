"""The hosts of a job, how to reach them, and how many workers each gets."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from hvdgluon.errors import UsageError
from hvdgluon.launch.hostfile import HostEntry

Launcher = Literal["ssh", "mpi"]


@dataclass(frozen=True)
class Cluster:
    """`ssh_options` are words for ssh's command line. `python` is the hosts' interpreter, by
    default at the launcher's own path. `interface` names the network for the engines. With
    `sync_folder`, the working folder is copied there on each host, and the job runs in the copy.
    """

    hosts: Sequence[HostEntry]
    launcher: Launcher = "ssh"
    ssh_options: Sequence[str] = ()
    python: str | None = None
    interface: str | None = None
    sync_folder: str | None = None

    def __post_init__(self) -> None:
        if not self.hosts:
            raise UsageError("A cluster needs at least one host.")
        if self.sync_folder is not None and not os.path.isabs(self.sync_folder):
            raise UsageError(
                f"--sync-dst-dir needs an absolute path, like /tmp/job, not {self.sync_folder!r}."
            )
        if self.launcher == "mpi" and any(len(word.split()) != 1 for word in self.ssh_options):
            raise UsageError(
                "mpirun cannot pass an ssh option that contains a space. "
                "Put it in an ssh config file, and give --ssh-options '-F FILE'."
            )

    def host_of_each_worker(self, workers: int) -> list[HostEntry]:
        """Hosts with slots are filled in order. Those without share the rest evenly."""
        counts, left = dict.fromkeys(self.hosts, 0), workers
        for host in self.hosts:
            counts[host] = min(host.slots or 0, left)
            left -= counts[host]
        unlimited = [host for host in self.hosts if host.slots is None]
        if left and not unlimited:
            slots = workers - left
            raise UsageError(
                f"{workers} workers do not fit: the hosts have {slots} slots in all. "
                f"Use -n {slots}, add a host, or give a host more slots."
            )
        for index, host in enumerate(unlimited):
            counts[host] = len(range(index, left, len(unlimited)))
        return [host for host, count in counts.items() for _ in range(count)]
