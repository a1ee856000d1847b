"""The TCP rendezvous of processes that no launcher of ours has started.

These are the nodes of `--nodes`, and the ranks of srun, mpirun and torchrun. One of them listens,
and the others call it. The listener first names its job, so a caller passes over other jobs'
ports. Both sides then prove that they have the job's key, which never travels, and the caller
sends its greeting. The last message to a caller is its outcome.
"""

import errno
import json
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

from hvdgluon.errors import HvdgluonError, JobError, UsageError
from hvdgluon.launch.failures import JobStoppedError
from hvdgluon.launch.messages import Message, encode

SECRET_VARIABLE = "HVDGLUON_SECRET"
SECRET_CURE = (
    f"Make one with `openssl rand -hex 32`, and set {SECRET_VARIABLE} to it on every host."
)
_SHORTEST_SECRET = 16
_SILENCE_SECONDS = 5
_FAREWELL_SECONDS = 3.0
_LONGEST_GREETING = 1 << 16
_ERRORS = {kind.__name__: kind for kind in (UsageError, JobStoppedError, JobError)}

Refusal = Callable[[str, Message, bool], HvdgluonError | None]
"""Judges a caller by its name, its greeting, and whether another of that name is connected."""


@dataclass(frozen=True)
class Endpoint:
    """The job called `identity` meets at `address`, on the first free one of `ports`."""

    identity: str
    address: str
    ports: Sequence[int]


class Deadline:
    def __init__(self, seconds: float, quiet_seconds: float, say: Callable[[str], None]) -> None:
        self.seconds, self._quiet_seconds, self._say = seconds, quiet_seconds, say
        self._began, self._has_spoken = time.monotonic(), False

    def has_passed(self, notice: str) -> bool:
        """A wait that grows long is announced once, with `notice`."""
        waited = time.monotonic() - self._began
        if self._quiet_seconds < waited <= self.seconds and not self._has_spoken:
            self._has_spoken = True
            self._say(notice)
        return waited > self.seconds


def users_secret() -> bytes | None:
    """A file that was mounted into the variable may end in a newline on some hosts only."""
    secret = os.environb.get(SECRET_VARIABLE.encode(), b"").strip()
    if 0 < len(secret) < _SHORTEST_SECRET:
        raise UsageError(
            f"{SECRET_VARIABLE} needs {_SHORTEST_SECRET} characters or more. {SECRET_CURE}"
        )
    return secret or None


def call(
    endpoint: Endpoint, key: Callable[[], bytes], greeting: Message, wait: Callable[[str], None]
) -> socket.socket:
    """Tries until the job answers. `wait` gets the cause of each failure, and pauses or raises.

    `key` is read once the job has answered. The greeting has the caller's "name".
    """
    while True:
        for port in endpoint.ports:
            try:
                with ExitStack() as stack:
                    peer = stack.enter_context(_connect(endpoint, port))
                    with _framed(peer) as connection:
                        answer_challenge(connection, secret := key())
                        deliver_challenge(connection, secret)
                        connection.send_bytes(json.dumps(greeting).encode())
                    stack.pop_all()
                    return peer
            except AuthenticationError:
                raise UsageError(
                    f"The job at {endpoint.address}:{port} has another secret than this process. "
                    + SECRET_CURE
                ) from None
            except (OSError, EOFError) as error:
                is_silent = isinstance(error, BlockingIOError)  # another program holds the port
                cause = (not is_silent and getattr(error, "strerror", None)) or "no job answers"
        wait(cause)


def raise_if_failed(outcome: Message) -> None:
    if outcome["error"]:
        raise _ERRORS[outcome["error"]](outcome["text"])


