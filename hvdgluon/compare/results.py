"""A comparison's results, and `results.json`."""

import json
import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hvdgluon.compare.settings import Run, Training
from hvdgluon.errors import UsageError

FORMAT = 1
RESULTS_FILE = "results.json"


@dataclass(frozen=True)
class EpochResult:
    """`samples` and `elapsed_seconds` count from the start of training."""

    epoch: int
    samples: int
    elapsed_seconds: float
    loss: float | None
    accuracy: float


@dataclass(frozen=True)
class RunResult(Run):
    step_ms: float | None = None
    samples_per_second: float | None = None
    accuracy: float | None = None
    max_weight_error: float | None = None
    path: str | None = None
    error: str | None = None
    history: list[EpochResult] = field(default_factory=list)


@dataclass
class Results:
    training: Training
    parameters: int
    cores: int
    threads_per_rank: int
    checked_steps: int
    bandwidth: float | None = None
    notes: list[str] = field(default_factory=list)
    runs: list[RunResult] = field(default_factory=list)


def write_results(results: Results, path: Path) -> None:
    write_json({"format": FORMAT, **asdict(results)}, path, option="--out")


def write_json(document: dict[str, Any], path: Path, *, option: str) -> None:
    """A reader sees the old file or the new one, never a part. `option` is what chose `path`."""
    document = _without_non_finite(document)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(json.dumps(document, indent=2, allow_nan=False) + "\n")
        partial.replace(path)
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. Choose another {option}."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def read_results(path: Path) -> Results:
    try:
        document = json.loads(path.read_bytes())
        version = document.pop("format")
        if version == FORMAT:
            runs = [
                RunResult(**run | {"history": [EpochResult(**epoch) for epoch in run["history"]]})
                for run in document["runs"]
            ]
            return Results(
                **document | {"training": Training(**document["training"]), "runs": runs}
            )
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"Cannot read {path} ({type(error).__name__}: {error}). "
            "Give a results.json that hvdgluon compare wrote."
        ) from error
    raise UsageError(f"{path} has format {version}, but this hvdgluon reads {FORMAT}. Upgrade it.")


def _without_non_finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _without_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
