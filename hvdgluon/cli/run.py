"""`hvdgluon run`, and the same launcher under the flags of MXNet's `launch.py`."""

import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated, cast

import typer

from hvdgluon.cli import hosts as on
from hvdgluon.cli import lab
from hvdgluon.drop_in.private.overlay import new_scratch
from hvdgluon.errors import UsageError
from hvdgluon.launch import JobSpec, JobStoppedError, run_job, slurm
from hvdgluon.launch.cluster import DEFAULT_WAIT_SECONDS, Cluster
from hvdgluon.launch.lab.link import Link
from hvdgluon.launch.outer_job import ALONE_HINT, outer_job
from hvdgluon.launch.plan import describe_placement
from hvdgluon.launch.python_command import under_module
from hvdgluon.launch.spec import Backend
from hvdgluon.launch.trace.file import open_trace
from hvdgluon.launch.trace.timeline import Trace

# Options after the command's first word are the command's own, with or without `--`.
COMMAND_TAKES_THE_REST = {"allow_interspersed_args": False}
_RESTARTS_IF_ELASTIC = 3

Command = Annotated[
    list[str],
    typer.Argument(metavar="COMMAND...", help="What each worker runs. No shell reads it."),
]
StockServers = Annotated[
    bool,
    typer.Option(
        "--stock-servers",
        help="Start MXNet's own servers, for a stock gluon.Trainer that updates on the kvstore.",
    ),
]
DropIn = Annotated[
    bool,
    typer.Option(
        "--drop-in",
        help="Run an unchanged script: one for a single process, Horovod or the kvstore.",
    ),
]
MaxRestarts = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        help="Start a failed job again, up to this many times. [default: 0, or 3 if elastic]",
    ),
]
Grace = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", help="Time for workers to save after SIGTERM. [default: 30]"),
]
Port = Annotated[
    int | None, typer.Option(help="The port at which the processes meet. [default: a free one]")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the placement, and start nothing.")]
TracePath = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        readable=False,
        help="Write a timeline of all workers and servers, which Perfetto opens.",
    ),
]


def run(
    command: Command,
    workers: Annotated[
        int | None,
        typer.Option("--workers", "-n", help="Number of workers. [default: Slurm's tasks]"),
    ] = None,
    backend: Annotated[
        str, typer.Option(metavar="horovod|kvstore|local", help="The engine.")
    ] = "horovod",
    servers: Annotated[
        int | None, typer.Option("--servers", "-s", help="Number of kvstore servers. [default: 1]")
    ] = None,
    stock_servers: StockServers = False,
    drop_in: DropIn = False,
    env: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[=VALUE]",
            help="Set a variable in every process, or pass yours on. Repeatable.",
        ),
    ] = None,
    pin: Annotated[bool, typer.Option(help="Pin each worker to cores of its own.")] = True,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="End the job after this long.")
    ] = None,
    bandwidth: lab.Bandwidth = None,
    latency: lab.Latency = None,
    jitter: lab.Jitter = None,
    loss: lab.Loss = None,
    trace: TracePath = None,
    max_restarts: MaxRestarts = None,
    grace: Grace = None,
    launcher: on.LauncherName = None,
    hosts: on.Hosts = None,
    ssh_options: on.SshOptions = None,
    remote_python: on.RemotePython = None,
    interface: on.Interface = None,
    sync_dst_dir: on.SyncFolder = None,
    nodes: on.NodeCount = None,
    node_rank: on.NodeRank = None,
    master: on.Master = None,
    min_workers: on.MinWorkers = None,
    host_discovery_script: on.DiscoveryScript = None,
    wait_for_hosts: on.WaitForHosts = DEFAULT_WAIT_SECONDS,
    port: Port = None,
    dry_run: DryRun = False,
) -> None:
    """Run a command as a job, on this host or several.

    Example: hvdgluon run -n 4 --backend kvstore -s 2 -- python train.py
    """
    link = Link.read(bandwidth=bandwidth, latency=latency, jitter=jitter, loss=loss)
    cluster = on.cluster_of(
        *(launcher, hosts, ssh_options, remote_python, interface, sync_dst_dir),
        in_lab=bool(link.texts),
        nodes=on.nodes_of(nodes, node_rank, master),
        min_workers=min_workers,
        discovery_script=host_discovery_script,
        wait_seconds=wait_for_hosts,
    )
    if max_restarts is None:
        max_restarts = _RESTARTS_IF_ELASTIC if cluster and cluster.is_elastic else 0
    spec = JobSpec(
        under_module(command, "hvdgluon.drop_in") if drop_in else command,
        _tasks_of(cluster) if workers is None else workers,
        cast(Backend, backend),  # JobSpec checks it
        servers,
        stock_servers,
        env=_parse_variables("--env", [_with_own_value(setting) for setting in env or []], "=")
        | (new_scratch() if drop_in else {}),
        pin_cores=pin,
        **vars(link),
        max_restarts=max_restarts,
        grace_seconds=grace,
        cluster=cluster,
        port=port,
    )
    _run_until_interrupted(spec, timeout, dry_run, trace)