class Meeting:
    """The listener's side. Whoever is connected at the end of `with` learns how that has ended."""

    def __init__(
        self,
        endpoint: Endpoint,
        key: bytes,
        refusal: Refusal,
        say: Callable[[str], None],
        cure: str,
    ) -> None:
        """`cure` is for a port that cannot be had."""
        self.greetings: dict[str, Message] = {}
        self.sockets: dict[str, socket.socket] = {}
        self._identity, self._key, self._refusal, self._say = endpoint.identity, key, refusal, say
        self._lock, self._is_open = threading.Lock(), True
        self._listener = _listen(endpoint, cure)
        self.address: str = self._listener.getsockname()[0]
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> "Meeting":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with self._listener, self._lock:
            self._is_open = False
            self._listener.shutdown(socket.SHUT_RDWR)  # which ends the thread's accept()
        if not isinstance(error, HvdgluonError | None):
            error = JobError("The job's first process was interrupted, so the job was ended.")
        self.dismiss(dict.fromkeys(self.sockets, error))

    def is_connected(self, name: str) -> bool:
        return self.unread(name) is not None

    def unread(self, name: str) -> bytes | None:
        """The start of what a caller has sent, which stays in its socket. None if it has gone."""
        try:
            return self.sockets[name].recv(1 << 10, socket.MSG_PEEK | socket.MSG_DONTWAIT) or None
        except BlockingIOError:
            return b""
        except (KeyError, OSError):
            return None

    def dismiss(self, outcomes: Mapping[str, HvdgluonError | Message | None]) -> None:
        """Send these callers an error or an "answer", and hang up."""
        with self._lock:
            leaving = {self.sockets.pop(name): outcome for name, outcome in outcomes.items()}
        _hang_up(leaving)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                caller = self._listener.accept()
                threading.Thread(target=self._admit, args=caller, daemon=True).start()

    def _admit(self, peer: socket.socket, origin: tuple[str, int]) -> None:
        try:
            with _framed(peer) as connection:
                connection.send_bytes(self._identity.encode())
                deliver_challenge(connection, self._key)
                answer_challenge(connection, self._key)
                greeting = json.loads(connection.recv_bytes(_LONGEST_GREETING))
        except (AuthenticationError, OSError, EOFError) as error:  # also a probe of the port
            if isinstance(error, AuthenticationError):
                self._say(f"Refused {origin[0]}, which has another secret. {SECRET_CURE}")
            peer.close()
            return
        name = greeting["name"]
        with self._lock:
            refusal = self._refusal(name, greeting, self.is_connected(name))
            if self._is_open and refusal is None:
                if earlier := self.sockets.get(name):
                    earlier.close()
                self.sockets[name], self.greetings[name] = peer, greeting
                return
        _hang_up({peer: refusal or JobError("The job has started or ended without this process.")})


def _listen(endpoint: Endpoint, cure: str) -> socket.socket:
    for port in endpoint.ports:
        try:
            return socket.create_server((endpoint.address, port), backlog=socket.SOMAXCONN)
        except OSError as error:
            cause = os.strerror(error.errno or 0)
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                break
        with suppress(OSError, EOFError), _connect(endpoint, port):
            cause = "another process already leads this job there"
            break
    raise UsageError(f"Cannot listen on port {port}: {cause}. {cure}")


def _connect(endpoint: Endpoint, port: int) -> socket.socket:
    """Raises `OSError` or `EOFError` unless this job listens there."""
    identity = endpoint.identity.encode()
    with ExitStack() as stack:
        peer = stack.enter_context(socket.socket())
        peer.settimeout(_SILENCE_SECONDS)
        peer.connect((endpoint.address, port))
        with _framed(peer) as connection:
            if connection.recv_bytes(len(identity)) != identity:
                raise EOFError
        stack.pop_all()
        return peer


@contextmanager
def _framed(peer: socket.socket) -> Iterator[Connection]:
    """It also has the kernel break the connection when the peer's host falls silent."""
    peer.settimeout(None)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, 1),
        (socket.TCP_KEEPINTVL, 1),
        (socket.TCP_USER_TIMEOUT, 1000 * _SILENCE_SECONDS),
    ):
        peer.setsockopt(socket.IPPROTO_TCP, option, value)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _SILENCE_SECONDS, 0))
    with Connection(os.dup(peer.fileno())) as connection:
        yield connection
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 0))


def _hang_up(outcomes: Mapping[socket.socket, HvdgluonError | Message | None]) -> None:
    for peer, outcome in outcomes.items():
        error = next((name for name, kind in _ERRORS.items() if isinstance(outcome, kind)), None)
        if isinstance(outcome, HvdgluonError):
            message = encode("outcome", error=error or JobError.__name__, text=str(outcome))
        else:
            message = encode("outcome", error=None, answer=outcome)
        with suppress(OSError):
            peer.sendall(message)
    deadline = time.monotonic() + _FAREWELL_SECONDS
    for peer in outcomes:
        with peer, suppress(OSError):  # closing with unread bytes would reset the connection
            peer.settimeout(max(0.01, deadline - time.monotonic()))
            while peer.recv(1 << 16):
                pass
