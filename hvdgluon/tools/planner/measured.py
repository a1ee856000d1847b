"""What the planner can learn from a `results.json`, or from a model on this machine."""

import os
import reprlib
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from hvdgluon.errors import UsageError
from hvdgluon.tools.measure.compare.results import RESULTS_FILE, Results, RunResult, read_results
from hvdgluon.tools.planner.model import (
    FORWARD_SHARE,
    Architecture,
    Engines,
    Prediction,
    Problem,
    predict,
)
from hvdgluon.tools.planner.tables import BYTES_PER_WEIGHT, USUAL_ROW_WIDTH, Tables

_SMALLEST, _LARGEST = 1e-6, 1e15  # between these, no product or ratio overflows


@dataclass(frozen=True)
class Measured:
    """Defaults for what the user leaves out. `notes` say where they come from."""

    parameters: int | None = None
    batch_size: float = Problem.batch_size
    compute_seconds: float | None = None
    update_seconds: float = 0
    data_seconds: float = 0
    largest_layer: float = Problem.largest_layer
    sparse_parameters: int = 0
    touched_weights: float = 0
    """Those in the rows that one sample touches. Zero if that is not known."""
    row_width: float = USUAL_ROW_WIDTH
    sparse_weights: bool = False
    workers: int | None = None
    link: float | None = None
    latency: float = Problem.latency
    engines: Engines = field(default_factory=Engines)
    notes: list[str] = field(default_factory=list)

    def step_seconds(self, batch_size: float) -> float | None:
        if self.compute_seconds is None:
            return None
        return self.compute_seconds * batch_size / self.batch_size + self.update_seconds

    def problem(self, link: float, batch_size: float) -> Problem:
        """What is not known counts as zero."""
        rows = self.touched_weights * batch_size / self.row_width
        tables = Tables(self.sparse_parameters, rows, self.row_width, self.sparse_weights)
        return Problem(
            self.parameters or 0,
            self.step_seconds(batch_size) or 0,
            link,
            batch_size,
            latency=self.latency,
            engines=self.engines,
            data_seconds=self.data_seconds * batch_size / self.batch_size,
            largest_layer=self.largest_layer,
            tables=tables if tables.parameters else None,
        )


def from_file(path: Path, largest_layer: float | None = None) -> Measured:
    """`path` is a `results.json`, or the folder that holds one. It does not tell the layers."""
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
    return from_results(results, largest_layer or Problem.largest_layer)


def _numbers(results: Results) -> Iterator[tuple[str, float, float]]:
    """Each number that the planner computes with: its name, value and least value."""
    yield "parameters", results.parameters, 1
    yield "cores", results.cores, 1
    sparse_bytes, touched_bytes = _table_bytes(results)
    if sparse_bytes:
        yield "sparse_bytes", sparse_bytes, BYTES_PER_WEIGHT
        yield "touched_bytes", touched_bytes, 0
        dense_bytes = BYTES_PER_WEIGHT * results.parameters - sparse_bytes
        yield "the model's size without sparse_bytes", dense_bytes, 0
    if results.training:
        yield "batch_size", results.training.batch_size, 1
    for run in _finished(results):
        of = f"of run {run.name!r}"
        yield f"workers {of}", run.workers, 1
        yield f"servers {of}", run.servers, 1 if run.backend == "kvstore" else 0
        for name in ("step_ms", "compute_ms", "bandwidth", "samples_per_step"):
            if value := getattr(run, name):
                yield f"{name} {of}", value, _SMALLEST
        for name in ("update", "data", "wait", "communicate"):
            yield f"time_ms.{name} {of}", run.time_ms.get(name, 0), 0


def _finished(results: Results) -> list[RunResult]:
    return [run for run in results.runs if not run.error and run.step_ms]


def _reference(results: Results) -> RunResult | None:
    return next((run for run in _finished(results) if run.backend == "local"), None)


def _table_bytes(results: Results) -> tuple[int, float]:
    """Of the tables, and of the rows that one sample touches. Zero where the file does not say."""
    return results.sparse_bytes or 0, results.touched_bytes or 0


