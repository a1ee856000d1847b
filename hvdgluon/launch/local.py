"""A job on this host, over loopback."""

from collections.abc import Callable
from contextlib import closing

from hvdgluon.errors import UsageError
from hvdgluon.launch.output import Output
from hvdgluon.launch.placement import LOOPBACK, place_on_this_host
from hvdgluon.launch.processes import describe_processes
from hvdgluon.launch.rendezvous import open_rendezvous
from hvdgluon.launch.spec import JobSpec
from hvdgluon.launch.supervisor import supervise


def run_job(
    spec: JobSpec, *, output: Callable[[str], None] | None = None, timeout: float | None = None
) -> None:
    """Run a job to its end, from any thread.

    `output` gets each line as `[worker 0] text`, with no newline; by default lines go to the
    terminal. Raises `ProcessFailedError` for the first failure, and `JobTimeoutError` after
    `timeout` seconds. No process of the job outlives the call.
    """
    if timeout is not None and not timeout > 0:
        raise UsageError(f"The timeout must be a positive number of seconds, not {timeout!r}.")
    lines = Output(output)
    slots = place_on_this_host(spec)
    with closing(open_rendezvous(spec, LOOPBACK)) as rendezvous:
        processes = describe_processes(spec, slots, rendezvous, lines.progress_columns)
        supervise(processes, rendezvous, lines, timeout)
