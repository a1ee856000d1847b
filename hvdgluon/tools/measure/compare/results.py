"""A comparison's results, and `results.json`."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from hvdgluon.errors import UsageError
from hvdgluon.tools.measure.check.outcome import Outcome
from hvdgluon.tools.measure.compare.settings import Script, Training
from hvdgluon.tools.measure.contenders import Contender
from hvdgluon.tools.outputs import write_json

FORMAT = 2
RESULTS_FILE = "results.json"
REPORT_FILE = "report.html"

# The limits are far above any figure, and products of a few such stay finite.
Figure = Annotated[float, msgspec.Meta(ge=0, le=1e100)]
Speed = Annotated[float, msgspec.Meta(gt=0, le=1e100)]
Count = Annotated[int, msgspec.Meta(ge=0, le=10**18)]
Age = Annotated[str, msgspec.Meta(pattern="^[0-9]{1,6}$")]


@dataclass(frozen=True)
class EpochResult:
    """`samples` and `elapsed_seconds` count from the start of training."""

    epoch: Count
    samples: Count
    elapsed_seconds: Figure
    loss: Figure | None
    accuracy: Figure


@dataclass(frozen=True)
class RunResult(Contender):
    threads: Count | None = None
    samples_per_step: Figure | None = None
    step_ms: Figure | None = None
    samples_per_second: Figure | None = None
    samples_per_second_range: (
        Annotated[list[Figure], msgspec.Meta(min_length=2, max_length=2)] | None
    ) = None
    turns: list[Speed] = field(default_factory=list)
    disturbed_turns: list[Speed] = field(default_factory=list)
    timing: Literal["turns", "overlapped", "blocking"] = "turns"
    """The other two are of format 1: one stretch of steps, which overlapped or each finished."""
    accuracy: Figure | None = None
    max_weight_error: Figure | None = None
    path: str | None = None
    compute_ms: Figure | None = None
    time_ms: dict[str, Figure] = field(default_factory=dict)
    bytes_sent: Figure | None = None
    bytes_received: Figure | None = None
    server_bytes: list[Figure] = field(default_factory=list)
    staleness: dict[Age, Annotated[int, msgspec.Meta(gt=0)]] = field(default_factory=dict)
    error: str | None = None
    history: list[EpochResult] = field(default_factory=list)


@dataclass
class Results:
    """It has either a `training` or a `script`."""

    training: Training | None
    parameters: Count
    cores: Count
    threads_per_rank: Count
    checked_steps: Count
    sparse_bytes: Count = 0
    """Of the tables that have sparse gradients. Their weights are among the `parameters`."""
    touched_bytes: Count = 0
    """Of the rows of those tables that one sample touches, on average."""
    fingerprint: str | None = None
    unfinished: Count = 0
    notes: list[str] = field(default_factory=list)
    runs: list[RunResult] = field(default_factory=list)
    script: Script | None = None
    check: Outcome | None = None
    hosts: list[str] = field(default_factory=list)
    host_options: list[str] = field(default_factory=list)
    """Those by which the command reached them."""

    def __post_init__(self) -> None:
        if (self.training is None) == (self.script is None):
            raise ValueError("it needs either training or script")

    @property
    def workload(self) -> Training | Script:
        workload = self.training or self.script
        assert workload is not None
        return workload

    def global_batch(self, run: RunResult) -> float:
        return run.samples_per_step or self.workload.batch_size or 1

    def outnumber_cores(self, processes: int) -> bool:
        """False on a cluster, whose cores are not known."""
        return not self.hosts and processes > self.cores


def write_results(results: Results, path: Path) -> None:
    write_json({"format": FORMAT, **asdict(results)}, path, option="--out")


def read_results(path: Path) -> Results:
    try:
        document = json.loads(path.read_bytes())
        version = document["format"]
        if version in (1, FORMAT):
            results = msgspec.convert(document, Results)
            return _from_format_1(results) if version == 1 else results
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        RecursionError,
        msgspec.MsgspecError,
    ) as error:
        raise UsageError(
            f"Cannot read {path} ({type(error).__name__}: {error}). "
            "Give a results.json that hvdgluon compare wrote."
        ) from error
    raise UsageError(f"{path} has format {version}, but this hvdgluon reads {FORMAT}. Upgrade it.")


def _from_format_1(results: Results) -> Results:
    """It does not tell whether a run's steps overlapped, but its parts show that."""
    alone = next((run for run in results.runs if run.backend == "local" and run.step_ms), None)

    def blocked(run: RunResult) -> bool:
        if results.script is None:  # the built-in loop that waited for each step timed no data
            return "data" not in run.time_ms
        # If steps overlap, the link's time is either taken for compute, or counted on top of it
        # and leaves too little for it. Otherwise the compute is the reference's.
        least = 0.0
        if alone:
            scale = results.global_batch(run) / (run.workers or 1) / results.global_batch(alone)
            own = (alone.step_ms or 0) - sum(alone.time_ms.get(n, 0) for n in ("data", "update"))
            least = scale * max(own, alone.compute_ms or 0) / 2
        exchanging = run.time_ms.get("wait", 0) + run.time_ms.get("communicate", 0)
        return least <= (run.compute_ms or 0) < exchanging

    runs = [replace(r, timing="blocking" if blocked(r) else "overlapped") for r in results.runs]
    return replace(results, runs=runs)
