"""Starting a job on a cluster: find each host's address, open the rendezvous, start the slots."""

import os
import select
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace

from hvdgluon.errors import HvdgluonError, UsageError
from hvdgluon.launch import slurm
from hvdgluon.launch.addresses import chosen_interface, is_loopback, resolve
from hvdgluon.launch.cluster import Cluster
from hvdgluon.launch.failures import HOST_LOST, ProcessFailedError, stopped_before_start
from hvdgluon.launch.hostfile import HostEntry
from hvdgluon.launch.messages import Message
from hvdgluon.launch.output import Output
from hvdgluon.launch.placement import Host, Slot, assign_hosts, host_of_each_slot, place
from hvdgluon.launch.remote.connections import AgentConnection, start_agents
from hvdgluon.launch.remote.link import AgentLink, RemoteChild
from hvdgluon.launch.rendezvous import Rendezvous
from hvdgluon.launch.spec import JobSpec
from hvdgluon.launch.supervisor import StartedJob

_REPLY_SECONDS = 60.0
_CLOCK_READINGS = 8
# Settings of the job. Other variables describe the launcher's machine, and stay there.
_FORWARDED = (
    "DMLC_LOG_",
    "HOROVOD_",
    "HVDGLUON_",
    "LD_LIBRARY_PATH",
    "MKL_NUM_THREADS",
    "MXNET_",
    "NCCL_",
    "OMP_",
    "OPENBLAS_NUM_THREADS",
    "PS_",
    "PYTHONHASHSEED",
    "PYTHONPATH",
)


Connect = Callable[[Cluster, Sequence[HostEntry]], Iterator[AgentConnection]]


@contextmanager
def start_on_cluster(
    spec: JobSpec, cluster: Cluster, connect: Connect, lines: Output, stop: threading.Event
) -> Iterator[StartedJob]:
    entries = host_of_each_slot(spec, cluster)
    connections = connect(cluster, sorted(set(entries), key=cluster.hosts.index))
    with _linked(connections, lines, stop) as links:
        hosts = _locate(cluster, chosen_interface(spec, cluster), links, stop)
        if spec.trace_bytes is not None:
            for link in links:
                link.clock_offset = _clock_offset(link, stop)
        slots = assign_hosts(place(spec, cores=[]), [hosts[entry] for entry in entries])
        job, inherited = _settings_for_agents(spec, cluster)
        first = links[0]
        first.send("meet", spec=job, address=hosts[first.host].address, slots=_fields(slots))
        [meeting] = _await_replies([first], stop)

        for link in links:
            own = [slot for slot in slots if slot.host == hosts[link.host]]
            link.children = {slot.name: RemoteChild(slot, link) for slot in own}
            link.send(
                "start",
                spec=job,
                slots=_fields(own),
                variables={slot.name: meeting["variables"][slot.name] for slot in own},
                inherited=inherited,
                columns=lines.progress_columns,
            )
        _await_replies(links, stop)
        children = {name: child for link in links for name, child in link.children.items()}
        rendezvous = _RendezvousOnFirstHost(first, meeting["patience"])
        try:
            yield [children[slot.name] for slot in slots], rendezvous
        except ProcessFailedError as failure:
            # A dying host's processes, or their peers, may be seen to fail before its connection.
            loss = next((link.loss for link in links if link.loss), None)
            if loss and failure.status != HOST_LOST:
                raise ProcessFailedError(loss) from failure
            raise


def probe_hosts(
    cluster: Cluster, lines: Output, stop: threading.Event, hosts: Sequence[HostEntry]
) -> dict[HostEntry, HvdgluonError]:
    """The errors of the hosts on which no agent answers, or which lack the working folder."""
    folder = "/" if cluster.sync_folder else os.getcwd()  # a copy is made later
    errors = {}
    with _linked(start_agents(cluster, hosts), lines, threading.Event()) as links:
        for link in links:
            unused = dict.fromkeys(("reached_at", "interface", "towards"))
            link.send("locate", folder=folder, name=link.host.name, alone=True, **unused)
        for link in links:
            try:
                _await_replies([link], stop)
            except HvdgluonError as error:
                errors[link.host] = error
    return errors


@contextmanager
def _linked(
    connections: Iterator[AgentConnection], lines: Output, stop: threading.Event
) -> Iterator[list[AgentLink]]:
    with ExitStack() as opened:
        links = [
            opened.enter_context(closing(AgentLink(each, lines, stop))) for each in connections
        ]
        for link in links:  # on the way out, all hosts start to end before we wait for any
            opened.callback(link.end)
        yield links


