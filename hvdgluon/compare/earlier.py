"""What an output folder already holds: runs to go on from, and results not to overwrite."""

import filecmp
import shutil
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from hvdgluon.compare.results import Results, RunResult, read_results
from hvdgluon.compare.settings import Run
from hvdgluon.errors import UsageError


def finished_runs(path: Path, planned: Results, runs: Sequence[Run]) -> dict[Run, RunResult]:
    """Those of `runs` that `path` holds, measured under the same conditions and without failure."""
    try:
        earlier = read_results(path)
    except UsageError:
        return {}
    if _conditions(earlier) != _conditions(planned):
        return {}
    done = {run.setting: run for run in earlier.runs if not run.error}
    return {run: replace(done[run.setting], name=run.name) for run in runs if run.setting in done}


def set_aside(path: Path, kept: int) -> Path | None:
    """Copy `path` to a numbered name if it holds more than the `kept` runs."""
    if not path.is_file():
        return None
    try:
        if sum(not run.error for run in read_results(path).runs) <= kept:
            return None
    except UsageError:
        pass  # damaged, or from a later version
    for number in count(1):
        copy = path.with_suffix(f".{number}.json")
        if not copy.exists() or filecmp.cmp(path, copy, shallow=False):
            break
    try:
        return shutil.copyfile(path, copy)
    except OSError as error:
        raise UsageError(f"Cannot keep {path}: {error.strerror}. Choose another --out.") from error


def _conditions(results: Results) -> tuple[Any, ...]:
    return results.training, results.fingerprint, results.cores, results.threads_per_rank
