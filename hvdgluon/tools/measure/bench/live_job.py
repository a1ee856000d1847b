"""A contender's job, kept alive between its turns and frozen while others are timed."""

import json
import os
import select
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil

from hvdgluon.errors import HvdgluonError, JobError
from hvdgluon.launch import JobSpec, run_job
from hvdgluon.tools.measure.bench.contenders import External
from hvdgluon.tools.measure.bench.settings import Settings
from hvdgluon.tools.measure.contenders import Contender, job_of, own_module

SOCKET_VARIABLE = "HVDGLUON_BENCH_SOCKET"
# The engines' time-outs keep running while a job is frozen. The benchmark has its own.
_ENGINE_TIMEOUT_SECONDS = str(7 * 24 * 3600)
_TICK_SECONDS = 0.05
_EXPLANATION_SECONDS = 15

Message = dict[str, Any]


class LiveJob:
    """Starts the job. Each `send` is followed by one `receive`. Always `close` it."""

    def __init__(self, contender: Contender, settings: Settings) -> None:
        self.contender = replace(contender, workers=settings.workers, bandwidth=settings.bandwidth)
        self._settings = settings
        self._folder = tempfile.TemporaryDirectory(prefix="hvdgluon-bench-")
        # A socket in the file system also reaches ranks in the network lab's namespaces.
        self._address = os.path.join(self._folder.name, "orders")
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self._address)
        self._listener.listen(settings.workers)
        self._ranks: list[socket.socket] = []
        self._frozen: list[psutil.Process] = []
        self._failure = "The contender exited before it had answered."
        self._launcher = threading.Thread(target=self._launch, daemon=True)
        self._launcher.start()

    def send(self, order: Message) -> None:
        """Wake the job, and give every rank the order."""
        deadline = time.monotonic() + self._settings.timeout
        while len(self._ranks) < self._settings.workers:
            self._await(self._listener, deadline)
            self._ranks.append(self._listener.accept()[0])
        _signal(self._frozen, signal.SIGCONT)
        self._frozen = []
        whole = {**order, "contender": asdict(self.contender), "workers": self._settings.workers}
        for rank in self._ranks:
            with suppress(ConnectionError):  # receive() reports it, with the reason
                rank.sendall(json.dumps(whole).encode() + b"\n")

    def receive(self, meanwhile: Callable[[], object] = lambda: None) -> list[Message]:
        """Every rank's answer, after which the job is frozen. Raises `JobError` if it failed."""
        deadline = time.monotonic() + self._settings.timeout
        answers = [self._read(rank, deadline, meanwhile) for rank in self._ranks]
        # An idle Horovod rank wakes every millisecond, which would slow whoever is on turn.
        self._frozen = self.processes()
        _signal(self._frozen, signal.SIGSTOP)
        return answers

    def ask(self, order: Message, meanwhile: Callable[[], object] = lambda: None) -> list[Message]:
        self.send(order)
        return self.receive(meanwhile)

    def processes(self) -> list[psutil.Process]:
        """All but the launcher's keepers, which must stay awake to end the job if we are killed."""
        found = []
        for keeper in psutil.Process().children():
            with suppress(psutil.Error, OSError):
                if keeper.environ().get(SOCKET_VARIABLE) == self._address:
                    found += keeper.children(recursive=True)
        return found

    def close(self) -> None:
        while self._launcher.is_alive():  # it may still be starting processes
            _signal(self.processes(), signal.SIGKILL)
            self._launcher.join(_TICK_SECONDS)
        for connection in (*self._ranks, self._listener):
            connection.close()
        self._folder.cleanup()

    def _launch(self) -> None:
        try:
            run_job(self._spec(), output=lambda line: None)
        except HvdgluonError as error:
            self._failure = str(error)

    def _spec(self) -> JobSpec:
        contender = self.contender
        worker = own_module("bench.worker")
        command = contender.command if isinstance(contender, External) else worker
        env = {
            SOCKET_VARIABLE: self._address,
            "HOROVOD_GLOO_TIMEOUT_SECONDS": _ENGINE_TIMEOUT_SECONDS,
            "HOROVOD_STALL_CHECK_DISABLE": "1",
            "HVDGLUON_TIMEOUT_SECONDS": _ENGINE_TIMEOUT_SECONDS,
        }
        return job_of(contender, command, Path(self._folder.name), env)

    def _read(
        self, rank: socket.socket, deadline: float, meanwhile: Callable[[], object]
    ) -> Message:
        line = b""
        while not line.endswith(b"\n"):
            self._await(rank, deadline, meanwhile)
            received = b""
            with suppress(ConnectionError):
                received = rank.recv(1 << 20)
            if not received:
                self._launcher.join(_EXPLANATION_SECONDS)
                raise JobError(self._failure)
            line += received
        with suppress(ValueError):
            if isinstance(answer := json.loads(line), dict):
                return answer
        raise JobError(f"A rank answered {line[:200]!r}. It must send one JSON object a line.")

    def _await(
        self, source: socket.socket, deadline: float, meanwhile: Callable[[], object] = lambda: None
    ) -> None:
        poller = select.poll()
        poller.register(source, select.POLLIN)
        while not poller.poll(_TICK_SECONDS * 1000):
            if not self._launcher.is_alive():
                raise JobError(self._failure)
            if time.monotonic() > deadline:
                raise JobError(f"No answer in {self._settings.timeout:g} s. Raise --timeout.")
            meanwhile()


def _signal(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
