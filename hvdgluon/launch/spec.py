"""What the user asks the launcher to run."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, get_args

from hvdgluon.errors import UsageError
from hvdgluon.launch.cluster import Cluster
from hvdgluon.launch.lab.link import Link

Backend = Literal["horovod", "kvstore", "local"]

GRACE_VARIABLE = "HVDGLUON_GRACE_SECONDS"
DEFAULT_GRACE_SECONDS = 30.0
MOST_PROCESSES = 4096


@dataclass(frozen=True)
class JobSpec:
    """A command, and the job to run it as. A spec that cannot be right raises `UsageError`.

    `backend="local"` is one plain process. `servers` (default 1) and `stock_servers` belong to
    the kvstore. `env` reaches every process; `worker_env` and `server_env` override it by role.

    Any of `bandwidth`, `latency`, `jitter` and `loss` runs the job in the network lab, where each
    worker and server is a host behind such a `Link`. `lab_hosts` groups the workers instead:
    `(2, 1)` puts ranks 0 and 1 on one host and rank 2 on another. Outside the lab,
    `separate_hosts` only tells each worker that it is alone on its host.

    A failed job starts again up to `max_restarts` times, and `restart_count` numbers
    the attempts. Workers that are asked to stop have `grace_seconds` to save.

    `cluster` runs the job on other hosts. `port` is the rendezvous's; by default, any free one.
    `server_command` is a program that does more than our server, and then serves as one.
    `trace_bytes` is each process's room in a trace, which the launcher sets if it writes one.
    """

    command: Sequence[str]
    workers: int
    backend: Backend = "horovod"
    servers: int | None = None
    stock_servers: bool = False
    env: Mapping[str, str] = field(default_factory=dict)
    worker_env: Mapping[str, str] = field(default_factory=dict)
    server_env: Mapping[str, str] = field(default_factory=dict)
    pin_cores: bool = True
    bandwidth: float | None = None
    latency: float = 0
    jitter: float = 0
    loss: float = 0
    lab_hosts: Sequence[int] | None = None
    separate_hosts: bool = False
    max_restarts: int = 0
    restart_count: int = 0
    grace_seconds: float | None = None
    cluster: Cluster | None = None
    port: int | None = None
    server_command: Sequence[str] | None = None
    trace_bytes: int | None = None

    def __post_init__(self) -> None:
        _check_command(self.command)
        check_processes("workers", self.workers)
        if self.backend not in get_args(Backend):
            choices = ", ".join(get_args(Backend))
            raise UsageError(f"There is no backend {self.backend!r}. Choose one of: {choices}.")
        if self.backend == "local" and self.workers != 1:
            raise UsageError(
                f"The local backend is one process, so it cannot have {self.workers} workers. "
                "Use the horovod or kvstore backend."
            )
        if self.backend == "kvstore":
            check_processes("servers", self.server_count)
        elif self.servers or self.stock_servers or self.server_env:
            raise UsageError(
                f"The {self.backend} backend has no servers. "
                "Leave out the server settings, or use the kvstore backend."
            )
        for variables in (self.env, self.worker_env, self.server_env):
            _check_variables(variables)
        _check_count("restarts", self.max_restarts, least=0)
        _check_grace(self._requested_grace)
        Link.of(self)  # which checks it
        if self.lab_hosts is not None:
            _check_lab_hosts(self.lab_hosts, self.workers)
        if self.port is not None and self.port not in range(1, 1 << 16):
            raise UsageError(f"The port must be from 1 to 65535, not {self.port!r}.")
        if self.cluster is not None and self.in_lab:
            raise UsageError("The network lab runs on this machine. Leave out its options, or -H.")
        if self.cluster is not None:
            _check_cluster(self.cluster, self.workers)

    @property
    def grace(self) -> float:
        """`grace_seconds`, or else what the workers' environment asks for, or else the default."""
        return float(self._requested_grace)

    @property
    def _requested_grace(self) -> float | str:
        if self.grace_seconds is not None:
            return self.grace_seconds
        env = {**os.environ, **self.env, **self.worker_env}
        return env.get(GRACE_VARIABLE) or DEFAULT_GRACE_SECONDS

    @property
    def in_lab(self) -> bool:
        return bool(Link.of(self).texts) or self.lab_hosts is not None

    @property
    def server_count(self) -> int:
        if self.backend != "kvstore":
            return 0
        return 1 if self.servers is None else self.servers


def _check_cluster(cluster: Cluster, workers: int) -> None:
    if cluster.min_workers is not None and not 1 <= cluster.min_workers <= workers:
        raise UsageError(
            f"--min-workers must be from 1 to -n, {workers}, not {cluster.min_workers}."
        )
    if cluster.nodes and workers < len(cluster.hosts):
        raise UsageError(
            f"-n counts the workers of all nodes, so {len(cluster.hosts)} nodes need "
            f"{len(cluster.hosts)} or more, not {workers}."
        )


def _check_command(command: Sequence[str]) -> None:
    if isinstance(command, str) or not all(isinstance(w, str | os.PathLike) for w in command):
        raise UsageError(
            f"The command must be a list of strings, like ['python', 'train.py'], not {command!r}."
        )
    if not command:
        raise UsageError("There is no command to run. Give one, such as: python train.py")


def check_processes(name: str, count: int) -> None:
    _check_count(name, count)
    if count > MOST_PROCESSES:
        raise UsageError(f"A job can have {MOST_PROCESSES:,} {name} at most, not {count:,}.")


def _check_count(name: str, count: int, least: int = 1) -> None:
    if not isinstance(count, int) or count < least:
        raise UsageError(
            f"The number of {name} must be a whole number, {least} or more, not {count!r}."
        )


def _check_grace(seconds: float | str) -> None:
    with suppress(TypeError, ValueError):
        if 0 <= float(seconds) < math.inf:
            return
    raise UsageError(
        f"The grace period (--grace, or {GRACE_VARIABLE}) must be 0 or more seconds, "
        f"not {seconds!r}."
    )


def _check_lab_hosts(lab_hosts: Sequence[int], workers: int) -> None:
    if not isinstance(lab_hosts, tuple | list):
        raise UsageError(f"lab_hosts lists each host's workers, like (2, 1), not {lab_hosts!r}.")
    for count in lab_hosts:
        _check_count("workers on a lab host", count)
    if sum(lab_hosts) != workers:
        raise UsageError(f"lab_hosts must add up to the {workers} workers, unlike {lab_hosts!r}.")


def _check_variables(variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        if not isinstance(name, str) or not name or "=" in name:
            raise UsageError(f"{name!r} cannot be the name of an environment variable.")
        if not isinstance(value, str):
            raise UsageError(
                f"The environment variable {name} must be a string: pass {str(value)!r}."
            )
