"""A job on this machine: over loopback, or across the hosts of a network lab."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from hvdgluon.errors import UsageError
from hvdgluon.launch.lab import Lab
from hvdgluon.launch.output import Output
from hvdgluon.launch.placement import LOOPBACK, assign_hosts, place_on_this_host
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
    run = _run_in_lab if spec.in_lab else _run_on_loopback
    run(spec, Output(output), timeout)


def _run_on_loopback(spec: JobSpec, lines: Output, timeout: float | None) -> None:
    slots = place_on_this_host(spec)
    with closing(open_rendezvous(spec, LOOPBACK)) as rendezvous:
        processes = describe_processes(spec, slots, rendezvous, lines.progress_columns)
        supervise(processes, rendezvous, lines, timeout)


def _run_in_lab(spec: JobSpec, lines: Output, timeout: float | None) -> None:
    processes_on_host = [*(spec.lab_hosts or [1] * spec.workers), *[1] * spec.server_count]
    with closing(Lab(len(processes_on_host), spec.bandwidth)) as lab:
        counted = zip(lab.hosts, processes_on_host, strict=True)
        hosts = [host for host, count in counted for _ in range(count)]
        if spec.server_count:
            hosts.append(lab.hub)  # the scheduler
        # The hosts share this machine's cores, so those are divided as on one host.
        slots = assign_hosts(place_on_this_host(spec), hosts)
        hub = lab.namespaces[lab.hub.address]
        with closing(hub.call(lambda: open_rendezvous(spec, lab.hub.address))) as rendezvous:
            described = describe_processes(spec, slots, rendezvous, lines.progress_columns)
            processes = [
                replace(process, network_namespace=lab.namespaces[host.address].descriptor)
                for process, host in zip(described, hosts, strict=True)
            ]
            supervise(processes, rendezvous, lines, timeout)
