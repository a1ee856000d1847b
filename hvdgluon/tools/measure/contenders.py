"""The settings that can be measured, and the job that each runs as."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from hvdgluon.launch import JobSpec
from hvdgluon.launch.cluster import Cluster
from hvdgluon.launch.lab.link import Link

COMPRESSIONS = ("fp16", "powersgd", "2bit")
INDEPENDENT_MODES = ("async", "easgd", "redis")
ELASTIC_PERIOD = 4
SYNC_BN_SUFFIX = "-syncbn"
REDIS_URL_VARIABLE = "HVDGLUON_REDIS_URL_FILE"


@dataclass(frozen=True)
class Contender:
    """`stock` means that the trainer is not hvdgluon's. It also has the fields of a `Link`."""

    name: str
    backend: Literal["local", "horovod", "kvstore", "redis"]
    stock: bool
    workers: int = 1
    servers: int = 0
    shared_memory: bool = False
    mode: str = "sync"
    bandwidth: float | None = None
    sync_batch_norm: bool = False
    latency: float = 0
    jitter: float = 0
    loss: float = 0

    @property
    def family(self) -> str:
        """The name without the numbers of workers and servers, and without the link."""
        return self.name.partition(" ")[0]

    @property
    def link(self) -> Link:
        return Link.of(self)

    @property
    def is_synchronous(self) -> bool:
        return self.mode not in INDEPENDENT_MODES

    @property
    def is_exact(self) -> bool:
        """Whether it should take the reference's steps."""
        return self.mode in ("sync", "server-update")

    @property
    def has_stock_servers(self) -> bool:
        return self.stock and self.backend == "kvstore"

    @property
    def setting(self) -> tuple[Any, ...]:
        """Equal for two that measure the same thing, whatever they are called."""
        return tuple(getattr(self, field.name) for field in fields(Contender)[1:])


def with_sync_batch_norm(contender: Contender) -> Contender:
    name = contender.name.replace(contender.family, f"{contender.family}{SYNC_BN_SUFFIX}", 1)
    return replace(contender, name=name, sync_batch_norm=True)


def _by_name(contenders: Iterable[Contender]) -> dict[str, Contender]:
    return {contender.name: contender for contender in contenders}


def _ours(name: str, backend: Any, **setting: Any) -> Contender:
    return Contender(
        f"hvdgluon-{name}", backend, False, servers=int(backend != "horovod"), **setting
    )


REFERENCE = Contender("reference", "local", stock=True)
CONTENDERS = _by_name(
    [
        # The floor exchanges nothing. It is a Horovod job only to get the same cores and threads.
        Contender("floor", "horovod", True, mode="floor"),
        Contender("stock-horovod", "horovod", True),
        Contender("stock-horovod-grouped", "horovod", True, mode="grouped"),
        Contender("stock-kvstore", "kvstore", True, servers=1),
        Contender("stock-kvstore-on-workers", "kvstore", True, servers=1, mode="worker-update"),
        _ours("horovod", "horovod"),
        _ours("kvstore", "kvstore"),
        _ours("shared", "horovod", shared_memory=True),
        _ours("kvstore-shared", "kvstore", shared_memory=True),
        _ours("server-update", "kvstore", mode="server-update"),
        *(
            _ours(f"{backend}-{mode}", backend, mode=mode)
            for mode in COMPRESSIONS
            for backend in ("horovod", "kvstore")
        ),
        _ours("async", "kvstore", mode="async"),
        _ours("easgd", "kvstore", mode="easgd"),
        _ours("redis", "redis", mode="redis"),
    ]
)


def own_module(name: str, cluster: Cluster | None = None) -> list[str]:
    """The command that runs a module of this package."""
    python = cluster.python if cluster and cluster.python else sys.executable
    return [python, "-m", f"{__package__}.{name}"]


def job_of(
    contender: Contender,
    command: Sequence[str],
    folder: Path,
    env: Mapping[str, str],
    cluster: Cluster | None = None,
) -> JobSpec:
    """`folder` is the job's own, and is deleted after it."""
    # The engines are what is compared, so their rows must go through them.
    env = {**env, "HVDGLUON_SHARED_MEMORY": str(int(contender.shared_memory))}
    redis = contender.backend == "redis"
    return JobSpec(
        command,
        contender.workers,
        backend="kvstore" if contender.backend == "redis" else contender.backend,
        servers=contender.servers or None,
        stock_servers=contender.has_stock_servers,
        server_command=own_module("redis_host") if redis else None,
        **vars(contender.link),
        cluster=cluster,
        env=env | ({REDIS_URL_VARIABLE: str(folder / "redis-url")} if redis else {}),
        # Redis's own folder then goes with this one, even if its host is killed.
        server_env={"TMPDIR": str(folder)} if redis else {},
    )