def from_results(results: Results, largest_layer: float) -> Measured:
    good = _finished(results)
    ours = [run for run in good if is_modelled(run) and run.compute_ms is not None]
    # The largest job that had a core for each worker, or else the smallest.
    typical = min(
        ours, key=lambda run: (max(run.workers, results.cores), -run.workers), default=None
    )
    alone = _reference(results)
    sparse_bytes, touched_bytes = _table_bytes(results)
    found = Measured(
        results.parameters,
        workers=max((run.workers for run in good), default=None),
        largest_layer=largest_layer,
        sparse_parameters=sparse_bytes // BYTES_PER_WEIGHT,
        touched_weights=touched_bytes / BYTES_PER_WEIGHT,
        sparse_weights=bool(results.training and results.training.model.endswith("-row-sparse")),
    )
    if typical:
        batch_size = results.global_batch(typical) / typical.workers
        found = _with_times(found, typical, batch_size)
        on_links = typical.bandwidth or results.hosts
        is_split = results.script and results.script.written_for == "one process"
        if alone and results.script and (is_split or (on_links and typical.timing == "overlapped")):
            # That run's compute includes its exchanges.
            found = _with_times(found, alone, batch_size, batch_size / results.global_batch(alone))
    elif alone:
        found = _with_times(found, alone, results.global_batch(alone))
    links = [run.bandwidth / 8 for run in good if run.bandwidth]
    calibrating = [
        run for run in ours if run.bandwidth and not run.loss and results.workload.straggler == 1
    ]
    if sparse_bytes and not touched_bytes:
        calibrating = []  # what they sent is not known
    engines, notes = calibrate(found, results, calibrating)
    latency = max((run.latency for run in good), default=0) or Problem.latency
    return replace(
        found, link=min(links, default=None), latency=latency, engines=engines, notes=notes
    )


def _with_times(found: Measured, run: RunResult, batch_size: float, scale: float = 1) -> Measured:
    """`scale` is `batch_size` over that of one of the run's workers."""
    return replace(
        found,
        batch_size=batch_size,
        compute_seconds=scale * _compute_ms(run) / 1000,
        update_seconds=run.time_ms.get("update", 0) / 1000,
        data_seconds=scale * run.time_ms.get("data", 0) / 1000,
    )


def _compute_ms(run: RunResult) -> float:
    if run.backend != "local":
        return run.compute_ms or 0
    # It exchanges nothing, so all the rest of its step is its own work.
    rest = (run.step_ms or 0) - run.time_ms.get("data", 0) - run.time_ms.get("update", 0)
    return max(rest, run.compute_ms or 0, _SMALLEST)


def is_modelled(run: RunResult) -> bool:
    return run.mode == "sync" and not run.stock and not run.shared_memory


def architecture_of(run: RunResult) -> Architecture:
    return "dedicated" if run.backend == "kvstore" else "allreduce"


def calibrate(
    found: Measured, results: Results, runs: Sequence[RunResult]
) -> tuple[Engines, list[str]]:
    """Each engine's share of the link's rate, from the runs that spent most of a step on links."""
    shares: dict[Architecture, list[float]] = {"allreduce": [], "dedicated": []}
    limited: list[str] = []
    for run in runs:
        problem = found.problem((run.bandwidth or 0) / 8, results.global_batch(run) / run.workers)
        latency = run.latency or Problem.latency
        ideal = replace(problem, engines=Engines(1, 1), latency=latency, cores=results.cores)
        expected = predict(ideal, architecture_of(run), run.workers, run.servers)
        fixed = problem.data_seconds + problem.step_seconds + expected.seconds["latency"]
        measured = (run.step_ms or 0) / 1000
        limited += [run.name] * expected.cores_are_the_limit
        is_on_links = expected.bottleneck.endswith("link") and measured > 2 * fixed
        if is_on_links and not expected.cores_are_the_limit:
            busy = measured - _idle_seconds(problem, expected, blocked=run.timing == "blocking")
            shares[expected.architecture].append(min(expected.exchange_seconds / busy, 1))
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
    if limited:
        notes.append(f"The lab's cores were the limit in {', '.join(limited)}, which do not count.")
    return replace(default, **fitted), notes


def _idle_seconds(problem: Problem, expected: Prediction, *, blocked: bool) -> float:
    """The part of a step in which the link that holds it back has nothing to carry."""
    if expected.blocks or not blocked:
        return expected.step_seconds - expected.exchange_seconds
    # Even a loop that waits for each step sends its buckets during backward.
    hidden = (1 - problem.largest_layer) * (1 - FORWARD_SHARE) * problem.step_seconds
    return problem.data_seconds + problem.step_seconds - hidden + expected.seconds["latency"]


def from_model(name: str, shape: Sequence[int] | None, batch_size: int, *, timed: bool) -> Measured:
    from hvdgluon.tools.planner.any_model import build_any, time_compute
    from hvdgluon.tools.planner.layers import find_tables, largest_share

    built = build_any(name, tuple(shape) if shape else None)
    net, sample = built.net, built.sample
    found = Measured(built.weights, batch_size, largest_layer=largest_share(net))
    found.notes.append(built.note)
    if timed:
        found = replace(found, compute_seconds=time_compute(name, net, (batch_size, *sample)))
        found.notes.append(
            "Forward and backward were timed on this CPU. For other devices, give --step-time."
        )
    if tables := find_tables(net, sample):  # after the timing, because it unhybridizes the net
        found = replace(
            found,
            sparse_parameters=tables.parameters,
            touched_weights=tables.touched_rows * tables.row_width,
            row_width=tables.row_width,
            sparse_weights=tables.sparse_weights,
        )
    return found
