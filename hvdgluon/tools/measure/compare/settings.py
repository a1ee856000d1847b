"""What a comparison trains, and the runs that train it."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

from hvdgluon.errors import UsageError, require_at_least
from hvdgluon.launch.cluster import Cluster
from hvdgluon.launch.lab.link import Link
from hvdgluon.launch.spec import check_processes
from hvdgluon.tools.measure.contenders import (
    COMPRESSIONS,
    CONTENDERS,
    INDEPENDENT_MODES,
    Contender,
    with_sync_batch_norm,
)
from hvdgluon.tools.measure.script.protocol import MOST_STEPS

# Rounding differences grow over a long run, so weights are compared early.
CHECKED_STEPS = 10
_CURVE_POINTS, _LEAST_STEPS_A_POINT = 6, 18
_NO_LINK = Link()

MODES = ("sync", "server-update", *COMPRESSIONS, *INDEPENDENT_MODES)
_SEVERAL_MODES = {
    "compression": ("fp16", "powersgd"),
    "all": tuple(mode for mode in MODES if mode != "2bit"),  # its threshold needs tuning
    **dict.fromkeys(("server", "server-side", "server-side-update"), ("server-update",)),
}


@dataclass(frozen=True)
class Training:
    """What all runs share.

    The optimizer is SGD. Adam divides by the gradient's size, which magnifies the
    rounding in a gradient near zero, and that would hide real differences between trainers.
    `straggler` is how many times slower the last of several workers computes.
    """

    model: str
    data: str
    epochs: int
    batch_size: int
    learning_rate: float
    seed: int
    momentum: float = 0.9
    straggler: float = 1

    def __post_init__(self) -> None:
        require_at_least("--epochs", self.epochs, 1)
        require_at_least("--batch-size", self.batch_size, 1)
        if not 0 < self.learning_rate < math.inf:
            raise UsageError(f"--lr must be a positive number, not {self.learning_rate}.")
        if not 0 <= self.seed < 2**31:
            raise UsageError(f"--seed must be from 0 to {2**31 - 1}, not {self.seed}.")
        _check_straggler(self.straggler)

    @property
    def title(self) -> str:
        return f"{self.model} on {self.data}"


@dataclass(frozen=True)
class Script:
    """A user's script in place of a `Training`.

    `samples` is one worker's count for an update, and `batch_size` that of all workers. The fields
    from `written_for` on are what watching the script has shown.
    """

    command: list[str]
    steps: int = 30
    warm_up: int = 5
    samples: int | None = None
    batch_size: int | None = None
    straggler: float = 1
    written_for: str | None = None
    device: str | None = None
    counting: str | None = None
    mode: str = "sync"

    def __post_init__(self) -> None:
        for option, steps in (("--steps", self.steps), ("--warm-up", self.warm_up)):
            if not 1 <= steps <= MOST_STEPS:
                raise UsageError(f"{option} must be from 1 to {MOST_STEPS:,}, not {steps}.")
        for option, count in (("--samples", self.samples), ("--batch-size", self.batch_size)):
            if count is not None:
                require_at_least(option, count, 1)
        if self.samples and self.batch_size:
            raise UsageError("Give --samples (of one worker) or --batch-size (of all), not both.")
        _check_straggler(self.straggler)

    @property
    def title(self) -> str:
        return shlex.join(self.command)


def _check_straggler(slowdown: float) -> None:
    if not 1 <= slowdown <= 1000:
        raise UsageError(
            f"--straggler is how many times slower one worker is, from 1 to 1000, not {slowdown:g}."
        )


def evaluated_steps(epochs: int, epoch_steps: int) -> list[int]:
    """The end of each epoch, and points within them where a few long epochs would draw no curve."""
    parts = max(1, min(_CURVE_POINTS // epochs, epoch_steps // _LEAST_STEPS_A_POINT))
    return [part * epoch_steps // parts for part in range(1, epochs * parts + 1)]


def parse_modes(names: Sequence[str]) -> list[str]:
    modes: list[str] = []
    for name in names:
        spelled = "-".join(name.lower().replace("_", " ").split())
        if spelled not in (*MODES, *_SEVERAL_MODES):
            raise UsageError(
                f"There is no mode {name!r}. Choose from: {', '.join(MODES)}, compression, all."
            )
        modes += _SEVERAL_MODES.get(spelled, [spelled])
    return list(dict.fromkeys(modes))


def plan_runs(
    workers: Sequence[int],
    servers: Sequence[int],
    links: Sequence[Link] = (_NO_LINK,),
    modes: Sequence[str] = ("sync",),
    *,
    stock: bool = True,
    cluster: Cluster | None = None,
    sync_batch_norm: bool = False,
) -> list[Contender]:
    """The runs to set beside the reference. A name ends in the values that vary."""
    workers, servers = sorted(set(workers)), sorted(set(servers))
    check_processes("workers", workers[-1])
    check_processes("servers", servers[-1])
    runs = []
    for link, count, mode in product(links, workers, modes):
        hosts = count if link.texts else 1
        if cluster is not None:
            hosts = len(set(cluster.host_of_each_worker(count)))
        share_a_host = hosts < count or not (cluster or link.texts)
        for family in _families(mode, share_a_host, hosts):
            on_kvstore = family.backend == "kvstore"
            for server_count in servers if on_kvstore else [family.servers]:
                words = [family.name]
                words += [f"w{count}"] * (len(workers) > 1)
                words += [f"s{server_count}"] * (on_kvstore and len(servers) > 1)
                words += _words_that_vary(link, links)
                run = replace(family, name=" ".join(words), workers=count, servers=server_count)
                runs.append(replace(run, **vars(link)))
                if sync_batch_norm and count > 1 and run.is_synchronous and not run.stock:
                    runs.append(with_sync_batch_norm(runs[-1]))
    if sync_batch_norm and not any(run.sync_batch_norm for run in runs):
        raise UsageError("--sync-batch-norm needs two or more --workers, and a synchronous mode.")
    return [run for run in runs if stock or not run.stock]


def _words_that_vary(link: Link, links: Sequence[Link]) -> list[str]:
    return [
        "j" * (name == "jitter") + text
        for name, text in link.texts.items()
        if any(other.texts.get(name) != text for other in links)
    ]


def _families(mode: str, share_a_host: bool, hosts: int) -> list[Contender]:
    """On one host, shared memory leaves the engine nothing to carry, so one engine will do."""
    shared = ["hvdgluon-shared", "hvdgluon-kvstore-shared"][: min(hosts, 2) * share_a_host]
    found = (c for c in CONTENDERS.values() if c.mode == mode)
    return [
        contender for contender in found if not contender.shared_memory or contender.name in shared
    ]
