"""With `--nodes`: the agent that a user starts on each host, and that calls the coordinator.

It runs its own command, in its own folder and environment. The coordinator only assigns it slots.
"""

import hmac
import socket
import threading
from contextlib import closing, suppress
from dataclasses import asdict, replace
from typing import Any

from hvdgluon.errors import JobError, UsageError
from hvdgluon.launch import meeting
from hvdgluon.launch.addresses import chosen_interface, find_this_host
from hvdgluon.launch.cluster import Cluster, Nodes
from hvdgluon.launch.failures import JobStoppedError, stopped_before_start
from hvdgluon.launch.messages import VERSION, Message
from hvdgluon.launch.output import Output
from hvdgluon.launch.placement import Slot
from hvdgluon.launch.processes import is_assigned
from hvdgluon.launch.remote.agent import Agent, Launcher, Relay
from hvdgluon.launch.spec import JobSpec

_RETRY_SECONDS = 0.5
_OUTCOME_SECONDS = 3.0
QUIET_SECONDS = 5.0  # before a wait for another node is announced


def required_secret() -> bytes:
    if (secret := meeting.users_secret()) is None:
        raise UsageError(
            "--nodes needs a secret, or whoever reaches the port could join the job. "
            + meeting.SECRET_CURE
        )
    return secret


def endpoint_of(nodes: Nodes) -> meeting.Endpoint:
    return meeting.Endpoint("hvdgluon nodes", nodes.master, [nodes.port])


def shared_settings(spec: JobSpec, nodes: Nodes) -> dict[str, object]:
    """What all nodes must agree on."""
    return {
        "The launcher's protocol": VERSION,
        "--nodes": nodes.count,
        "--workers": spec.workers,
        "--backend": spec.backend,
        "--servers": spec.server_count,
        "--stock-servers": spec.stock_servers,
    }


def serve_as_node(
    spec: JobSpec, cluster: Cluster, nodes: Nodes, lines: Output, stop: threading.Event
) -> None:
    """Take part in every attempt. Returns or raises as the whole job does on node 0."""
    secret = required_secret()
    with _call(spec, nodes, secret, cluster.wait_seconds, lines, stop) as connection:
        launcher = Launcher(connection.fileno(), connection.fileno())
        try:
            address = connection.getsockname()[0]
            while not launcher.is_over:
                agent = _NodeAgent(launcher, stop, spec, cluster, address, secret, lines)
                with closing(agent):
                    agent.serve()
                launcher.send("ended")
                if stop.is_set():
                    launcher.has_gone.wait(_OUTCOME_SECONDS)
                    break
        finally:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
    if (outcome := launcher.outcome) is None:
        if stop.is_set():
            raise JobStoppedError("Stopped by SIGTERM.")
        raise JobError(
            "Lost the connection to node 0, so the job has ended. See that node's output."
        )
    meeting.raise_if_failed(outcome)


def _call(
    spec: JobSpec,
    nodes: Nodes,
    secret: bytes,
    wait_seconds: float,
    lines: Output,
    stop: threading.Event,
) -> socket.socket:
    """Node 0 may start later, and its name may not resolve until then."""
    deadline = meeting.Deadline(wait_seconds, QUIET_SECONDS, lines.announce)
    master = f"{nodes.master}:{nodes.port}"

    def wait(cause: str) -> None:
        if deadline.has_passed(f"Waiting for node 0 at {master}: {cause}."):
            raise JobError(
                f"Could not reach node 0 at {master} in {wait_seconds:g} seconds: {cause}. "
                "Check --master, start a node with --node-rank 0 there, or raise --wait-for-hosts."
            )
        if stop.wait(_RETRY_SECONDS):
            raise stopped_before_start()

    greeting = {"name": nodes.hosts[nodes.rank].name, "settings": shared_settings(spec, nodes)}
    return meeting.call(endpoint_of(nodes), lambda: secret, greeting, wait)


class _OwnOutput(Relay):
    """Each node shows its own processes' lines. Only spans travel."""

    def __init__(self, launcher: Launcher, lines: Output) -> None:
        super().__init__(launcher)
        self._lines = lines

    def show_lines(self, slot: Slot, lines: list[str], is_stderr: bool) -> None:
        self._lines.show_lines(slot, lines, is_stderr)

    def show_progress(self, slot: Slot, text: str) -> None:
        self._lines.show_progress(slot, text)


class _NodeAgent(Agent):
    def __init__(
        self,
        launcher: Launcher,
        stop: threading.Event,
        spec: JobSpec,
        cluster: Cluster,
        address: str,
        secret: bytes,
        lines: Output,
    ) -> None:
        super().__init__(launcher, stop, _OwnOutput(launcher, lines))
        self._spec, self._address, self._secret = spec, address, secret
        self._interface = chosen_interface(spec, cluster)
        self._columns = lines.progress_columns

    def locate(self, *, alone: bool, towards: str | None, **_: Any) -> None:
        host = (
            None
            if alone
            else find_this_host(self._address, self._address, self._interface, towards)
        )
        self.launcher.send("reply", host=host and asdict(host))

    def start(
        self, *, spec: Message, slots: list[Message], variables: dict[str, dict[str, str]], **_: Any
    ) -> None:
        attempt = {name: spec[name] for name in ("workers", "restart_count", "trace_bytes")}
        own = {name: self._checked(assigned) for name, assigned in variables.items()}
        self.start_slots(replace(self._spec, cluster=None, **attempt), slots, own, self._columns)

    def _checked(self, assigned: dict[str, str]) -> dict[str, str]:
        """The attempt's secret has crossed the network in the clear, so it is only a salt."""
        variables = {name: value for name, value in assigned.items() if is_assigned(name)}
        if salt := variables.get("KVSTORE_SECRET"):
            variables["KVSTORE_SECRET"] = hmac.digest(self._secret, salt.encode(), "sha256").hex()
        return variables
