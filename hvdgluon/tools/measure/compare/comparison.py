"""A whole comparison: check the input, run the reference, then each of the other runs."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hvdgluon.errors import UsageError
from hvdgluon.launch.keeper import scratch_folder, scratch_name
from hvdgluon.launch.trace.file import TraceFile, open_trace
from hvdgluon.launch.trace.timeline import Trace
from hvdgluon.tools.measure.compare import earlier
from hvdgluon.tools.measure.compare.results import REPORT_FILE, RESULTS_FILE, Results, write_results
from hvdgluon.tools.measure.compare.workload import ProgressListener, Workload
from hvdgluon.tools.measure.contenders import REFERENCE


def run_comparison(
    workload: Workload,
    out: Path,
    *,
    fresh: bool = False,
    observer: ProgressListener | None = None,
    trace: Path | None = None,
) -> Results:
    """Measure the reference and the workload's runs, rewriting `out/results.json` as each ends.

    Unless `fresh`, runs that the file already holds are kept and not measured again. The
    file `trace` gets the spans of those that are measured.
    """
    observer = observer or ProgressListener()
    parent = workload.folder_parent()
    with scratch_folder(
        os.path.join(os.path.abspath(parent), scratch_name()) if parent else ""
    ) as name:
        workload.validate(Path(name))
        # In this order, because the trace may lie in `out`.
        with _held(out), open_trace(trace, observer.say) as trace_file:
            return _measure_all(workload, Path(name), out, fresh, observer, trace_file)


def _measure_all(
    workload: Workload,
    folder: Path,
    out: Path,
    fresh: bool,
    observer: ProgressListener,
    trace: TraceFile | None,
) -> Results:
    results, path = workload.plan(observer), out / RESULTS_FILE
    runs = [REFERENCE, *workload.runs]
    done = {} if fresh else earlier.finished_runs(path, results, runs)
    if done:
        observer.say(f"Kept {len(done)} finished runs of {path}. --fresh measures them again.")
        if trace:
            observer.say("The trace will lack the runs that were kept.")
    if copy := earlier.set_aside(path, len(done)):
        reason = None if fresh else earlier.obstacle(path, results)
        why = f" None is kept, because {reason}." if reason else ""
        observer.say(f"Copied the earlier results to {copy}.{why}")

    def record() -> None:
        results.runs = [done[run] for run in runs if run in done]
        results.unfinished = len(runs) - len(done)
        write_results(results, path)
        (out / REPORT_FILE).unlink(missing_ok=True)  # it shows other runs

    record()
    try:
        for number, run in enumerate(runs):
            (own_folder := folder / str(number)).mkdir()
            if run not in done:
                observer.start(run, len(done), len(runs))
                part = Trace(trace, run.name, len(runs) - len(done)) if trace else None
                done[run] = workload.measure(run, own_folder, observer, part)
                record()
                observer.end(done[run])
            elif run is REFERENCE and results.unfinished:
                workload.prepare_reference(own_folder, observer)
    finally:
        if results.runs:
            # matplotlib is slow to import.
            from hvdgluon.tools.measure.compare.report import write_report

            write_report(results, out / REPORT_FILE)
        if results.unfinished:  # last, because the terminal may be gone
            again = "The same command goes on" + " if you leave out --fresh" * fresh
            observer.say(f"{path} keeps {len(results.runs)} of {len(runs)} runs. {again}.")
    return results


@contextmanager
def _held(out: Path) -> Iterator[None]:
    """Make the folder, and keep other comparisons out of it."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
        descriptor = os.open(out, os.O_RDONLY)
    except OSError as error:
        raise UsageError(
            f"Cannot write to the folder {out}: {error.strerror}. Choose another --out."
        ) from error
    try:
        for path in (out / RESULTS_FILE, out / REPORT_FILE):
            if path.exists() and not path.is_file():
                raise UsageError(f"{path} is in the way, and is not a file. Choose another --out.")
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"Another comparison is writing to {out}. Wait for it, or choose another --out."
            ) from None
        except OSError:
            pass  # this file system has no locks
        yield
    finally:
        os.close(descriptor)
