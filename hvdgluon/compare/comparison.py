"""A whole comparison: check the input, run the reference, then each of the other runs."""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from hvdgluon.compare.measure import measure_run
from hvdgluon.compare.results import RESULTS_FILE, Results, write_results
from hvdgluon.compare.settings import CHECKED_STEPS, REFERENCE, Run, Training
from hvdgluon.compare.workspace import Workspace, initial_weights_file
from hvdgluon.data.datasets import load_data
from hvdgluon.errors import UsageError


def run_comparison(
    training: Training,
    runs: Sequence[Run],
    out: Path,
    *,
    timeout: float | None = None,
    bandwidth: float | None = None,
    progress: Callable[[str], None] = lambda line: None,
) -> Results:
    """Measure the reference and `runs`, rewriting `out/results.json` as each one ends.

    `bandwidth`, in bits a second, puts the distributed runs in the network lab.
    """
    if timeout is not None and not timeout > 0:
        raise UsageError(f"--timeout must be a positive number of seconds, not {timeout}.")
    runs = [REFERENCE, *runs]
    with tempfile.TemporaryDirectory(prefix="hvdgluon-compare-") as name:
        folder = Path(name)
        results = _prepare(training, max(run.workers for run in runs), folder)
        results.bandwidth = bandwidth
        _check_writable(out)
        reference = None
        for number, run in enumerate(runs, start=1):
            progress(f"[{number}/{len(runs)}] {run.name}")
            workspace = Workspace(folder / str(number))
            result = measure_run(
                training,
                run,
                workspace,
                workspace if run is REFERENCE else reference,
                threads=results.threads_per_rank,
                timeout=timeout,
                bandwidth=bandwidth,
            )
            if run is REFERENCE and result.max_weight_error is not None:
                reference = workspace
            results.runs.append(result)
            write_results(results, out / RESULTS_FILE)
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
    from hvdgluon.models import build_model, rank_dependent_layers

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
        notes.append(f"{workers} workers share {cores} cores, so times include waiting for a core.")
    trained = [param for param in net.collect_params().values() if param.grad_req != "null"]
    return Results(
        training,
        parameters=sum(param.data().size for param in trained),
        cores=cores,
        threads_per_rank=max(1, cores // workers),
        checked_steps=min(
            CHECKED_STEPS, training.epochs * (len(data.train) // training.batch_size)
        ),
        notes=notes,
    )


def _check_writable(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise UsageError(
            f"Cannot write to the folder {out}: {error.strerror}. Choose another --out."
        ) from error
