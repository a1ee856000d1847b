"""A ps-lite server that sums by default, and runs the services that workers install."""

import base64
import binascii
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import mxnet as mx
import numpy as np

from kvstore import commands, mailbox, native, trace
from kvstore.heap import keep_freed_memory


class Service(Protocol):
    """Lives on one server and decides what the pushes to its keys do."""

    def served_keys(self) -> Iterable[int]: ...

    def receive(self, key: int, pushed: np.ndarray, stored: np.ndarray) -> None:
        """Take a push: the workers' sum, or one worker's values on an asynchronous store.

        Pulls read `stored`, which the service may keep and write to later. Pushes to a table come
        as a sparse NDArray.
        """


class Server:
    def __init__(self, store: mx.kv.KVStore, secret: bytes) -> None:
        self._store = store
        self._secret = secret
        self._last_request: dict[int, int] = {}
        self._services: dict[int, Service] = {}
        self._routes: dict[int, Service] = {}
        self._stored: dict[int, np.ndarray] = {}
        self._mailbox_keys: list[int] = []
        self._uploads: dict[int, list[bytes]] = {}
        self._answers: dict[int, bytes] = {}
        self._notes: dict[Any, Any] = {}
        self._asynchronous = False
        self._partial_sums: dict[int, tuple[int, np.ndarray]] = {}

    def run(self) -> None:
        keep_freed_memory()
        native.run_server(self._store, self._on_command)

    def _on_command(self, body: bytes) -> None:
        with _failure_ends_server():
            try:
                signed = base64.b64decode(body, validate=True)
                worker, request, action, arguments = commands.verify(self._secret, signed)
            except (binascii.Error, commands.BadSignature):
                self._reject(body)
                return
            if request > self._last_request.get(worker, 0):  # a recorded command is not replayed
                self._last_request[worker] = request
                with trace.span("commands", action, worker=worker):
                    getattr(self, f"_{action}")(worker, *arguments)

    def _reject(self, body: bytes) -> None:
        if not self._mailbox_keys and b"mxnet.optimizer" in body:
            # Going on would hand this script the gradient sum in place of its weights.
            _fail(
                "The script sent its optimizer unsigned, as a stock gluon.Trainer does. "
                "Launch with --drop-in to run it on hvdgluon, or with --stock-servers."
            )
        print("Ignored a command that was not signed with the job's secret.", file=sys.stderr)

    def _on_push(self, key: int, pushed: mx.nd.NDArray, stored: mx.nd.NDArray) -> None:
        with _failure_ends_server():
            if pushed.stype != "default" and key in self._routes:
                self._routes[key].receive(key, pushed, native.as_numpy(stored))
                return
            if pushed.stype != "default":
                pushed.copyto(stored).wait_to_read()
                return
            if key not in self._stored:
                self._stored[key] = native.as_numpy(stored)
            values = native.as_numpy(pushed)
            if key in self._routes:
                self._routes[key].receive(key, values, self._stored[key])
            elif self._asynchronous:
                self._add_to_round(key, values)
            else:
                self._stored[key][:] = values

    def _add_to_round(self, key: int, values: np.ndarray) -> None:
        count, total = self._partial_sums.pop(key, (0, None))
        total = values.copy() if total is None else np.add(total, values, out=total)
        if count + 1 == self._store.num_workers:
            self._stored[key][:] = total
        else:
            self._partial_sums[key] = (count + 1, total)

    def _on_traced_push(self, key: int, pushed: mx.nd.NDArray, stored: mx.nd.NDArray) -> None:
        with trace.span("pushes", "push", key=key):
            self._on_push(key, pushed, stored)

    # The commands. Each takes the worker that sent it first.

    def _greet(self, worker: int, mailbox_keys: list[int], asynchronous: bool) -> None:
        self._mailbox_keys = mailbox_keys
        self._asynchronous = asynchronous
        native.on_push(self._store, self._on_traced_push if trace.ENABLED else self._on_push)

    def _note(self, worker: int, name: Any, value: Any) -> None:
        self._notes[name] = value

    def _read_notes(self, worker: int) -> None:
        self._answer(worker, lambda: self._notes)

    def _upload(self, worker: int, part: bytes) -> None:
        self._uploads.setdefault(worker, []).append(part)

    def _tell(self, worker: int, service: int, method: str, arguments: tuple) -> None:
        getattr(self._services[service], method)(*arguments)

    def _install(self, worker: int, service: int, import_path: list[str]) -> None:
        def install() -> None:
            # The user's own classes come from the modules that the worker found them in.
            sys.path.extend(folder for folder in import_path if folder not in sys.path)
            build = commands.verify(self._secret, b"".join(self._uploads.pop(worker)))
            self._services[service] = installed = build(self._store.rank)
            self._routes.update(dict.fromkeys(installed.served_keys(), installed))

        self._answer(worker, install)

    def _release(self, worker: int, keys: list[int]) -> None:
        """The keys sum again, and the services that they belonged to are dropped."""
        ended = [self._routes.pop(key) for key in keys if key in self._routes]
        self._services = {n: s for n, s in self._services.items() if s not in ended}

    def _ask(self, worker: int, service: int, method: str, arguments: tuple) -> None:
        self._answer(worker, lambda: getattr(self._services[service], method)(*arguments))

    def _answer(self, worker: int, work: Callable[[], Any]) -> None:
        try:
            self._answers[worker] = commands.sign(self._secret, (True, work()))
        except Exception as error:
            self._answers[worker] = commands.sign(self._secret, (False, repr(error)))

    def _post(self, worker: int, servers: list[int], request: int, page: int) -> None:
        if self._store.rank in servers:
            box = self._stored[self._mailbox_keys[self._store.rank]]
            mailbox.write_page(box, (worker, request, page), self._answers[worker])

    def _forget(self, worker: int) -> None:
        del self._answers[worker]


@contextmanager
def _failure_ends_server() -> Iterator[None]:
    """MXNet swallows what a callback raises, and the workers would train on."""
    try:
        yield
    except BaseException:
        _fail(traceback.format_exc())


def _fail(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
    os._exit(1)
