"""A contender's job, kept alive between its turns and frozen while others are timed."""

import json
import math
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, fields, replace
from pathlib import Path

from hvdgluon.errors import HvdgluonError, JobError
from hvdgluon.launch import run_job
from hvdgluon.launch.channel import Channel
from hvdgluon.launch.cluster import Cluster
from hvdgluon.launch.keeper import SCRATCH_VARIABLE, scratch_name
from hvdgluon.launch.trace.timeline import Trace
from hvdgluon.tools.measure.connection import Message
from hvdgluon.tools.measure.contenders import Contender, job_of

# The engines' time-outs keep running while a job is frozen. An order has its own.
_A_WEEK = str(7 * 24 * 3600)
_WITHOUT_TIMEOUTS = {
    "HOROVOD_GLOO_TIMEOUT_SECONDS": _A_WEEK,
    "HOROVOD_STALL_CHECK_DISABLE": "1",
    "HVDGLUON_TIMEOUT_SECONDS": _A_WEEK,
}
_TICK_SECONDS = 0.05
_EXPLANATION_SECONDS = 15

Listener = Callable[[Message], Message | None]
"""Takes a rank's news, and returns the reply if the rank waits for one."""


class LiveJob:
    """Starts the job. Each `send` is followed by one `receive`. Always `close` it."""

    def __init__(
        self,
        contender: Contender,
        command: Sequence[str],
        timeout: float | None,
        *,
        env: Mapping[str, str] | None = None,
        cluster: Cluster | None = None,
        trace: Trace | None = None,
        separate_hosts: bool = False,
    ) -> None:
        """`timeout` is the seconds that an order may take."""
        self.contender, self._timeout = contender, timeout or math.inf
        env = {**_WITHOUT_TIMEOUTS, SCRATCH_VARIABLE: scratch_name(), **(env or {})}
        self.channel = Channel(env[SCRATCH_VARIABLE])
        spec = job_of(contender, command, Path(self.channel.folder), env, cluster)
        spec = replace(spec, grace_seconds=0, separate_hosts=separate_hosts)
        self._unread: dict[socket.socket, bytearray] = {}
        self._deadline = math.inf
        self._failure = "The job exited before it had answered."
        self._stop = threading.Event()

        def launch() -> None:
            try:
                run_job(
                    spec, output=lambda _: None, stop=self._stop, trace=trace, channel=self.channel
                )
            except HvdgluonError as error:
                self._failure = str(error)

        self._launcher = threading.Thread(target=launch, daemon=True)
        self._launcher.start()

    def ask(
        self,
        order: Message,
        listen: Listener = lambda _: None,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> list[Message]:
        self.send(order)
        return self.receive(listen, meanwhile)

    def send(self, order: Message) -> None:
        """Wake the job, and give every rank the order."""
        self._deadline = time.monotonic() + self._timeout
        while len(self._unread) < self.contender.workers:
            if self._readable([self.channel.listener]):
                self._unread[self.channel.listener.accept()[0]] = bytearray()
        self.channel.signal(signal.SIGCONT)
        own = asdict(self.contender)
        contender = {field.name: own[field.name] for field in fields(Contender)}
        for rank in self._unread:
            _write(rank, {**order, "contender": contender, "workers": self.contender.workers})

    def receive(
        self, listen: Listener = lambda _: None, meanwhile: Callable[[], object] = lambda: None
    ) -> list[Message]:
        """Every rank's answer, after which the job is frozen. Raises `JobError` if it failed.

        Either function may raise, after which the job can only be closed.
        """
        answers: dict[socket.socket, Message] = {}
        while waiting := [rank for rank in self._unread if rank not in answers]:
            ready = self._readable(waiting)
            for rank, message in ((own, m) for own in ready for m in self._read(own)):
                if "kind" not in message:
                    answers[rank] = message
                elif (reply := listen(message)) is not None:
                    _write(rank, reply)
            if not ready:
                meanwhile()
        # An idle Horovod rank wakes every millisecond, which would slow whoever is on turn.
        if self.contender.backend != "redis":  # a frozen primary would lose its lease
            self.channel.signal(signal.SIGSTOP)
        return sorted(answers.values(), key=lambda answer: str(answer.get("rank")).zfill(9))

    def close(self) -> None:
        self._stop.set()
        while self._launcher.is_alive():  # it may still be starting processes
            self.channel.signal(signal.SIGKILL)
            self._launcher.join(_TICK_SECONDS)
        for rank in self._unread:
            rank.close()
        self.channel.close()

    def _read(self, rank: socket.socket) -> Iterator[Message]:
        received, unread = b"", self._unread[rank]
        with suppress(ConnectionError):
            received = rank.recv(1 << 20)
        if not received:
            self._launcher.join(_EXPLANATION_SECONDS)
            raise JobError(self._failure)
        unread += received
        if b"\n" in received:
            *lines, self._unread[rank] = unread.split(b"\n")
            yield from map(_parse, lines)

    def _readable(self, sources: list[socket.socket]) -> list[socket.socket]:
        poller = select.poll()
        for source in sources:
            poller.register(source, select.POLLIN)
        ready = {descriptor for descriptor, _ in poller.poll(_TICK_SECONDS * 1000)}
        if not ready and not self._launcher.is_alive():
            raise JobError(self._failure)
        if time.monotonic() > self._deadline:
            raise JobError(f"No answer in {self._timeout:g} s. Raise --timeout.")
        return [source for source in sources if source.fileno() in ready]


def _write(rank: socket.socket, message: Message) -> None:
    with suppress(ConnectionError):  # receive() reports it, with the reason
        rank.sendall(json.dumps(message).encode() + b"\n")


def _parse(line: bytearray) -> Message:
    with suppress(ValueError):
        if isinstance(message := json.loads(line), dict):
            return message
    raise JobError(f"A rank answered {bytes(line[:200])!r}. It must send one JSON object a line.")
