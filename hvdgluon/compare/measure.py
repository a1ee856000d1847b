"""Launching one run, and turning what its ranks report into a row."""

import math
import statistics
import sys
from dataclasses import asdict
from itertools import accumulate

import numpy as np

from hvdgluon.compare.results import EpochResult, RunResult
from hvdgluon.compare.settings import CHECKED_STEPS, Run, Training
from hvdgluon.compare.workspace import RankReport, Workspace
from hvdgluon.errors import HvdgluonError
from hvdgluon.launch import JobSpec, run_job


def measure_run(
    training: Training,
    run: Run,
    workspace: Workspace,
    reference: Workspace | None,
    *,
    threads: int,
    timeout: float | None,
    bandwidth: float | None,
) -> RunResult:
    """Never raises for the run's own failure: the result's `error` holds the reason."""
    workspace.write_orders(training, run)
    try:
        run_job(_job(run, workspace, threads, bandwidth), output=lambda line: None, timeout=timeout)
        reports = [workspace.read_report(rank) for rank in range(run.workers)]
    except HvdgluonError as error:
        return RunResult(**asdict(run), error=str(error))
    except FileNotFoundError:
        return RunResult(**asdict(run), error="A worker exited before it had finished training.")
    history = _history(training, reports)
    step_seconds = median_step_seconds(reports[0].step_seconds)
    diverged = [epoch.epoch for epoch in history if epoch.loss is None]
    return RunResult(
        **asdict(run),
        step_ms=step_seconds * 1000,
        samples_per_second=training.batch_size / step_seconds,
        accuracy=history[-1].accuracy,
        max_weight_error=_weight_error(run, workspace, reference) if reference else None,
        path=reports[0].path,
        error=f"The loss was not finite in epoch {diverged[0]}. Lower --lr." if diverged else None,
        history=history,
    )


def median_step_seconds(step_seconds: list[float]) -> float:
    """The first steps build graphs and connections, so they are left out."""
    warm_up = min(CHECKED_STEPS, len(step_seconds) // 2)
    return statistics.median(step_seconds[warm_up:])


def _job(run: Run, workspace: Workspace, threads: int, bandwidth: float | None) -> JobSpec:
    on_kvstore = run.backend == "kvstore"
    return JobSpec(
        [sys.executable, "-m", "hvdgluon.compare.worker", str(workspace.folder)],
        run.workers,
        backend=run.backend,
        servers=run.servers if on_kvstore else None,
        stock_servers=run.stock and on_kvstore,
        bandwidth=None if run.backend == "local" else bandwidth,
        env={
            # The engines are what is compared, so their rows must go through them.
            "HVDGLUON_SHARED_MEMORY": str(int(run.shared_memory)),
            "OMP_NUM_THREADS": str(threads),
        },
    )


def _history(training: Training, reports: list[RankReport]) -> list[EpochResult]:
    root = reports[0]
    epoch_samples = len(root.step_seconds) // training.epochs * training.batch_size
    history = []
    for index, elapsed in enumerate(accumulate(root.epoch_seconds)):
        loss = sum(report.loss_sums[index] for report in reports) / epoch_samples
        history.append(
            EpochResult(
                epoch=index + 1,
                samples=(index + 1) * epoch_samples,
                elapsed_seconds=elapsed,
                loss=loss if math.isfinite(loss) else None,
                accuracy=root.accuracies[index],
            )
        )
    return history


def _weight_error(run: Run, workspace: Workspace, reference: Workspace) -> float | None:
    """Over every rank, so that replicas that have parted cannot hide behind rank 0."""
    expected = reference.read_weights(0)
    with np.errstate(invalid="ignore", over="ignore"):
        errors = [np.abs(workspace.read_weights(r) - expected).max() for r in range(run.workers)]
    return float(max(errors)) if np.isfinite(errors).all() else None
