"""Running a job to its end, starting it again after a failure if the user allows that."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from hvdgluon.errors import UsageError
from hvdgluon.launch.failures import ProcessFailedError
from hvdgluon.launch.local import start_on_this_machine
from hvdgluon.launch.output import Output
from hvdgluon.launch.placement import host_of_each_slot
from hvdgluon.launch.remote.start import start_on_cluster
from hvdgluon.launch.remote.sync import copy_working_folder
from hvdgluon.launch.spec import JobSpec
from hvdgluon.launch.supervisor import Limits, supervise
from hvdgluon.launch.trace.timeline import Timeline, Trace


def run_job(
    spec: JobSpec,
    *,
    output: Callable[[str], None] | None = None,
    timeout: float | None = None,
    stop: threading.Event | None = None,
    trace: Trace | None = None,
) -> None:
    """Run a job to its end, from any thread.

    `output` gets each line as `[worker 0] text`, with no newline; by default lines go to the
    terminal. Raises `ProcessFailedError` for a failure with no restart left, and `JobTimeoutError`
    after `timeout` seconds in all. Setting `stop` sends the workers SIGTERM, and raises
    `JobStoppedError` once they have left or their grace is over. No process outlives the call.
    `trace` gets the spans of every attempt.
    """
    if timeout is not None and not timeout > 0:
        raise UsageError(f"The timeout must be a positive number of seconds, not {timeout!r}.")
    lines = Output(output)
    stop = stop or threading.Event()
    limits = Limits(timeout or math.inf, time.monotonic(), stop, spec.grace)
    cluster = spec.cluster
    if cluster is not None and cluster.sync_folder is not None:
        hosts = dict.fromkeys(host_of_each_slot(spec, cluster))
        copy_working_folder(cluster, hosts, cluster.sync_folder, stop)
    for restarts in range(spec.max_restarts + 1):
        attempt = replace(spec, restart_count=restarts)
        if trace is not None:
            lines.timeline = Timeline(trace, attempt)
            attempt = replace(attempt, trace_bytes=lines.timeline.bytes_per_process)
        if cluster is None:
            start = start_on_this_machine(attempt, lines)
        else:
            start = start_on_cluster(attempt, cluster, lines, stop)
        try:
            with start as (children, rendezvous):
                supervise(children, rendezvous, limits)
            return
        except ProcessFailedError as failure:
            if restarts == spec.max_restarts or stop.is_set():
                raise
            lines.announce(f"{failure}\nRestart {restarts + 1} of {spec.max_restarts}.")