def _settings_for_agents(spec: JobSpec, cluster: Cluster) -> tuple[Message, dict[str, str]]:
    """The spec, and the variables to pass on. Nodes have their own, and an unencrypted link."""
    spec = replace(spec, cluster=None, command=[os.fspath(word) for word in spec.command])
    if cluster.nodes:
        return asdict(replace(spec, command=["true"], env={}, worker_env={}, server_env={})), {}
    inherited = {name: value for name, value in os.environ.items() if _is_forwarded(name)}
    return asdict(spec), inherited | (slurm.task_sizes() if cluster.launcher == "slurm" else {})


class _RendezvousOnFirstHost(Rendezvous):
    def __init__(self, link: AgentLink, patience_seconds: float) -> None:
        self.patience_seconds = patience_seconds
        self._link = link
        self._told = 0

    def abandoned_by(self, finished: Sequence[Slot], running: Sequence[Slot]) -> Slot | None:
        if len(finished) > self._told:
            self._told = len(finished)
            self._link.send("finished", slots=[slot.name for slot in finished])
        return next((slot for slot in finished if slot.name == self._link.early_exit), None)


def _locate(
    cluster: Cluster, interface: str | None, links: list[AgentLink], stop: threading.Event
) -> dict[HostEntry, Host]:
    def ask(asked: list[AgentLink], towards: str | None) -> dict[HostEntry, Host]:
        for link in asked:
            link.send(
                "locate",
                folder=cluster.sync_folder or os.getcwd(),
                name=link.host.name,
                # Under ssh the name may be an alias, and the connection itself shows the address.
                reached_at=resolve(link.host.name) if cluster.launcher == "mpi" else None,
                interface=interface,
                alone=len(links) == 1,  # such a job stays on loopback
                towards=towards,
            )
        return {
            link.host: replace(Host(**reply["host"] or {}), name=str(link.host))
            for link, reply in zip(asked, _await_replies(asked, stop), strict=True)
        }

    hosts = ask(links, None)
    if cluster.launcher in ("ssh", "mpi"):
        if len(hosts) > 1:
            _check_addresses(list(hosts.values()))
        return hosts
    # The user has not chosen these hosts' names, and several of them may be on one machine.
    if towards := next((h.address for h in hosts.values() if not is_loopback(h.address)), None):
        hosts |= ask([link for link in links if is_loopback(hosts[link.host].address)], towards)
    return {
        entry: replace(host, label=host.name.replace(" ", "-")) for entry, host in hosts.items()
    }


def _clock_offset(link: AgentLink, stop: threading.Event) -> float:
    """As NTP finds it: the host read its clock in the middle of the quickest round trip."""
    readings = []
    for _ in range(_CLOCK_READINGS):
        sent = time.perf_counter()
        link.send("clock")
        [reply] = _await_replies([link], stop)
        round_trip = time.perf_counter() - sent
        readings.append((round_trip, reply["time"] - sent - round_trip / 2))
    return min(readings)[1]


def _check_addresses(hosts: list[Host]) -> None:
    owners: dict[str, Host] = {}
    for host in hosts:
        if is_loopback(host.address):
            raise UsageError(
                f"The host {host.name} resolves to a loopback address, at which the other hosts "
                "cannot reach it. List it by its network address, correct its line in /etc/hosts, "
                "or name the hosts' network with --interface, such as --interface eth0."
            )
        if (owner := owners.setdefault(host.address, host)) is not host:
            raise UsageError(
                f"The hosts {owner.name} and {host.name} both have the address {host.address}. "
                "List a host once, with slots=N, or choose another network with --interface."
            )


def _await_replies(links: Sequence[AgentLink], stop: threading.Event) -> list[Message]:
    replies: dict[AgentLink, Message] = {}
    deadline = time.monotonic() + _REPLY_SECONDS
    while waiting := [link for link in links if link not in replies]:
        if stop.is_set():
            raise stopped_before_start()
        if time.monotonic() > deadline:
            raise waiting[0].no_answer()
        poller = select.poll()
        for link in waiting:
            for descriptor in link.descriptors:
                poller.register(descriptor, select.POLLIN)
        poller.poll(200)
        for link in waiting:
            link.poll()
            if reply := link.take_reply():
                replies[link] = reply
    return [replies[link] for link in links]


def _fields(slots: Sequence[Slot]) -> list[Message]:
    return [asdict(slot) for slot in slots]


def _is_forwarded(name: str) -> bool:
    return name.startswith(_FORWARDED) and name != "HVDGLUON_HOST"  # which tells hosts apart
