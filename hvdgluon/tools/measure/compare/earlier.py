"""What an output folder already holds: runs to go on from, and results not to overwrite."""

import filecmp
import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Any

from hvdgluon.errors import UsageError
from hvdgluon.tools.measure.compare.figures import FEWEST_TURNS
from hvdgluon.tools.measure.compare.results import REPORT_FILE, Results, RunResult, read_results
from hvdgluon.tools.measure.contenders import Contender


def finished_runs(
    path: Path, planned: Results, runs: Sequence[Contender]
) -> dict[Contender, RunResult]:
    """Those of `runs` that `path` holds, measured under the same conditions and without failure."""
    if obstacle(path, planned):
        return {}
    done = {run.setting: run for run in read_results(path).runs if _is_whole(run, planned)}
    return {run: replace(done[run.setting], name=run.name) for run in runs if run.setting in done}


def is_timed(run: RunResult) -> bool:
    """If not, only what it has learned is kept."""
    return len(run.turns) + len(run.disturbed_turns) >= FEWEST_TURNS


def obstacle(path: Path, planned: Results) -> str | None:
    """Why no run of `path` can be kept."""
    try:
        before, now = _conditions(read_results(path)), _conditions(planned)
    except UsageError as error:
        return f"they cannot be read ({error.__cause__ or error})"
    if not (changed := next((name for name in now if before.get(name) != now[name]), None)):
        return None
    if changed == "fingerprint":
        return f"the {'script' if planned.script else 'model or the data'} has changed"
    if changed not in before:
        return "they are of another workload"
    return f"{changed} was {before[changed]} and is now {now[changed]}"


def set_aside(path: Path, kept: int) -> Path | None:
    """Copy `path` and its report to numbered names, if it holds more than the `kept` runs."""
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
        if (report := path.with_name(REPORT_FILE)).is_file():
            shutil.copyfile(report, report.with_suffix(f".{number}.html"))
        return shutil.copyfile(path, copy)
    except OSError as error:
        raise UsageError(f"Cannot keep {path}: {error.strerror}. Choose another --out.") from error


def _conditions(results: Results) -> dict[str, Any]:
    names = ("fingerprint", "hosts", "cores", "threads_per_rank")
    return asdict(results.workload) | {name: getattr(results, name) for name in names}


def _is_whole(run: RunResult, planned: Results) -> bool:
    """Whether it ended well, and an edit has left the figures that the report relies on."""
    speed = run.samples_per_second or 0
    bounds = run.samples_per_second_range or [speed, speed]
    return (
        not run.error
        and run.step_ms is not None
        and (is_timed(run) if planned.script else run.accuracy is not None)
        and 0 < bounds[0] <= speed <= bounds[1]
        and (not run.time_ms or "compute" in run.time_ms)
        and (run.bytes_sent is None) == (run.bytes_received is None)
    )
