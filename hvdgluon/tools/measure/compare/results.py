"""A comparison's results, and `results.json`."""

import json
import math
from dataclasses import asdict, dataclass, field, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from hvdgluon.errors import UsageError
from hvdgluon.storage.atomic import replacing
from hvdgluon.tools.measure.check.outcome import Outcome
from hvdgluon.tools.measure.compare.settings import Script, Training
from hvdgluon.tools.measure.contenders import Contender

FORMAT = 2
RESULTS_FILE = "results.json"
REPORT_FILE = "report.html"
_LARGEST = 1e100  # far above any figure, and products of a few such stay finite


@dataclass(frozen=True)
class EpochResult:
    """`samples` and `elapsed_seconds` count from the start of training."""

    epoch: int
    samples: int
    elapsed_seconds: float
    loss: float | None
    accuracy: float


@dataclass(frozen=True)
class RunResult(Contender):
    threads: int | None = None
    samples_per_step: float | None = None
    step_ms: float | None = None
    samples_per_second: float | None = None
    samples_per_second_range: list[float] | None = None
    accuracy: float | None = None
    max_weight_error: float | None = None
    path: str | None = None
    compute_ms: float | None = None
    time_ms: dict[str, float] = field(default_factory=dict)
    bytes_sent: float | None = None
    bytes_received: float | None = None
    server_bytes: list[float] = field(default_factory=list)
    staleness: dict[str, int] = field(default_factory=dict)
    error: str | None = None
    history: list[EpochResult] = field(default_factory=list)


@dataclass
class Results:
    """It has either a `training` or a `script`."""

    training: Training | None
    parameters: int
    sparse_bytes: int = field(default=0, kw_only=True)
    """Of the tables that have sparse gradients. Their weights are among the `parameters`."""
    touched_bytes: int = field(default=0, kw_only=True)
    """Of the rows of those tables that one sample touches, on average."""
    cores: int
    threads_per_rank: int
    checked_steps: int
    fingerprint: str | None = None
    unfinished: int = 0
    notes: list[str] = field(default_factory=list)
    runs: list[RunResult] = field(default_factory=list)
    script: Script | None = None
    check: Outcome | None = None
    hosts: list[str] = field(default_factory=list)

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


def write_json(document: dict[str, Any], path: Path, *, option: str) -> None:
    text = json.dumps(_without_non_finite(document), indent=2, allow_nan=False)
    write_whole(text + "\n", path, option=option)


def write_whole(text: str, path: Path, *, option: str) -> None:
    """`option` is what chose `path`."""
    try:
        with replacing(path) as temporary:
            temporary.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. Choose another {option}."
        ) from error


def read_results(path: Path) -> Results:
    try:
        document = json.loads(path.read_bytes())
        version = document.pop("format")
        if version in (1, FORMAT):  # format 1 lacks only the check's distance
            return _parsed(document, Results, "results")
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(
            f"Cannot read {path} ({type(error).__name__}: {error}). "
            "Give a results.json that hvdgluon compare wrote."
        ) from error
    raise UsageError(f"{path} has format {version}, but this hvdgluon reads {FORMAT}. Upgrade it.")


def _parsed(value: Any, kind: Any, name: str) -> Any:
    """`value` as a `kind`, so that a hand's mistake shows here and not in some later sum."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin is UnionType:  # always with None
        return None if value is None else _parsed(value, inner[0], name)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        kinds = get_type_hints(kind)
        return kind(**{key: _parsed(item, kinds[key], key) for key, item in value.items()})
    if origin is dict and isinstance(value, dict):
        return {key: _parsed(item, inner[1], name) for key, item in value.items()}
    if origin is list and isinstance(value, list):
        return [_parsed(item, inner[0], name) for item in value]
    if kind in (int, float):
        fits = type(value) in (int, kind) and 0 <= value < _LARGEST
    else:
        fits = value in inner if origin is Literal else type(value) is kind
    if not fits:
        raise ValueError(f"{name} cannot be {value!r:.40}")
    return value


def _without_non_finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _without_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
