"""The cost model: one synchronous step, on hosts that have one worker each."""

import math
from dataclasses import dataclass
from typing import Literal

Architecture = Literal["allreduce", "dedicated", "colocated"]

BYTES_PER_WEIGHT = 4
TCP_EFFICIENCY = 1448 / 1514  # the payload of a full Ethernet frame
MOST_WORKERS = 1024
_LEAST_GAIN = 1.25  # of doubling the workers, below which scaling has stopped


@dataclass(frozen=True)
class Engines:
    """How well the engines use a link. `hvdgluon plan --from` fits these to measured runs."""

    allreduce_efficiency: float = TCP_EFFICIENCY
    server_efficiency: float = TCP_EFFICIENCY
    server_overlap: float = 0.8
    """The share of a worker link's time that passes while the servers are busy too."""


@dataclass(frozen=True)
class Problem:
    """`step_seconds` is one worker's step alone. Links are in bytes a second, each way."""

    parameters: int
    step_seconds: float
    link: float
    batch_size: float = 32
    fabric: float | None = None
    latency: float = 50e-6
    sum_rate: float = 2e9
    """Values that one server adds in a second."""
    update_rate: float = 500e6
    """Weights that one server's optimizer updates in a second."""
    engines: Engines = Engines()

    @property
    def model_bytes(self) -> int:
        return self.parameters * BYTES_PER_WEIGHT


@dataclass(frozen=True)
class Prediction:
    """`seconds` has the time that each possible bottleneck needs in a step. Some overlap."""

    architecture: Architecture
    workers: int
    servers: int
    step_seconds: float
    samples_per_second: float
    efficiency: float
    bottleneck: str
    seconds: dict[str, float]


def predict(
    problem: Problem, architecture: Architecture, workers: int, servers: int = 0
) -> Prediction:
    """`servers` counts only for dedicated ones. Colocated, each worker's host has one."""
    servers = {"allreduce": 0, "dedicated": servers, "colocated": workers}[architecture]
    size, engines = problem.model_bytes, problem.engines
    if architecture == "dedicated":
        worker_bytes, server_bytes = float(size), workers * size / servers
        fabric_bytes, hops = 2.0 * workers * size, 2
    else:  # a host keeps one part in `workers`, and sends the others out twice
        worker_bytes, server_bytes = 2 * (workers - 1) / workers * size, 0
        fabric_bytes = workers * worker_bytes
        hops = 2 * (workers - 1) if architecture == "allreduce" else 2 * (workers > 1)
    efficiency = engines.server_efficiency if servers else engines.allreduce_efficiency
    share = problem.parameters / servers if servers else 0
    # In this order, so that a tie does not blame what adding servers would cure.
    overlapping = {
        "worker link": worker_bytes / (problem.link * efficiency),
        "server link": server_bytes / (problem.link * efficiency),
        "server update": workers * share / problem.sum_rate + share / problem.update_rate,
        "fabric": fabric_bytes / (problem.fabric * efficiency) if problem.fabric else 0,
    }
    exchange = max(overlapping.values())
    if servers:
        exchange += (1 - engines.server_overlap) * overlapping["worker link"]
    seconds = {"compute": problem.step_seconds, **overlapping, "latency": hops * problem.latency}
    step = problem.step_seconds + exchange + seconds["latency"]
    return Prediction(
        architecture,
        workers,
        servers,
        step_seconds=step,
        samples_per_second=workers * problem.batch_size / step,
        efficiency=problem.step_seconds / step,
        bottleneck=max(seconds, key=lambda name: float(f"{seconds[name]:.9g}")),
        seconds=seconds,
    )


def worker_traffic(problem: Problem) -> float:
    """Bytes a second, each way, of a worker that exchanges the model once a `step_seconds`."""
    return problem.model_bytes / problem.step_seconds


def servers_needed(problem: Problem, workers: int) -> int:
    """The fewest dedicated servers whose links, at their full rate, keep up with that."""
    links = workers * worker_traffic(problem) / problem.link
    return math.ceil(float(f"{links:.12g}"))  # 40.00000000000001 is 40


def scaling_stops_at(problem: Problem, architecture: Architecture, servers: int = 0) -> int | None:
    """The workers from which no doubling gains a quarter. None if it does at `MOST_WORKERS`."""

    def speed(workers: int) -> float:
        return predict(problem, architecture, workers, servers).samples_per_second

    for workers in range(MOST_WORKERS, 0, -1):
        if speed(2 * workers) >= _LEAST_GAIN * speed(workers):
            return None if workers == MOST_WORKERS else workers + 1
    return 1
