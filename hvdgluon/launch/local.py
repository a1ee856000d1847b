"""A job on this machine: over loopback, or across the hosts of a network lab."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace

from hvdgluon.launch.child import start_children
from hvdgluon.launch.lab.link import Link
from hvdgluon.launch.lab.network import Lab
from hvdgluon.launch.output import Output
from hvdgluon.launch.placement import LOOPBACK, Host, assign_hosts, place_on_this_host
from hvdgluon.launch.processes import describe_processes
from hvdgluon.launch.rendezvous import open_rendezvous
from hvdgluon.launch.spec import JobSpec
from hvdgluon.launch.supervisor import StartedJob


def start_on_this_machine(spec: JobSpec, lines: Output) -> AbstractContextManager[StartedJob]:
    return (_start_in_lab if spec.in_lab else _start_on_loopback)(spec, lines)


@contextmanager
def _start_on_loopback(spec: JobSpec, lines: Output) -> Iterator[StartedJob]:
    slots = place_on_this_host(spec)
    if spec.separate_hosts:
        slots = assign_hosts(slots, [Host(label=f"host{slot.rank}") for slot in slots])
    with closing(open_rendezvous(spec, LOOPBACK)) as rendezvous:
        processes = describe_processes(spec, slots, rendezvous, lines.progress_columns)
        yield start_children(processes, lines), rendezvous


@contextmanager
def _start_in_lab(spec: JobSpec, lines: Output) -> Iterator[StartedJob]:
    processes_on_host = [*(spec.lab_hosts or [1] * spec.workers), *[1] * spec.server_count]
    with closing(Lab(len(processes_on_host), Link.of(spec))) as lab:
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
            yield start_children(processes, lines), rendezvous