def launch(
    command: Command,
    workers: Annotated[int, typer.Option("--num-workers", "-n", help="Number of workers.")],
    servers: Annotated[
        int | None,
        typer.Option("--num-servers", "-s", help="Number of servers. [default: one a worker]"),
    ] = None,
    p3: Annotated[bool, typer.Option("--p3", hidden=True)] = False,
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Pass a variable on to every process. Repeatable."),
    ] = None,
    env_worker: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME:VALUE", help="Set a variable in the workers. Repeatable."),
    ] = None,
    env_server: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME:VALUE", help="Set a variable in the servers. Repeatable."),
    ] = None,
    stock_servers: StockServers = False,
    drop_in: DropIn = False,
    max_restarts: MaxRestarts = None,
    grace: Grace = None,
    launcher: on.LauncherName = None,
    hosts: on.Hosts = None,
    ssh_options: on.SshOptions = None,
    remote_python: on.RemotePython = None,
    interface: on.Interface = None,
    sync_dst_dir: on.SyncFolder = None,
    port: Port = None,
    dry_run: DryRun = False,
) -> None:
    """Run a command as a kvstore job, with the flags of MXNet's launch.py.

    Example: python launch.py -n 4 -s 2 --launcher local python train.py
    """
    if p3:
        raise UsageError(
            "--p3 is not supported: P3 slices and orders the keys in its own way, which "
            "hvdgluon's trainers and servers do not follow. Leave it out."
        )
    # MXNet's scripts pass the word None for a flag that they do not use.
    hosts, sync_dst_dir = (None if word == "None" else word for word in (hosts, sync_dst_dir))
    for name in env or []:
        if name not in os.environ:
            print(
                f"launch.py: --env {name} is ignored: no variable of that name is set. "
                "To give a value, use --env-worker NAME:VALUE or --env-server NAME:VALUE.",
                file=sys.stderr,
            )
    spec = JobSpec(
        under_module(command, "hvdgluon.drop_in") if drop_in else command,
        workers,
        "kvstore",
        workers if servers is None else servers,
        stock_servers,
        env={name: os.environ[name] for name in env or [] if name in os.environ}
        | (new_scratch() if drop_in else {}),
        worker_env=_parse_variables("--env-worker", env_worker, ":"),
        server_env=_parse_variables("--env-server", env_server, ":"),
        max_restarts=max_restarts or 0,
        grace_seconds=grace,
        cluster=on.cluster_of(launcher, hosts, ssh_options, remote_python, interface, sync_dst_dir),
        port=port,
    )
    _run_until_interrupted(spec, None, dry_run)


def _tasks_of(cluster: Cluster | None) -> int:
    if cluster and cluster.launcher == "slurm" and all(host.slots for host in cluster.hosts):
        return sum(host.slots or 0 for host in cluster.hosts)
    raise UsageError("Missing option '--workers' / '-n'. Give the number of workers, as in -n 2.")


def _with_own_value(setting: str) -> str:
    """A bare name passes a value on without showing it on a command line."""
    return f"{setting}={os.environ[setting]}" if setting in os.environ else setting


def _parse_variables(option: str, settings: list[str] | None, separator: str) -> dict[str, str]:
    variables = {}
    for setting in settings or []:
        name, found, value = setting.partition(separator)
        if not (name and found):
            raise UsageError(f"{option} takes NAME{separator}VALUE, not {setting!r}.")
        variables[name] = value
    return variables


def _refuse_to_be_one_of_several() -> None:
    outer = None
    with suppress(UsageError):  # stray variables, which the workers will not read
        outer = outer_job()
    if outer:
        raise UsageError(
            f"{outer.launcher} has started {outer.size} launchers, and each would run a job of its "
            f"own. Start hvdgluon once, or give each --nodes and --node-rank. {ALONE_HINT}"
        )


def _run_until_interrupted(
    spec: JobSpec, timeout: float | None, dry_run: bool, trace: Path | None = None
) -> None:
    if dry_run:
        print(describe_placement(spec))
        return
    if not (nodes := spec.cluster and spec.cluster.nodes):
        _refuse_to_be_one_of_several()
    elif nodes.rank:
        trace = None  # node 0 writes it, perhaps to the same path
    stop = threading.Event()
    for number in slurm.stop_signals():
        signal.signal(number, lambda *_: stop.set())
    try:
        with open_trace(trace, lambda text: print(f"[launcher] {text}", file=sys.stderr)) as file:
            run_job(spec, timeout=timeout, stop=stop, trace=Trace(file) if file else None)
    except JobStoppedError as stopped:
        print(stopped, file=sys.stderr)
        raise typer.Exit(128 + signal.SIGTERM) from None
    except KeyboardInterrupt:
        print("Interrupted: the job was ended.", file=sys.stderr)
        raise typer.Exit(128 + signal.SIGINT) from None
