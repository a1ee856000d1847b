"""The options by which `run`, `launch.py`, `compare` and `check` reach other hosts."""

import os
import re
import shlex
import shutil
from typing import Annotated, cast

import typer

from hvdgluon.errors import UsageError
from hvdgluon.launch import slurm
from hvdgluon.launch.cluster import DEFAULT_WAIT_SECONDS, Cluster, Launcher, Nodes
from hvdgluon.launch.hostfile import HostEntry, read_hosts
from hvdgluon.launch.outer_job import ALONE_VARIABLE, is_below_a_rank

LauncherName = Annotated[
    str | None,
    typer.Option(
        metavar="local|ssh|mpi|slurm",
        help="How to start. [default: ssh with -H, slurm in an allocation, else local]",
    ),
]
Hosts = Annotated[
    str | None,
    typer.Option(
        "--hostfile",
        "-H",
        metavar="HOSTS",
        help="A hostfile, or a list such as a:4,b:4 or gpu[01-04].",
    ),
]
SshOptions = Annotated[
    str | None, typer.Option(metavar="WORDS", help="Options for ssh, such as '-i KEY -F CONFIG'.")
]
RemotePython = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="The hosts' Python. [default: the same path as here]"),
]
Interface = Annotated[
    str | None, typer.Option(metavar="NAME", help="The hosts' network interface for the job.")
]
SyncFolder = Annotated[
    str | None,
    typer.Option(
        metavar="FOLDER", help="Copy the working folder here on each host, and run in it."
    ),
]
NodeCount = Annotated[
    int | None,
    typer.Option(
        "--nodes", metavar="N", help="Hosts that each start their own share, with no ssh."
    ),
]
NodeRank = Annotated[int | None, typer.Option(metavar="R", help="This host's number, from 0.")]
Master = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where node 0 listens.")]
MinWorkers = Annotated[
    int | None,
    typer.Option(metavar="N", help="Go on without a failed host, if this many workers are left."),
]
DiscoveryScript = Annotated[
    str | None,
    typer.Option(
        metavar="PATH",
        help="A program that prints the hosts as in a hostfile, or as HOST:SLOTS. It is polled.",
    ),
]
WaitForHosts = Annotated[
    float, typer.Option(metavar="SECONDS", help="How long to wait for nodes or discovered hosts.")
]


def nodes_of(count: int | None, rank: int | None, master: str | None) -> Nodes | None:
    if count is None and rank is None and master is None:
        return None
    if count is None or rank is None or master is None:
        raise UsageError("Give all of --nodes N, --node-rank R and --master HOST:PORT, or none.")
    found = re.fullmatch(r"(\w[\w-]{0,62}(?:\.[\w-]{1,63})*\.?):(\d{1,5})", master, re.ASCII)
    if found is None or not 0 < int(found[2]) < 1 << 16:
        raise UsageError(
            f"--master takes node 0's name or IPv4 address and a port, such as gpu1:29400, "
            f"not {master!r}."
        )
    return Nodes(count, rank, found[1], int(found[2]))


def cluster_of(
    launcher: str | None,
    hosts: str | None,
    ssh_options: str | None,
    python: str | None,
    interface: str | None,
    sync_folder: str | None,
    *,
    in_lab: bool = False,
    nodes: Nodes | None = None,
    min_workers: int | None = None,
    discovery_script: str | None = None,
    wait_seconds: float = DEFAULT_WAIT_SECONDS,
) -> Cluster | None:
    for_reaching = {
        "-H": hosts,
        "--host-discovery-script": discovery_script,
        "--ssh-options": ssh_options,
        "--remote-python": python,
        "--sync-dst-dir": sync_folder,
    }
    if nodes is not None:
        _refuse(for_reaching | {"--launcher": launcher}, "does not go with --nodes. Leave one out.")
        launcher = "nodes"
    elif (launcher := launcher or _usual_launcher(hosts or discovery_script, in_lab)) == "local":
        _refuse(
            for_reaching | {"--interface": interface, "--min-workers": min_workers},
            "is for other hosts. Leave it out, or use --launcher ssh -H HOSTFILE.",
        )
        return None
    elif launcher not in ("ssh", "mpi", "slurm"):
        raise UsageError(
            f"The launcher {launcher!r} is not supported. Use --launcher local, ssh, mpi or slurm. "
            "Under another batch scheduler, give -H the list of hosts that it allots."
        )
    if discovery_script is not None:
        _refuse({"-H": hosts}, "does not go with --host-discovery-script. Leave one out.")
    entries = nodes.hosts if nodes else [] if discovery_script else _hosts_of(hosts, launcher)
    return Cluster(
        entries,
        cast(Launcher, launcher),
        _split_ssh_options(ssh_options),
        python,
        interface,
        sync_folder,
        nodes,
        min_workers,
        discovery_script,
        wait_seconds,
    )


def _usual_launcher(hosts: str | None, in_lab: bool) -> str:
    """A job that a rank starts, or a task that is to run alone, stays on that host."""
    if hosts is not None:
        return "ssh"
    is_in_a_rank = "HVDGLUON_RANK" in os.environ or is_below_a_rank()
    if (
        in_lab
        or is_in_a_rank
        or os.environ.get(ALONE_VARIABLE) == "1"
        or not slurm.is_in_allocation()
    ):
        return "local"
    # A container inherits Slurm's variables, but no srun.
    return "slurm" if shutil.which("srun") or len(slurm.allocated_hosts()) > 1 else "local"


def _hosts_of(hosts: str | None, launcher: str) -> list[HostEntry]:
    if hosts is not None:
        return read_hosts(hosts)
    if launcher == "mpi":
        return [HostEntry("localhost")]
    if launcher == "ssh" and not slurm.is_in_allocation():
        raise UsageError("--launcher ssh needs hosts. Add -H HOSTFILE, or -H host1:4,host2:4.")
    return slurm.allocated_hosts()


def _split_ssh_options(text: str | None) -> list[str]:
    try:
        options = shlex.split(text or "")
    except ValueError as error:
        raise UsageError(f"Cannot split --ssh-options {text!r}: {error}.") from None
    if options and not options[0].startswith("-"):
        raise UsageError(f"--ssh-options takes ssh's flags, like '-i KEY', not {text!r}.")
    return options


def _refuse(options: dict[str, object], problem: str) -> None:
    if flag := next((flag for flag, value in options.items() if value is not None), None):
        raise UsageError(f"{flag} {problem}")
