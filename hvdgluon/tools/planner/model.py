"""The cost model: one synchronous step, on hosts that have one worker each."""

import math
from dataclasses import dataclass
from typing import Literal

from hvdgluon.tools.planner.tables import BYTES_PER_WEIGHT, Tables

Architecture = Literal["allreduce", "dedicated", "colocated"]

FORWARD_SHARE = 1 / 3  # of the compute: backward does two products for each of forward's
TCP_EFFICIENCY = 1448 / 1514  # the payload of a full Ethernet frame
MOST_WORKERS = 1024
_SHORT_SECONDS = 0.005  # a trainer queues its steps whenever an empty sum is quicker
_BYTES_OF_A_CORE = 170e6  # a second, from one engine through the lab to another
_BUSY = 1 / 3  # of the cores' time. The work comes in bursts, so more already delays a step.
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
    """`step_seconds` is one worker's compute alone. Links are in bytes a second, each way."""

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
    data_seconds: float = 0
    """The time to load one worker's batch."""
    largest_layer: float = 1 / 8
    """Its share of the dense weights, and of the compute."""
    update_on_servers: bool = False
    tables: Tables | None = None
    cores: int | None = None
    """Those that all hosts share, as in the network lab."""

    @property
    def model_bytes(self) -> int:
        return self.parameters * BYTES_PER_WEIGHT

    @property
    def dense_parameters(self) -> int:
        return self.parameters - (self.tables.parameters if self.tables else 0)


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
    exchange_seconds: float
    """Of the links, the fabric and the servers together, without the latency."""
    blocks: bool
    round_trips: int
    cores_are_the_limit: bool
    """Then the step takes longer than predicted."""


def predict(
    problem: Problem, architecture: Architecture, workers: int, servers: int = 0
) -> Prediction:
    """`servers` counts only for dedicated ones. Colocated, each worker's host has one."""
    servers = {"allreduce": 0, "dedicated": servers, "colocated": workers}[architecture]
    size, engines = _bytes_exchanged(problem, workers, has_servers=servers > 0), problem.engines
    if architecture == "dedicated":
        worker_bytes, server_bytes = size, workers * size / servers
        fabric_bytes = 2.0 * workers * size
    else:  # a host keeps one part in `workers`, and sends the others out twice
        worker_bytes, server_bytes = 2 * (workers - 1) / workers * size, 0
        fabric_bytes = workers * worker_bytes
    updated: float = problem.dense_parameters
    if problem.tables:
        updated += problem.tables.weights_touched_by(workers)
    efficiency = engines.server_efficiency if servers else engines.allreduce_efficiency
    summed = workers * size / BYTES_PER_WEIGHT
    server_work = summed / problem.sum_rate + updated / problem.update_rate
    # In this order, so that a tie does not blame what adding servers would cure.
    overlapping = {
        "worker link": worker_bytes / (problem.link * efficiency),
        "server link": server_bytes / (problem.link * efficiency),
        "server update": server_work / servers if servers else 0,
        "fabric": fabric_bytes / (problem.fabric * efficiency) if problem.fabric else 0,
    }
    exchange = max(overlapping.values())
    if servers:
        exchange += (1 - engines.server_overlap) * overlapping["worker link"]
    trips = round_trips(architecture, workers, has_tables=problem.tables is not None)
    opening, closing = (2 * count * problem.latency for count in trips)
    if servers and closing:  # TCP spreads a burst over half a round trip
        closing += problem.latency
    blocks = problem.data_seconds + problem.step_seconds < opening and opening > _SHORT_SECONDS
    seconds = {
        "compute": problem.step_seconds,
        **overlapping,
        "latency": closing if blocks else opening + closing,
        "data loading": problem.data_seconds,
    }
    on_servers = problem.update_on_servers and servers > 0
    step = problem.data_seconds + problem.step_seconds + exchange + closing
    if not blocks:
        step = _queued_seconds(problem, exchange, opening, closing, on_servers=on_servers)
    on_cores = workers * problem.step_seconds + fabric_bytes / _BYTES_OF_A_CORE
    return Prediction(
        architecture,
        workers,
        servers,
        step_seconds=step,
        samples_per_second=workers * problem.batch_size / step,
        efficiency=seconds_alone(problem) / step,
        bottleneck=max(seconds, key=lambda name: float(f"{seconds[name]:.9g}")),
        seconds=seconds,
        exchange_seconds=exchange,
        blocks=blocks,
        round_trips=trips[1] if blocks else sum(trips),
        cores_are_the_limit=bool(problem.cores and on_cores > _BUSY * problem.cores * step),
    )


def round_trips(architecture: Architecture, workers: int, *, has_tables: bool) -> tuple[int, int]:
    """Those of a step's opening sum, in which the ranks agree, and those of its gradients.

    A sum on the servers is one round trip, and sums in flight share it. Horovod makes one pass
    round its ring at a time, each of `workers - 1` round trips. A sum waits for the pass that is
    under way, is announced in the next, and travels in a third.
    """
    if workers == 1 and architecture != "dedicated":
        return 0, 0
    trips = 3 * (workers - 1) if architecture == "allreduce" else 1
    return trips, trips * (1 + 2 * has_tables)  # the rows take two more sums


def _queued_seconds(
    problem: Problem, exchange: float, opening: float, closing: float, *, on_servers: bool
) -> float:
    """`opening` and `closing` are the seconds of the step's round trips."""
    compute, share = problem.step_seconds, problem.largest_layer
    # Compute and the exchange are a pipeline of layers. If the exchange is the slower, it idles
    # during the last layer's backward and forward, and while the ranks agree. If compute is, it
    # waits for the first layer's sum. Servers that update return all weights before forward.
    idle = compute * (FORWARD_SHARE + (1 - FORWARD_SHARE) * share if on_servers else share)
    pipeline = closing + max(compute + share * exchange, exchange + max(idle, opening))
    # The script waits for the loss before it loads, so loading overlaps everything but forward.
    return max(pipeline, problem.data_seconds + FORWARD_SHARE * compute)


def _bytes_exchanged(problem: Problem, workers: int, *, has_servers: bool) -> float:
    """The size of what one worker has summed in a step."""
    rows = problem.tables.bytes_exchanged(workers, has_servers=has_servers) if problem.tables else 0
    return float(BYTES_PER_WEIGHT * problem.dense_parameters + rows)


def seconds_alone(problem: Problem) -> float:
    """The step of a worker that loads its data and exchanges nothing."""
    return _queued_seconds(problem, 0, 0, 0, on_servers=False)


def worker_traffic(problem: Problem, workers: int) -> float:
    """Bytes a second, each way, between the servers and a worker that keeps its pace alone."""
    return _bytes_exchanged(problem, workers, has_servers=True) / seconds_alone(problem)


def servers_needed(problem: Problem, workers: int) -> int:
    """The fewest dedicated servers whose links, at their full rate, keep up with that."""
    links = workers * worker_traffic(problem, workers) / problem.link
    return math.ceil(float(f"{links:.12g}"))  # 40.00000000000001 is 40


def scaling_stops_at(problem: Problem, architecture: Architecture, servers: int = 0) -> int | None:
    """The workers from which no doubling gains a quarter. None if it does at `MOST_WORKERS`."""

    def speed(workers: int) -> float:
        return predict(problem, architecture, workers, servers).samples_per_second

    for workers in range(MOST_WORKERS, 0, -1):
        if speed(2 * workers) >= _LEAST_GAIN * speed(workers):
            return None if workers == MOST_WORKERS else workers + 1
    return 1
