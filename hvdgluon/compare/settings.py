"""What a comparison trains, and the runs that train it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any, Literal

from hvdgluon.errors import UsageError, require_at_least
from hvdgluon.units import format_bandwidth

# Rounding differences grow over a long run, so weights are compared early.
CHECKED_STEPS = 10
_CURVE_POINTS, _LEAST_STEPS_A_POINT = 6, 18

COMPRESSIONS = ("fp16", "powersgd", "2bit")
INDEPENDENT_MODES = ("async", "easgd", "redis")
MODES = ("sync", "server-update", *COMPRESSIONS, *INDEPENDENT_MODES)
_SEVERAL_MODES = {
    "compression": ("fp16", "powersgd"),
    "all": tuple(mode for mode in MODES if mode != "2bit"),  # its threshold needs tuning
    **dict.fromkeys(("server", "server-side", "server-side-update"), ("server-update",)),
}


@dataclass(frozen=True)
class Training:
    """What all runs share.

    The optimizer is SGD with momentum. Adam divides by the gradient's size, which magnifies the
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
        if not 1 <= self.straggler <= 1000:
            raise UsageError(
                "--straggler is how many times slower one worker is, from 1 to 1000, "
                f"not {self.straggler:g}."
            )


@dataclass(frozen=True)
class Run:
    """`bandwidth`, in bits a second, puts the run in the network lab."""

    name: str
    backend: Literal["local", "horovod", "kvstore", "redis"]
    stock: bool
    workers: int
    servers: int
    shared_memory: bool = False
    mode: str = "sync"
    bandwidth: float | None = None

    @property
    def kind(self) -> str:
        """The name without the numbers of workers and servers, and without the link."""
        return self.name.partition(" ")[0]

    @property
    def is_synchronous(self) -> bool:
        return self.mode not in INDEPENDENT_MODES

    @property
    def is_exact(self) -> bool:
        """Whether it should take the reference's steps."""
        return self.mode in ("sync", "server-update")

    @property
    def setting(self) -> tuple[Any, ...]:
        """Equal for two runs that measure the same thing, whatever they are called."""
        return tuple(getattr(self, field.name) for field in fields(Run)[1:])


REFERENCE = Run("reference", "local", stock=True, workers=1, servers=0)


def warm_up_steps(steps: int) -> int:
    """The first steps build graphs and connections, so they are not timed."""
    return min(CHECKED_STEPS, steps // 2)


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
    bandwidths: Sequence[float | None] = (None,),
    modes: Sequence[str] = ("sync",),
    *,
    stock: bool = True,
) -> list[Run]:
    """The runs to set beside the reference. A name ends in the values that vary."""
    workers, servers = sorted(set(workers)), sorted(set(servers))
    bandwidths = list(dict.fromkeys(bandwidths))
    runs = []
    for bandwidth, count, mode in product(bandwidths, workers, modes):
        for kind in _kinds(mode, count, one_host=bandwidth is None):
            on_kvstore = kind.backend == "kvstore"
            for server_count in servers if on_kvstore else [kind.servers]:
                words = [kind.name]
                words += [f"w{count}"] * (len(workers) > 1)
                words += [f"s{server_count}"] * (on_kvstore and len(servers) > 1)
                if len(bandwidths) > 1 and bandwidth:
                    words.append(format_bandwidth(bandwidth))
                name = " ".join(words)
                runs.append(replace(kind, name=name, servers=server_count, bandwidth=bandwidth))
    return [run for run in runs if stock or not run.stock]


def _kinds(mode: str, workers: int, one_host: bool) -> Iterator[Run]:
    if mode == "sync":
        yield Run("stock-horovod", "horovod", True, workers, 0)
        yield Run("stock-kvstore", "kvstore", True, workers, 1)
        yield Run("hvdgluon-horovod", "horovod", False, workers, 0)
        yield Run("hvdgluon-kvstore", "kvstore", False, workers, 1)
        if one_host:
            yield Run("hvdgluon-shared", "horovod", False, workers, 0, shared_memory=True)
    elif mode in COMPRESSIONS:
        yield Run(f"hvdgluon-horovod-{mode}", "horovod", False, workers, 0, mode=mode)
        yield Run(f"hvdgluon-kvstore-{mode}", "kvstore", False, workers, 1, mode=mode)
    else:
        backend: Any = "redis" if mode == "redis" else "kvstore"
        yield Run(f"hvdgluon-{mode}", backend, False, workers, 1, mode=mode)
