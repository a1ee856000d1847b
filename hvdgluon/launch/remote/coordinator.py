"""With `--nodes`: node 0's port, at which every node's agent reports, its own too."""

import os
import select
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import AuthenticationError

from hvdgluon.errors import HvdgluonError, JobError, UsageError
from hvdgluon.launch.child import STOP_SECONDS
from hvdgluon.launch.cluster import Cluster, Nodes
from hvdgluon.launch.failures import HostUnreachableError, JobStoppedError
from hvdgluon.launch.hostfile import HostEntry
from hvdgluon.launch.output import Output
from hvdgluon.launch.remote import handshake
from hvdgluon.launch.remote.addresses import is_loopback, is_own, resolve
from hvdgluon.launch.remote.connections import AgentConnection
from hvdgluon.launch.remote.messages import encode
from hvdgluon.launch.spec import JobSpec
from hvdgluon.launch.supervisor import Limits

_QUIET_SECONDS = 5.0  # before a wait for nodes is announced
_FAREWELL_SECONDS = 3.0


@contextmanager
def coordinating(
    spec: JobSpec, nodes: Nodes, lines: Output, limits: Limits
) -> Iterator["Coordinator"]:
    """On the way out, every node learns how the job has ended."""
    coordinator = Coordinator(spec, nodes, lines, limits)
    outcome: HvdgluonError | None = JobError("Node 0 was interrupted, so the job was ended.")
    try:
        yield coordinator
        outcome = None
    except HvdgluonError as error:
        outcome = error
        raise
    finally:
        coordinator.close(outcome)


class Coordinator:
    """A node keeps one socket for all attempts of the job."""

    def __init__(self, spec: JobSpec, nodes: Nodes, lines: Output, limits: Limits) -> None:
        self._settings = handshake.settings_of(spec, nodes)
        self._lines, self._limits = lines, limits
        self._key = handshake.shared_secret()
        self._listener = _listen(nodes)
        self.address: str = self._listener.getsockname()[0]
        self._lock = threading.Lock()
        self._sockets: dict[str, socket.socket] = {}
        self._wanted = {host.name for host in nodes.hosts}
        self._mismatch: UsageError | None = None
        self._has_waited = False
        threading.Thread(target=self._accept, daemon=True).start()

    def connect(self, cluster: Cluster, hosts: Sequence[HostEntry]) -> Iterator[AgentConnection]:
        """Waits for these nodes. Any other is sent away. An elastic job waits only once."""
        with self._lock:
            self._wanted = {host.name for host in hosts}
            unwanted = [self._sockets.pop(name) for name in self._sockets.keys() - self._wanted]
        _say_farewell(unwanted, JobError("The job goes on without this node."))
        began, has_announced = time.monotonic(), False
        may_wait, self._has_waited = not (cluster.is_elastic and self._has_waited), True
        while missing := [host for host in hosts if not self._is_connected(host.name)]:
            waited, names = time.monotonic() - began, ", ".join(map(str, missing))
            if self._mismatch:
                raise self._mismatch
            if not may_wait:
                raise HostUnreachableError(missing[0], f"There is no connection to {missing[0]}.")
            if waited > cluster.wait_seconds:
                raise HostUnreachableError(
                    missing[0],
                    f"Waited {cluster.wait_seconds:g} seconds in vain for {names}. Start each with "
                    "the same --master and its own --node-rank, or raise --wait-for-hosts.",
                )
            if waited > _QUIET_SECONDS and not has_announced:
                has_announced = True
                self._lines.announce(f"Waiting for {names}.")
            if any(encode("stopping") in (self._unread(host.name) or b"") for host in hosts):
                self._limits.stop.set()
            self._limits.pause()
        return iter([_NodeConnection(host, self._sockets[host.name]) for host in hosts])

    def close(self, outcome: HvdgluonError | None) -> None:
        with self._listener, self._lock:
            self._listener.shutdown(socket.SHUT_RDWR)  # which ends the thread's accept()
            self._wanted = set()
            _say_farewell(list(self._sockets.values()), outcome)

    def _is_connected(self, name: str) -> bool:
        return self._unread(name) is not None

    def _unread(self, name: str) -> bytes | None:
        """The start of what a node has sent, which stays in its socket. None if it has gone."""
        try:
            return self._sockets[name].recv(1 << 10, socket.MSG_PEEK | socket.MSG_DONTWAIT) or None
        except BlockingIOError:
            return b""
        except (KeyError, OSError):
            return None

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(
                    target=self._admit, args=self._listener.accept(), daemon=True
                ).start()

    def _admit(self, node: socket.socket, peer: tuple[str, int]) -> None:
        try:
            name, settings = handshake.welcome(node, self._key)
        except AuthenticationError:
            self._lines.announce(f"Refused {peer[0]}, whose {handshake.SECRET_VARIABLE} differs.")
            node.close()
            return
        except (OSError, EOFError, ValueError):  # no node, such as a port probe
            node.close()
            return
        with self._lock:
            if (refusal := self._refusal(name, settings)) is None:
                self._sockets[name] = node
                return
        _say_farewell([node], refusal)

    def _refusal(self, name: str, settings: dict[str, object]) -> HvdgluonError | None:
        for flag, ours in self._settings.items():
            if (theirs := settings.get(flag)) != ours:
                mismatch = UsageError(
                    f"{flag} is {theirs} on {name}, and {ours} on node 0. "
                    "Give all nodes the same options, apart from --node-rank."
                )
                if name in self._wanted and not self._is_connected(name):
                    self._mismatch = mismatch  # a node that the job does not need cannot end it
                return mismatch
        if self._is_connected(name):
            return UsageError(f"The job already has a {name}. Give each its own --node-rank.")
        return None if name in self._wanted else JobError("The job goes on without this node.")


class _NodeConnection(AgentConnection):
    cure = "Its own output may say why."

    def __init__(self, host: HostEntry, node: socket.socket) -> None:
        self.host, self.messages, self._node = host, node.fileno(), node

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


def _listen(nodes: Nodes) -> socket.socket:
    """On `--master` if that is an address of this host, and otherwise on all of them.

    The name may be a service's, or one that Debian maps to loopback here.
    """
    address = resolve(nodes.master) or ""
    means_loopback = nodes.master.lower() in (address, "localhost")
    if not (means_loopback if is_loopback(address) else is_own(address)):
        address = ""
    try:
        return socket.create_server((address, nodes.port), backlog=socket.SOMAXCONN)
    except OSError as error:
        raise UsageError(
            f"Cannot listen on port {nodes.port}: {os.strerror(error.errno or 0)}. "
            "Choose another port in --master, and give --node-rank 0 to one node alone."
        ) from None


def _say_farewell(nodes: Sequence[socket.socket], outcome: HvdgluonError | None) -> None:
    kind = next((k for k in (UsageError, JobStoppedError) if isinstance(outcome, k)), JobError)
    message = encode("outcome", error=outcome and kind.__name__, text=str(outcome))
    for node in nodes:
        with suppress(OSError):
            node.sendall(message)
    deadline = time.monotonic() + _FAREWELL_SECONDS
    for node in nodes:
        with node, suppress(OSError):  # closing with unread bytes would reset the connection
            node.settimeout(max(0.01, deadline - time.monotonic()))
            while node.recv(1 << 16):
                pass
