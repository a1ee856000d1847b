"""A whole comparison: check the input, run the reference, then each of the other runs."""

import hashlib
import os
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from hvdgluon.compare import earlier
from hvdgluon.compare.measure import BLOCKS, measure_run
from hvdgluon.compare.results import REPORT_FILE, RESULTS_FILE, Results, RunResult, write_results
from hvdgluon.compare.settings import CHECKED_STEPS, REFERENCE, Run, Training, warm_up_steps
from hvdgluon.compare.workspace import Orders, Workspace, initial_weights_file
from hvdgluon.data.datasets import load_data
from hvdgluon.data.datasets.splits import Samples
from hvdgluon.errors import UsageError
from hvdgluon.launch import own_redis

_FINGERPRINTED_SAMPLES = 64


class Observer:
    """Is told how a comparison goes. This one stays silent."""

    def say(self, text: str) -> None: ...

    def start(self, run: Run, done: int, total: int) -> None: ...

    def end_epoch(self) -> None: ...

    def end(self, run: RunResult) -> None: ...


def run_comparison(
    training: Training,
    runs: Sequence[Run],
    out: Path,
    *,
    timeout: float | None = None,
    fresh: bool = False,
    observer: Observer | None = None,
) -> Results:
    """Measure the reference and `runs`, rewriting `out/results.json` as each one ends.

    Unless `fresh`, runs that the file already holds are kept and not measured again.
    """
    if timeout is not None and not timeout > 0:
        raise UsageError(f"--timeout must be a positive number of seconds, not {timeout}.")
    if any(run.backend == "redis" for run in runs):
        own_redis.check_available()
    runs, observer, path = [REFERENCE, *runs], observer or Observer(), out / RESULTS_FILE
    with tempfile.TemporaryDirectory(prefix="hvdgluon-compare-") as name:
        folder = Path(name)
        results = _prepare(training, max(run.workers for run in runs), folder)
        _check_writable(out)
        done = {} if fresh else earlier.finished_runs(path, results, runs)
        if done:
            observer.say(f"Kept {len(done)} finished runs of {path}. --fresh measures them again.")
        if copy := earlier.set_aside(path, len(done)):
            reason = None if fresh else earlier.obstacle(path, results)
            why = f" None is kept, because {reason}." if reason else ""
            observer.say(f"Copied the earlier results to {copy}.{why}")

        def record() -> None:
            results.runs = [done[run] for run in runs if run in done]
            results.unfinished = len(runs) - len(done)
            write_results(results, path)
            (out / REPORT_FILE).unlink(missing_ok=True)  # it shows other runs

        measure = partial(measure_run, threads=results.threads_per_rank, timeout=timeout)
        reference: Workspace | None = Workspace(folder / "0")
        record()
        try:
            for number, run in enumerate(runs):
                workspace = Workspace(folder / str(number))
                if run not in done:
                    observer.start(run, len(done), len(runs))
                    orders, on_epoch = Orders(training, run), observer.end_epoch
                    result = done[run] = measure(orders, workspace, reference, on_epoch=on_epoch)
                    record()
                    observer.end(result)
                elif run is REFERENCE and results.unfinished:
                    result = measure(Orders(training, run, only_weights=True), workspace, None)
                    if result.error:
                        observer.say(f"No weight errors, for the reference failed: {result.error}")
                else:
                    continue
                if run is REFERENCE and result.max_weight_error is None:
                    reference = None
        finally:
            if results.runs:
                from hvdgluon.compare.report import write_report  # matplotlib is slow to import

                write_report(results, out / REPORT_FILE)
            if results.unfinished:  # last, because the terminal may be gone
                again = "The same command goes on" + " if you leave out --fresh" * fresh
                observer.say(f"{path} keeps {len(results.runs)} of {len(runs)} runs. {again}.")
    return results


def _prepare(training: Training, workers: int, folder: Path) -> Results:
    """Load the data and the model here, so that bad input fails before any run starts."""
    if training.batch_size < workers:
        raise UsageError(
            f"A batch of {training.batch_size} cannot be split over {workers} workers. "
            "Raise --batch-size, which counts the samples of all workers."
        )
    np.random.seed(training.seed)  # as the workers do
    data = load_data(training.data)
    if len(data.train) < training.batch_size:
        raise UsageError(
            f"{training.data} has {len(data.train)} training samples, fewer than one batch of "
            f"{training.batch_size}. Lower --batch-size."
        )
    # MXNet is slow to import, so it waits until the quick checks have passed.
    from hvdgluon.models import build_model, rank_dependent_layers, trained_parameters

    net = build_model(training.model, data.shape, data.classes, seed=training.seed)
    net.save_parameters(str(initial_weights_file(folder)))
    cores = len(os.sched_getaffinity(0))
    notes = []
    if layers := rank_dependent_layers(net):
        notes.append(
            f"{training.model} has {' and '.join(layers)}, which each rank applies to its own "
            "share of a batch. No distributed run can match the reference's weights."
        )
    if workers > cores:
        notes.append(
            f"Ranks outnumber cores: {workers} workers share {cores}, so their times include "
            "waiting for a core, and understate what as many machines would do."
        )
    steps = training.epochs * (len(data.train) // training.batch_size)
    if (timed := steps - warm_up_steps(steps)) < BLOCKS:
        notes.append(
            f"Too few steps were timed ({timed}) to tell a difference from noise. "
            "Raise --epochs, or lower --batch-size."
        )
    trained = trained_parameters(net)
    return Results(
        training,
        parameters=sum(param.data().size for param in trained),
        cores=cores,
        threads_per_rank=max(1, cores // workers),
        checked_steps=min(CHECKED_STEPS, steps),
        fingerprint=_fingerprint([param.data().asnumpy() for param in trained], data.train),
        notes=notes,
    )


def _fingerprint(weights: list[np.ndarray], samples: Samples) -> str:
    """Changes when a file or function of the same name holds another model or other data."""
    digest = hashlib.sha256(str(len(samples)).encode())
    for values in weights:
        digest.update(values.tobytes())
    for index in np.linspace(0, len(samples) - 1, _FINGERPRINTED_SAMPLES).astype(int):
        for part in samples[index]:
            digest.update(np.asarray(part).tobytes())
    return digest.hexdigest()[:16]


def _check_writable(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise UsageError(
            f"Cannot write to the folder {out}: {error.strerror}. Choose another --out."
        ) from error
    for path in (out / RESULTS_FILE, out / REPORT_FILE):
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is in the way, and is not a file. Choose another --out.")
