"""With `--nodes`: which nodes node 0 admits to its meeting, and waits for."""

import select
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from hvdgluon.errors import HvdgluonError, JobError, UsageError
from hvdgluon.launch.addresses import interface_of, is_loopback, resolve
from hvdgluon.launch.child import STOP_SECONDS
from hvdgluon.launch.cluster import Cluster, Nodes
from hvdgluon.launch.failures import HostUnreachableError
from hvdgluon.launch.hostfile import HostEntry
from hvdgluon.launch.meeting import Deadline, Meeting
from hvdgluon.launch.messages import Message, encode
from hvdgluon.launch.output import Output
from hvdgluon.launch.remote import node
from hvdgluon.launch.remote.connections import AgentConnection
from hvdgluon.launch.spec import JobSpec
from hvdgluon.launch.supervisor import Limits

_UNWANTED = "The job goes on without this node."


class Coordinator:
    """A node keeps one socket for all attempts of the job. Node 0's own agent calls too."""

    def __init__(self, spec: JobSpec, nodes: Nodes, lines: Output, limits: Limits) -> None:
        self._settings = node.shared_settings(spec, nodes)
        self._lines, self._limits = lines, limits
        self._wanted = {host.name for host in nodes.hosts}
        self._mismatch: UsageError | None = None
        self._has_waited = False
        self.meeting = Meeting(
            replace(node.endpoint_of(nodes), address=_address_to_bind(nodes.master)),
            node.required_secret(),
            self._refusal,
            lines.announce,
            "Choose another port in --master, and give --node-rank 0 to one node alone.",
        )

    def connect(self, cluster: Cluster, hosts: Sequence[HostEntry]) -> Iterator[AgentConnection]:
        """Waits for these nodes. Any other is sent away. An elastic job waits only once."""
        meeting, self._wanted = self.meeting, {host.name for host in hosts}
        meeting.dismiss(dict.fromkeys(set(meeting.sockets) - self._wanted, JobError(_UNWANTED)))
        deadline = Deadline(cluster.wait_seconds, node.QUIET_SECONDS, self._lines.announce)
        may_wait, self._has_waited = not (cluster.is_elastic and self._has_waited), True
        while missing := [host for host in hosts if not meeting.is_connected(host.name)]:
            names = ", ".join(map(str, missing))
            if self._mismatch:
                raise self._mismatch
            if not may_wait:
                raise HostUnreachableError(missing[0], f"There is no connection to {missing[0]}.")
            if deadline.has_passed(f"Waiting for {names}."):
                raise HostUnreachableError(
                    missing[0],
                    f"Waited {cluster.wait_seconds:g} seconds in vain for {names}. Start each with "
                    "the same --master and its own --node-rank, or raise --wait-for-hosts.",
                )
            if any(encode("stopping") in (meeting.unread(host.name) or b"") for host in hosts):
                self._limits.stop.set()
            self._limits.pause()
        return iter([_NodeConnection(host, meeting.sockets[host.name]) for host in hosts])

    def _refusal(self, name: str, greeting: Message, is_twin: bool) -> HvdgluonError | None:
        for flag, ours in self._settings.items():
            if (theirs := greeting["settings"].get(flag)) != ours:
                mismatch = UsageError(
                    f"{flag} is {theirs} on {name}, and {ours} on node 0. "
                    "Give all nodes the same options, apart from --node-rank."
                )
                if name in self._wanted and not is_twin:
                    self._mismatch = mismatch  # a node that the job does not need cannot end it
                return mismatch
        if is_twin:
            return UsageError(f"The job already has a {name}. Give each its own --node-rank.")
        return None if name in self._wanted else JobError(_UNWANTED)


class _NodeConnection(AgentConnection):
    cure = "Its own output may say why."

    def __init__(self, host: HostEntry, peer: socket.socket) -> None:
        self.host, self.messages, self._node = host, peer.fileno(), peer

    def read(self, descriptor: int) -> bytes:
        try:
            return self._node.recv(1 << 20, socket.MSG_DONTWAIT)
        except BlockingIOError:
            raise
        except OSError:
            return b""

    def write(self, data: bytes) -> None:
        with suppress(OSError):
            self._node.sendall(data)

    def close(self, had_processes: bool, is_finished: bool) -> None:
        """The socket stays open, so this attempt's last messages must not be left in it."""
        last, seen = encode("ended"), b""
        while not is_finished and select.select([self._node], [], [], STOP_SECONDS)[0]:
            seen = seen[-len(last) :] + (data := self.read(self.messages))
            is_finished = not data or last in seen
        if not is_finished:
            with suppress(OSError):
                self._node.shutdown(socket.SHUT_RDWR)


def _address_to_bind(master: str) -> str:
    """`--master` if that is an address of this host, and otherwise all of them.

    The name may be a service's, or one that Debian maps to loopback here.
    """
    address = resolve(master) or ""
    means_loopback = master.lower() in (address, "localhost")
    return address if (means_loopback if is_loopback(address) else interface_of(address)) else ""
