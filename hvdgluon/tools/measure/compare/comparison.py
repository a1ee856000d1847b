"""A whole comparison: check the input, and time the runs beside the reference."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from hvdgluon.errors import UsageError
from hvdgluon.launch.keeper import scratch_folder
from hvdgluon.launch.trace.file import TraceFile, open_trace
from hvdgluon.launch.trace.timeline import Trace
from hvdgluon.tools.measure.compare import earlier
from hvdgluon.tools.measure.compare.entrant import Entrant
from hvdgluon.tools.measure.compare.figures import FEWEST_TURNS
from hvdgluon.tools.measure.compare.heats import Heats, Limits
from hvdgluon.tools.measure.compare.results import REPORT_FILE, RESULTS_FILE, Results, write_results
from hvdgluon.tools.measure.compare.workload import ProgressListener, Workload
from hvdgluon.tools.measure.contenders import REFERENCE


def run_comparison(
    workload: Workload,
    out: Path,
    *,
    limits: Limits | None = None,
    fresh: bool = False,
    observer: ProgressListener | None = None,
    trace: Path | None = None,
) -> Results:
    """Measure the reference and the workload's runs, and keep `out/results.json` up to date.

    Unless `fresh`, runs that the file already holds are kept. The file `trace` gets the spans of
    those that are measured.
    """
    observer = observer or ProgressListener()
    with scratch_folder() as name:
        workload.validate(Path(name))
        # In this order, because the trace may lie in `out`.
        with _held(out), open_trace(trace, observer.say) as trace_file:
            return _measure_all(workload, limits or Limits(), out, fresh, observer, trace_file)


def _measure_all(
    workload: Workload,
    limits: Limits,
    out: Path,
    fresh: bool,
    observer: ProgressListener,
    trace: TraceFile | None,
) -> Results:
    results, path = workload.plan(observer), out / RESULTS_FILE
    runs = [REFERENCE, *workload.runs]
    kept = {} if fresh else earlier.finished_runs(path, results, runs)
    entrants = [Entrant(run, workload, kept.get(run)) for run in runs]
    waiting = [entrant for entrant in entrants if len(entrant.result.turns) < FEWEST_TURNS]
    if kept:
        observer.say(f"Kept {len(kept)} finished runs of {path}. --fresh measures them again.")
        if trace:
            observer.say("The trace will lack the runs that were kept.")
    if copy := earlier.set_aside(path, sum(run.timing == "turns" for run in kept.values())):
        reason = None if fresh else earlier.obstacle(path, results)
        why = f" None is kept, because {reason}." if reason else ""
        observer.say(f"Copied the earlier results to {copy}.{why}")
    unstarted = list(waiting)

    def start(entrant: Entrant) -> None:
        is_new = entrant in unstarted
        if is_new:
            observer.start(entrant.run, len(runs) - len(unstarted), len(runs))
        part = Trace(trace, entrant.run.name, len(unstarted)) if trace and is_new else None
        entrant.start(observer, part)
        if is_new:
            unstarted.remove(entrant)
        if not entrant.result.error:
            entrant.take_turn()  # so that an interruption leaves it a speed

    def record() -> None:
        results.runs = [e.result for e in entrants if e.result.step_ms or e.result.error]
        results.unfinished = sum(
            not (e.result.error or earlier.is_timed(e.result)) for e in entrants
        )
        write_results(results, path)
        (out / REPORT_FILE).unlink(missing_ok=True)  # it shows other runs

    record()
    try:
        with closing(Heats(results, limits, start, record).run(entrants, waiting)) as timed:
            for entrant in timed:
                observer.end(entrant.result)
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
