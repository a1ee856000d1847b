"""The options by which `run`, `launch.py`, `compare` and `check` reach other hosts."""

import shlex
from typing import Annotated, cast

import typer

from hvdgluon.errors import UsageError
from hvdgluon.launch.cluster import Cluster, Launcher
from hvdgluon.launch.hostfile import HostEntry, read_hosts

LauncherName = Annotated[
    str | None,
    typer.Option(metavar="local|ssh|mpi", help="How to start. [default: ssh with -H, else local]"),
]
Hosts = Annotated[
    str | None,
    typer.Option("--hostfile", "-H", metavar="HOSTS", help="A hostfile, or HOST:SLOTS,HOST:SLOTS."),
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


def cluster_of(
    launcher: str | None,
    hosts: str | None,
    ssh_options: str | None,
    python: str | None,
    interface: str | None,
    sync_folder: str | None,
) -> Cluster | None:
    launcher = launcher or ("local" if hosts is None else "ssh")
    if launcher not in ("local", "ssh", "mpi"):
        raise UsageError(
            f"The launcher {launcher!r} is not supported. Use --launcher local, ssh or mpi. "
            "Under a batch scheduler, give -H the list of hosts that it allots."
        )
    if launcher == "local":
        flags = ("-H", "--ssh-options", "--remote-python", "--interface", "--sync-dst-dir")
        values = (hosts, ssh_options, python, interface, sync_folder)
        for flag, value in zip(flags, values, strict=True):
            if value is not None:
                raise UsageError(
                    f"{flag} is for other hosts. Leave it out, or use --launcher ssh -H HOSTFILE."
                )
        return None
    if hosts is None and launcher == "ssh":
        raise UsageError("--launcher ssh needs hosts. Add -H HOSTFILE, or -H host1:4,host2:4.")
    try:
        options = shlex.split(ssh_options or "")
    except ValueError as error:
        raise UsageError(f"Cannot split --ssh-options {ssh_options!r}: {error}.") from None
    if options and not options[0].startswith("-"):
        raise UsageError(f"--ssh-options takes ssh's flags, like '-i KEY', not {ssh_options!r}.")
    entries = [HostEntry("localhost")] if hosts is None else read_hosts(hosts)
    return Cluster(entries, cast(Launcher, launcher), options, python, interface, sync_folder)
