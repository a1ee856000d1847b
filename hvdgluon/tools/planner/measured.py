"""What the planner can learn from a `results.json`, or from a model on this machine."""

import os
import reprlib
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from hvdgluon.errors import UsageError
from hvdgluon.tools.measure.compare.results import RESULTS_FILE, Results, RunResult, read_results
from hvdgluon.tools.planner.model import Architecture, Engines, Problem, predict

_TIMING_SECONDS = 1
_SMALLEST, _LARGEST = 1e-6, 1e15  # between these, no product or ratio overflows


@dataclass(frozen=True)
class Measured:
    """Defaults for what the user leaves out. `notes` say where they come from."""

    parameters: int | None = None
    batch_size: float = Problem.batch_size
    compute_seconds: float | None = None
    update_seconds: float = 0
    workers: int | None = None
    link: float | None = None
    engines: Engines = field(default_factory=Engines)
    notes: list[str] = field(default_factory=list)

    def step_seconds(self, batch_size: float) -> float | None:
        if self.compute_seconds is None:
            return None
        return self.compute_seconds * batch_size / self.batch_size + self.update_seconds


def from_file(path: Path) -> Measured:
    """`path` is a `results.json`, or the folder that holds one."""
    path = path / RESULTS_FILE if os.path.isdir(path) else path  # Path.is_dir() can raise
    results = read_results(path)
    if results.script and not _finished(results):
        raise UsageError(f"No run in {path} ended well. Mend the script, and compare again.")
    for name, value, least in _numbers(results):
        if not least <= value <= _LARGEST:
            raise UsageError(
                f"{path} is damaged: {name} is {reprlib.repr(value)}. "
                "Give a results.json that hvdgluon compare wrote."
            )
    return from_results(results)


def _numbers(results: Results) -> Iterator[tuple[str, float, float]]:
    """Each number that the planner computes with: its name, value and least value."""
    yield "parameters", results.parameters, 1
    yield "cores", results.cores, 1
    if results.training:
        yield "batch_size", results.training.batch_size, 1
    for run in _finished(results):
        of = f"of run {run.name!r}"
        yield f"workers {of}", run.workers, 1
        yield f"servers {of}", run.servers, 1 if run.backend == "kvstore" else 0
        for name in ("step_ms", "compute_ms", "bandwidth", "samples_per_step"):
            if value := getattr(run, name):
                yield f"{name} {of}", value, _SMALLEST
        for name in ("update", "data"):
            yield f"time_ms.{name} {of}", run.time_ms.get(name, 0), 0


def _finished(results: Results) -> list[RunResult]:
    return [run for run in results.runs if not run.error and run.step_ms]


def from_results(results: Results) -> Measured:
    good = _finished(results)
    ours = [run for run in good if is_modelled(run) and run.compute_ms]
    # The largest job that had a core for each worker, or else the smallest.
    typical = min(
        ours, key=lambda run: (max(run.workers, results.cores), -run.workers), default=None
    )
    alone = next((run for run in good if run.backend == "local"), None)
    found = Measured(results.parameters, workers=max((run.workers for run in good), default=None))
    if typical:
        found = replace(
            found,
            batch_size=results.global_batch(typical) / typical.workers,
            compute_seconds=((typical.compute_ms or 0) + typical.time_ms.get("data", 0)) / 1000,
            update_seconds=typical.time_ms.get("update", 0) / 1000,
        )
    elif alone:
        seconds = (alone.step_ms or 0) / 1000
        found = replace(found, batch_size=results.global_batch(alone), compute_seconds=seconds)
    links = [run.bandwidth / 8 for run in good if run.bandwidth]
    calibrating = [run for run in ours if run.bandwidth and results.workload.straggler == 1]
    engines, notes = calibrate(found, results, calibrating)
    return replace(found, link=min(links, default=None), engines=engines, notes=notes)


def is_modelled(run: RunResult) -> bool:
    return run.mode == "sync" and not run.stock and not run.shared_memory


def architecture_of(run: RunResult) -> Architecture:
    return "dedicated" if run.backend == "kvstore" else "allreduce"


def calibrate(
    found: Measured, results: Results, runs: Sequence[RunResult]
) -> tuple[Engines, list[str]]:
    """Each engine's share of the link's rate, from the runs that spent most of a step on links."""
    shares: dict[Architecture, list[float]] = {"allreduce": [], "dedicated": []}
    for run in runs:
        alone = found.step_seconds(results.global_batch(run) / run.workers) or 0
        ideal = Problem(
            found.parameters or 0, alone, (run.bandwidth or 0) / 8, engines=Engines(1, 1)
        )
        expected = predict(ideal, architecture_of(run), run.workers, run.servers)
        fixed, measured = alone + expected.seconds["latency"], (run.step_ms or 0) / 1000
        if expected.bottleneck.endswith("link") and measured > 2 * fixed:
            shares[expected.architecture].append(
                (expected.step_seconds - fixed) / (measured - fixed)
            )
    default, notes, fitted = Engines(), [], {}
    for name, engine, values in (
        ("allreduce_efficiency", "Horovod", shares["allreduce"]),
        ("server_efficiency", "The kvstore", shares["dedicated"]),
    ):
        if values:
            fitted[name] = share = statistics.median(values)
            notes.append(f"{engine} reached {share:.0%} of the link's rate (runs: {len(values)}).")
        else:
            notes.append(f"{engine} is not calibrated: no sync run of it was held back by a link.")
    return replace(default, **fitted), notes


def from_model(name: str, shape: Sequence[int] | None, batch_size: int, *, timed: bool) -> Measured:
    import mxnet as mx

    from hvdgluon.models import reason_of
    from hvdgluon.tools.planner.any_model import build_any, run_forward

    net, sample, weights, note = build_any(name, tuple(shape) if shape else None)
    found, notes = Measured(weights, batch_size), [note]
    if not timed:
        return replace(found, notes=notes)
    seconds: list[float] = []
    try:
        batch = mx.nd.random.uniform(shape=(batch_size, *sample))
        while len(seconds) < 3 or sum(seconds[1:]) < _TIMING_SECONDS:
            began = time.perf_counter()
            with mx.autograd.record():
                losses = [output.sum() for output in run_forward(net, batch)]
                loss = mx.nd.add_n(*losses)
            loss.backward()
            mx.nd.waitall()
            seconds.append(time.perf_counter() - began)
    except Exception as error:  # a user's forward pass can raise anything
        raise UsageError(
            f"Cannot time {name} on {batch_size:,} samples: {reason_of(error).rstrip('.')}. "
            "Give --step-time, or a smaller --batch-size."
        ) from error
    notes.append(
        "Forward and backward were timed on this CPU. For other devices, give --step-time."
    )
    return replace(found, compute_seconds=statistics.median(seconds[1:]), notes=notes)
