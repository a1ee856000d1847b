"""`hvdgluon run`, and the same launcher under the flags of MXNet's `launch.py`."""

import os
import signal
import sys
import threading
from typing import Annotated, cast

import typer

from hvdgluon.errors import UsageError
from hvdgluon.launch import JobSpec, JobStoppedError, run_job
from hvdgluon.launch.spec import Backend
from hvdgluon.units import parse_bandwidth

# Options after the command's first word are the command's own, with or without `--`.
COMMAND_TAKES_THE_REST = {"allow_interspersed_args": False}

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
MaxRestarts = Annotated[
    int, typer.Option(metavar="N", help="Start a failed job again, up to this many times.")
]
Grace = Annotated[
    float, typer.Option(metavar="SECONDS", help="How long workers have to save after SIGTERM.")
]


def run(
    command: Command,
    workers: Annotated[int, typer.Option("--workers", "-n", help="Number of workers.")],
    backend: Annotated[
        str, typer.Option(metavar="horovod|kvstore|local", help="The engine.")
    ] = "horovod",
    servers: Annotated[
        int | None, typer.Option("--servers", "-s", help="Number of kvstore servers. [default: 1]")
    ] = None,
    stock_servers: StockServers = False,
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Set a variable in every process. Repeatable."),
    ] = None,
    pin: Annotated[bool, typer.Option(help="Pin each worker to cores of its own.")] = True,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="End the job after this long.")
    ] = None,
    bandwidth: Annotated[
        str | None,
        typer.Option(
            metavar="RATE",
            help="Make each worker and server a host behind a link of this rate, such as 100Mbit.",
        ),
    ] = None,
    max_restarts: MaxRestarts = 0,
    grace: Grace = 30.0,
) -> None:
    """Run a command as a job on this host.

    Example: hvdgluon run -n 4 --backend kvstore -s 2 -- python train.py
    """
    spec = JobSpec(
        command,
        workers,
        cast(Backend, backend),  # JobSpec checks it
        servers,
        stock_servers,
        env=_parse_variables("--env", env, "="),
        pin_cores=pin,
        bandwidth=None if bandwidth is None else parse_bandwidth(bandwidth),
        max_restarts=max_restarts,
        grace_seconds=grace,
    )
    _run_until_interrupted(spec, timeout)


def launch(
    command: Command,
    workers: Annotated[int, typer.Option("--num-workers", "-n", help="Number of workers.")],
    servers: Annotated[
        int | None,
        typer.Option("--num-servers", "-s", help="Number of servers. [default: one a worker]"),
    ] = None,
    launcher: Annotated[str, typer.Option(help="Where to run. Only local is supported.")] = "local",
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
    max_restarts: MaxRestarts = 0,
    grace: Grace = 30.0,
) -> None:
    """Run a command as a kvstore job, with the flags of MXNet's launch.py.

    Example: python launch.py -n 4 -s 2 --launcher local python train.py
    """
    if launcher != "local":
        raise UsageError(f"The launcher {launcher!r} is not supported. Use --launcher local.")
    for name in env or []:
        # Local processes inherit the environment, so only a mistake needs acting on.
        if name not in os.environ:
            print(
                f"launch.py: --env {name} is ignored: no variable of that name is set. "
                "To give a value, use --env-worker NAME:VALUE or --env-server NAME:VALUE.",
                file=sys.stderr,
            )
    spec = JobSpec(
        command,
        workers,
        "kvstore",
        workers if servers is None else servers,
        stock_servers,
        worker_env=_parse_variables("--env-worker", env_worker, ":"),
        server_env=_parse_variables("--env-server", env_server, ":"),
        max_restarts=max_restarts,
        grace_seconds=grace,
    )
    _run_until_interrupted(spec, timeout=None)


def _parse_variables(option: str, settings: list[str] | None, separator: str) -> dict[str, str]:
    variables = {}
    for setting in settings or []:
        name, found, value = setting.partition(separator)
        if not (name and found):
            raise UsageError(f"{option} takes NAME{separator}VALUE, not {setting!r}.")
        variables[name] = value
    return variables


def _run_until_interrupted(spec: JobSpec, timeout: float | None) -> None:
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    try:
        run_job(spec, timeout=timeout, stop=stop)
    except JobStoppedError as stopped:
        print(stopped, file=sys.stderr)
        raise typer.Exit(128 + signal.SIGTERM) from None
    except KeyboardInterrupt:
        print("Interrupted: the job was ended.", file=sys.stderr)
        raise typer.Exit(128 + signal.SIGINT) from None
