"""Launching one run, and turning what its ranks report into a row."""

import math
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Any

import numpy as np

from hvdgluon.compare.results import EpochResult, RunResult
from hvdgluon.compare.settings import Run, Training
from hvdgluon.compare.workspace import EPOCH_DONE, Orders, RankReport, Workspace
from hvdgluon.errors import HvdgluonError
from hvdgluon.launch import JobSpec, run_job

BLOCKS = 7


def measure_run(
    orders: Orders,
    workspace: Workspace,
    reference: Workspace | None,
    *,
    threads: int,
    timeout: float | None,
    on_epoch: Callable[[], None] = lambda: None,
) -> RunResult:
    """Never raises for the run's own failure: the result's `error` holds the reason."""
    training, run = orders.training, orders.run
    workspace.write_orders(orders)
    try:
        run_job(
            _job(run, workspace, threads),
            output=lambda line: on_epoch() if line.endswith(EPOCH_DONE) else None,
            timeout=timeout,
        )
        if orders.only_weights:
            return RunResult(**asdict(run), max_weight_error=_distance(run, workspace, workspace))
        reports = [workspace.read_report(rank) for rank in range(run.workers)]
    except HvdgluonError as error:
        return RunResult(**asdict(run), error=str(error))
    except FileNotFoundError:
        return RunResult(**asdict(run), error="A worker exited before it had finished training.")
    history = _history(training, run, reports)
    rates = sorted(block_rates(reports, run.is_synchronous))
    rates = rates[1:-1] if len(rates) == BLOCKS else rates  # one stall would tie it with all
    diverged = [epoch.epoch for epoch in history if epoch.loss is None]
    staleness: Counter[str] = sum((Counter(report.staleness) for report in reports), Counter())
    return RunResult(
        **asdict(run),
        **_traffic(training, run, reports),
        step_ms=1000 * training.batch_size / statistics.median(rates),
        samples_per_second=statistics.median(rates),
        samples_per_second_range=[min(rates), max(rates)],
        accuracy=history[-1].accuracy,
        max_weight_error=_distance(run, workspace, reference) if reference else None,
        path=reports[0].path,
        compute_ms=1000 * reports[0].compute_seconds,
        time_ms=_time_spent(reports[0]),
        staleness={age: staleness[age] for age in sorted(staleness, key=int)},
        error=f"The loss was not finite in epoch {diverged[0]}. Lower --lr." if diverged else None,
        history=history,
    )


def block_rates(reports: Sequence[RankReport], synchronous: bool) -> list[float]:
    """The job's samples a second, in each of a few equal blocks of its timed steps."""
    working = [report for report in reports if report.step_seconds]
    blocks = min(BLOCKS, max(len(report.step_seconds) for report in working))

    def summed(values: Sequence[float]) -> np.ndarray:
        if len(values) < blocks:  # a slow rank counts in every block with its whole run
            return np.full(blocks, sum(values), float)
        return np.array([part.sum() for part in np.array_split(np.array(values), blocks)])

    # The other ranks of a synchronous run also wait in a step while rank 0 evaluates.
    rates = [
        summed(report.step_samples) / summed((reports[0] if synchronous else report).step_seconds)
        for report in working
    ]
    return np.sum(rates, axis=0).tolist()


def _job(run: Run, workspace: Workspace, threads: int) -> JobSpec:
    def program(module: str) -> list[str]:
        return [sys.executable, "-m", f"hvdgluon.compare.{module}", str(workspace.folder)]

    return JobSpec(
        program("worker"),
        run.workers,
        backend="kvstore" if run.backend == "redis" else run.backend,
        servers=run.servers or None,
        stock_servers=run.stock and run.backend == "kvstore",
        server_command=program("redis_host") if run.backend == "redis" else None,
        bandwidth=run.bandwidth,
        env={
            # The engines are what is compared, so their rows must go through them.
            "HVDGLUON_SHARED_MEMORY": str(int(run.shared_memory)),
            "OMP_NUM_THREADS": str(threads),
        },
        # Redis's folder then goes with the workspace, even if its host is killed.
        server_env={"TMPDIR": str(workspace.folder)} if run.backend == "redis" else {},
    )


def _history(training: Training, run: Run, reports: list[RankReport]) -> list[EpochResult]:
    root = reports[0]
    clocks = [report.seconds for report in ([root] if run.is_synchronous else reports)]
    elapsed = np.max(clocks, axis=0).cumsum().tolist()
    history = []
    for index, (start, stop) in enumerate(pairwise([0, *root.marks])):
        total = sum(report.loss_sums[index] for report in reports)
        loss = total / (stop - start) / training.batch_size
        history.append(
            EpochResult(
                epoch=start * training.epochs // root.marks[-1] + 1,
                samples=stop * training.batch_size,
                elapsed_seconds=elapsed[index],
                loss=loss if math.isfinite(loss) else None,
                accuracy=root.accuracies[index],
            )
        )
    return history


def _time_spent(root: RankReport) -> dict[str, float]:
    """Parts that add up to rank 0's mean step."""
    if not (steps := len(root.step_seconds)):
        return {}
    parts = {
        name.removesuffix("_seconds"): seconds / steps
        for name, seconds in root.trainer_seconds.items()
    }
    rest = max(0.0, statistics.fmean(root.step_seconds) - sum(parts.values()))
    compute = min(root.compute_seconds, rest)
    parts = {"compute": compute, **parts, "other": rest - compute}
    return {name: 1000 * seconds for name, seconds in parts.items()}


def _traffic(training: Training, run: Run, reports: list[RankReport]) -> dict[str, Any]:
    steps = sum(sum(report.step_samples) for report in reports) / training.batch_size
    sent_to: Counter[str] = sum((Counter(report.sent_to) for report in reports), Counter())
    received = sum(sum(report.received_from.values()) for report in reports)
    if run.backend != "local" and run.workers > 1 and not any(r.sent_to for r in reports):
        return {}  # this kernel does not count
    # Workers send to nothing but the servers, apart from a few bytes to the scheduler.
    loads = [*sorted(sent_to.values(), reverse=True), *[0] * run.servers][: run.servers]
    return {
        "bytes_sent": sum(sent_to.values()) / run.workers / steps,
        "bytes_received": received / run.workers / steps,
        "server_bytes": [load / steps for load in loads],
    }


def _distance(run: Run, workspace: Workspace, reference: Workspace) -> float | None:
    """Over every rank, so that replicas that have parted cannot hide behind rank 0."""
    expected = reference.read_weights(0)
    with np.errstate(invalid="ignore", over="ignore"):
        errors = [np.abs(workspace.read_weights(r) - expected).max() for r in range(run.workers)]
    return float(max(errors)) if np.isfinite(errors).all() else None
