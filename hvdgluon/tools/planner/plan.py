"""Everything that `hvdgluon plan` says about one cluster."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, get_args

from hvdgluon.tools.planner import model
from hvdgluon.tools.planner.model import MOST_WORKERS, Architecture, Prediction, Problem, predict
from hvdgluon.tools.planner.prices import Cost, GpuVerdict, Prices, judge_gpu_servers, rank_by_cost

FORMAT = 2
_CURVE = sorted({round(MOST_WORKERS ** (step / 40)) for step in range(41)})


@dataclass(frozen=True)
class Option:
    """An architecture at the planned size, and at others with the same dedicated servers."""

    prediction: Prediction
    scaling_stops_at: int | None
    curve: dict[int, float]

    @property
    def label(self) -> str:
        return label_of(self.prediction.architecture, self.prediction.servers)


@dataclass(frozen=True)
class Plan:
    problem: Problem
    workers: int
    servers_needed: int
    options: list[Option]
    costs: list[Cost]
    gpu_servers: GpuVerdict
    notes: list[str]

    @property
    def worker_traffic(self) -> float:
        return model.worker_traffic(self.problem, self.workers)

    @property
    def fabric_traffic(self) -> float:
        return 2 * self.workers * self.worker_traffic

    def as_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "parameters": self.problem.parameters,
            "model_bytes": self.problem.model_bytes,
            "workers": self.workers,
            "servers_needed": self.servers_needed,
            "worker_bytes_per_second": self.worker_traffic,
            "fabric_bytes_per_second": self.fabric_traffic,
            "inputs": asdict(self.problem),
            "predictions": [
                asdict(option.prediction)
                | {"scaling_stops_at": option.scaling_stops_at, "curve": list(option.curve.items())}
                for option in self.options
            ],
            "costs": list(map(asdict, self.costs)),
            "gpu_servers": asdict(self.gpu_servers),
            "notes": self.notes,
        }


def label_of(architecture: str, servers: int) -> str:
    if architecture == "dedicated":
        return f"{servers:,} dedicated server{'s' * (servers > 1)}"
    return "servers beside workers" if architecture == "colocated" else architecture


def make_plan(
    problem: Problem,
    workers: int,
    servers: int | None = None,
    prices: Prices | None = None,
    notes: Sequence[str] = (),
) -> Plan:
    needed, notes = model.servers_needed(problem, workers), list(notes)
    if needed > workers:
        notes.append(
            "A worker's own link cannot carry the model once a step time, so only a slow update "
            "gains from more servers than workers. Compress, accumulate gradients, or get faster "
            "links."
        )
    servers = servers or min(needed, workers)
    options = [
        Option(
            predict(problem, kind, workers, servers),
            model.scaling_stops_at(problem, kind, servers),
            {n: predict(problem, kind, n, servers).samples_per_second for n in _CURVE},
        )
        for kind in get_args(Architecture)
    ]
    if workers > 1 and all(option.prediction.efficiency * workers < 1 for option in options):
        notes.append("One worker alone is faster than any of these.")
    if limited := [option.label for option in options if option.prediction.cores_are_the_limit]:
        notes.append(
            f"The {problem.cores} shared cores are the limit for {', '.join(limited)}, so a step "
            "will take longer there than predicted."
        )
    costs = rank_by_cost(problem, workers, prices, also=[servers]) if prices else []
    gpu = judge_gpu_servers(problem, workers, prices)
    return Plan(problem, workers, needed, options, costs, gpu, notes)
