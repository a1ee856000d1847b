"""What an output folder already holds: runs to go on from, and results not to overwrite."""

import filecmp
import re
import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Any

from hvdgluon.compare.results import Results, RunResult, read_results
from hvdgluon.compare.settings import Run
from hvdgluon.errors import UsageError


def finished_runs(path: Path, planned: Results, runs: Sequence[Run]) -> dict[Run, RunResult]:
    """Those of `runs` that `path` holds, measured under the same conditions and without failure."""
    if obstacle(path, planned):
        return {}
    done = {run.setting: run for run in read_results(path).runs if _is_whole(run)}
    return {run: replace(done[run.setting], name=run.name) for run in runs if run.setting in done}


def obstacle(path: Path, planned: Results) -> str | None:
    """Why no run of `path` can be kept."""
    try:
        before, now = _conditions(read_results(path)), _conditions(planned)
    except UsageError as error:
        return f"they cannot be read ({error.__cause__ or error})"
    if not (changed := next((name for name in now if before[name] != now[name]), None)):
        return None
    if changed == "fingerprint":
        return "the model or the data has changed"
    return f"{changed} was {before[changed]} and is now {now[changed]}"


def set_aside(path: Path, kept: int) -> Path | None:
    """Copy `path` to a numbered name if it holds more than the `kept` runs."""
    if not path.is_file():
        return None
    try:
        if sum(not run.error for run in read_results(path).runs) <= kept:
            return None
    except UsageError:
        pass  # damaged, or from a later version
    try:
        for number in count(1):
            copy = path.with_suffix(f".{number}.json")
            if not copy.exists() or filecmp.cmp(path, copy, shallow=False):
                break
        return shutil.copyfile(path, copy)
    except OSError as error:
        raise UsageError(f"Cannot keep {path}: {error.strerror}. Choose another --out.") from error


def _conditions(results: Results) -> dict[str, Any]:
    names = ("fingerprint", "cores", "threads_per_rank")
    return asdict(results.training) | {name: getattr(results, name) for name in names}


def _is_whole(run: RunResult) -> bool:
    """Whether it ended well, and an edit has left the figures that the report relies on."""
    speed = run.samples_per_second or 0
    bounds = run.samples_per_second_range or [speed, speed]
    return (
        not run.error
        and None not in (run.step_ms, run.accuracy)
        and len(bounds) == 2
        and 0 < bounds[0] <= speed <= bounds[1]
        and (not run.time_ms or "compute" in run.time_ms)
        and (run.bytes_sent is None) == (run.bytes_received is None)
        and all(re.fullmatch("[0-9]{1,6}", age) and n for age, n in run.staleness.items())
    )
