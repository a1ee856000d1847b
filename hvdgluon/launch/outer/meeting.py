"""Each rank sends the leader one message, and gets one answer when all have done so.

Messages are lines of JSON. The leader speaks first, with the job's identity, so a rank sends
nothing to another job or service that has one of the ports. The port is free again afterwards.
"""

import errno
import json
import selectors
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from hvdgluon.errors import JobError
from hvdgluon.launch.outer.endpoint import Endpoint
from hvdgluon.launch.outer_job import ALONE_HINT, OuterJob

Message = dict[str, Any]

_GREETING_SECONDS = 2.0
_RETRY_SECONDS = 0.1
_NOTICE_SECONDS = 30.0
_LONGEST_LINE = 1 << 16


class _Deadline:
    """Says once what this rank is waiting for, and raises when the time is up."""

    def __init__(self, job: OuterJob, timeout: float) -> None:
        self._job, self._timeout = job, timeout
        self._start = time.monotonic()
        self._has_spoken = False

    def check(self, awaited: str) -> None:
        waited = time.monotonic() - self._start
        who = f"rank {self._job.rank} of {self._job.size}"
        if waited > self._timeout:
            raise JobError(
                f"Timed out: {who} has waited {self._timeout:g} s in init() for {awaited}. Look at "
                f"its output. If it just needs longer, raise init(timeout=...). {ALONE_HINT}"
            )
        if waited > _NOTICE_SECONDS and not self._has_spoken:
            self._has_spoken = True
            notice = f"hvdgluon: {who} is waiting in init() for {awaited}. {ALONE_HINT}"
            print(notice, file=sys.stderr, flush=True)


def meet(
    job: OuterJob,
    endpoint: Endpoint,
    own: Message,
    answer: Callable[[list[Message]], list[Message]],
    timeout: float,
) -> Message:
    """This rank's answer. The leader calls `answer` with all messages, in rank order.

    If a message has an "error", or a rank goes away, all ranks raise `JobError`.
    """
    own = own | {"rank": job.rank}
    if endpoint.leads:
        reply = _lead(job, endpoint, own, answer, _Deadline(job, timeout))
    else:
        reply = _attend(endpoint, own, _Deadline(job, timeout))
    if "error" in reply and "error" not in own:
        raise JobError(reply["error"])
    return reply


def _attend(endpoint: Endpoint, own: Message, deadline: _Deadline) -> Message:
    while not (
        connection := next(filter(None, (_call(endpoint, p) for p in endpoint.ports)), None)
    ):
        deadline.check(f"the first rank, at {endpoint.address}:{endpoint.ports[0]}")
        time.sleep(_RETRY_SECONDS)
    received = b""
    with connection, suppress(ConnectionError):
        _send(connection, own)
        while not received.endswith(b"\n"):
            with suppress(TimeoutError):
                if not (piece := connection.recv(_LONGEST_LINE)):
                    break
                received += piece
                continue
            deadline.check(f"the ranks that the first one, on {endpoint.address}, names")
        else:
            return dict(json.loads(received))
    return {"error": "The first rank went away during init(). Its own output says why."}


def _call(endpoint: Endpoint, port: int) -> socket.socket | None:
    """A connection to this job's leader, if that is who listens there."""
    expected = _greeting(endpoint)
    with suppress(OSError), ExitStack() as stack:
        connection = socket.create_connection((endpoint.address, port), _GREETING_SECONDS)
        stack.enter_context(connection)
        with connection.makefile("rb", buffering=0) as stream:
            if stream.readline(len(expected)) == expected:
                stack.pop_all()
                return connection
    return None


def _listen(endpoint: Endpoint) -> socket.socket:
    for port in endpoint.ports:
        try:
            return socket.create_server((endpoint.address, port), backlog=socket.SOMAXCONN)
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise JobError(f"Cannot listen on {endpoint.address}: {error.strerror}.") from None
        if twin := _call(endpoint, port):
            twin.close()
            raise JobError(
                f"Another process is already rank 0 at {endpoint.address}:{port}. Give each job a "
                "MASTER_PORT of its own, and each process its own RANK."
            )
    raise JobError(f"All of the ports {list(endpoint.ports)} on {endpoint.address} are in use.")


