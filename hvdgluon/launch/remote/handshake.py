"""With `--nodes`: how a node and the coordinator prove to each other that they are one job."""

import json
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

from hvdgluon.errors import UsageError
from hvdgluon.launch.cluster import Nodes
from hvdgluon.launch.remote.messages import VERSION
from hvdgluon.launch.spec import JobSpec

SECRET_VARIABLE = "HVDGLUON_SECRET"
_SHORTEST_SECRET = 16
_WITHOUT_SECRET = b"none"
_TIMEOUT_SECONDS = 5
_LONGEST_GREETING = 1 << 12


def shared_secret() -> bytes | None:
    """A file that was mounted into the variable may end in a newline on some nodes only."""
    secret = os.environb.get(SECRET_VARIABLE.encode(), b"").strip()
    if 0 < len(secret) < _SHORTEST_SECRET:
        raise UsageError(
            f"{SECRET_VARIABLE} needs {_SHORTEST_SECRET} characters or more. "
            "Make one with `openssl rand -hex 32`."
        )
    return secret or None


def settings_of(spec: JobSpec, nodes: Nodes) -> dict[str, object]:
    """What all nodes must agree on."""
    return {
        "The launcher's protocol": VERSION,
        "--nodes": nodes.count,
        "--workers": spec.workers,
        "--backend": spec.backend,
        "--servers": spec.server_count,
        "--stock-servers": spec.stock_servers,
    }


def greet(coordinator: socket.socket, secret: bytes | None, spec: JobSpec, nodes: Nodes) -> None:
    """Raises `AuthenticationError` if the secrets differ."""
    with _framed(coordinator) as connection:
        answer_challenge(connection, secret or _WITHOUT_SECRET)
        deliver_challenge(connection, secret or _WITHOUT_SECRET)
        greeting = {"name": nodes.hosts[nodes.rank].name, "settings": settings_of(spec, nodes)}
        connection.send_bytes(json.dumps(greeting).encode())


def welcome(node: socket.socket, secret: bytes | None) -> tuple[str, dict[str, object]]:
    """The other side of `greet`. Returns the node's name and settings."""
    with _framed(node) as connection:
        deliver_challenge(connection, secret or _WITHOUT_SECRET)
        answer_challenge(connection, secret or _WITHOUT_SECRET)
        greeting = json.loads(connection.recv_bytes(_LONGEST_GREETING))
    return greeting["name"], greeting["settings"]


@contextmanager
def _framed(peer: socket.socket) -> Iterator[Connection]:
    """It also has the kernel break the connection when the peer's host falls silent."""
    peer.settimeout(None)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, 1),
        (socket.TCP_KEEPINTVL, 1),
        (socket.TCP_USER_TIMEOUT, 1000 * _TIMEOUT_SECONDS),
    ):
        peer.setsockopt(socket.IPPROTO_TCP, option, value)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _TIMEOUT_SECONDS, 0))
    with Connection(os.dup(peer.fileno())) as connection:
        yield connection
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 0))