def _lead(
    job: OuterJob,
    endpoint: Endpoint,
    own: Message,
    answer: Callable[[list[Message]], list[Message]],
    deadline: _Deadline,
) -> Message:
    with ExitStack() as stack:
        participants = _Participants(job, endpoint, own, stack)
        try:
            with _listen(endpoint) as listener:
                participants.await_all(listener, deadline)
            if participants.error:
                replies = [{"error": participants.error}] * job.size
            else:
                replies = answer([participants.messages[rank] for rank in range(job.size)])
        except JobError as error:
            for connection in participants.ranks:
                _send(connection, {"error": participants.error or str(error)})
            if participants.error:
                return {"error": participants.error}
            raise
        for connection, rank in participants.ranks.items():
            _send(connection, replies[rank])
        return replies[job.rank]


class _Participants:
    """The ranks that have come to the leader. `error` is the first reason that the job is lost."""

    # After an error, ranks that are still on their way get this long to come and hear of it.
    _LINGER_SECONDS = 15.0

    def __init__(self, job: OuterJob, endpoint: Endpoint, own: Message, stack: ExitStack) -> None:
        self.messages = {job.rank: own}
        self.ranks: dict[socket.socket, int] = {}
        self.error: str | None = own.get("error")
        self._size, self._endpoint, self._stack = job.size, endpoint, stack
        self._selector = stack.enter_context(selectors.DefaultSelector())

    def await_all(self, listener: socket.socket, deadline: _Deadline) -> None:
        self._selector.register(listener, selectors.EVENT_READ)
        last_well = time.monotonic()
        while missing := [str(rank) for rank in range(self._size) if rank not in self.messages]:
            if not self.error:
                last_well = time.monotonic()
            elif time.monotonic() - last_well > self._LINGER_SECONDS:
                return
            deadline.check(f"rank{'s' * (len(missing) > 1)} {', '.join(missing)}")
            for key, _ in self._selector.select(_RETRY_SECONDS):
                if key.fileobj is listener:
                    self._greet(listener)
                else:
                    self._hear(*key.data)

    def _greet(self, listener: socket.socket) -> None:
        with suppress(ConnectionError):
            connection = self._stack.enter_context(listener.accept()[0])
            connection.sendall(_greeting(self._endpoint))
            self._selector.register(connection, selectors.EVENT_READ, (connection, bytearray()))

    def _hear(self, connection: socket.socket, received: bytearray) -> None:
        piece = b""
        with suppress(OSError):
            piece = connection.recv(_LONGEST_LINE)
        received += piece
        if piece and not piece.endswith(b"\n") and len(received) < _LONGEST_LINE:
            return
        if connection in self.ranks:
            rank = self.ranks.pop(connection)
            self.error = self.error or f"Rank {rank} went away during init(). See its own output."
        elif self._admit(connection, received):
            return
        self._selector.unregister(connection)
        connection.close()

    def _admit(self, connection: socket.socket, line: bytearray) -> bool:
        try:
            message = json.loads(line)
            rank = range(self._size).index(message["rank"])
        except (ValueError, KeyError, TypeError):  # a health check, or the like
            return False
        if rank in self.messages:
            self.error = self.error or (
                f"Two processes say that they are rank {rank}. Give each process its own RANK, "
                "and each job a MASTER_PORT of its own."
            )
            _send(connection, {"error": self.error})
            return False
        self.messages[rank], self.ranks[connection] = message, rank
        self.error = self.error or message.get("error")
        return True


def _greeting(endpoint: Endpoint) -> bytes:
    return f"hvdgluon {endpoint.identity}\n".encode()


def _send(connection: socket.socket, message: Message) -> None:
    with suppress(OSError):  # whoever reads from it next finds it closed
        connection.sendall(json.dumps(message).encode() + b"\n")
