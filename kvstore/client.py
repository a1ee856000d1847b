"""A worker's side of the store: chunked arrays, and commands to our own servers."""

import base64
import math
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kvstore import commands, mailbox, native
from kvstore.heap import keep_freed_memory
from kvstore.key_pool import Form, KeyPool
from kvstore.placement import MAX_CHUNK, Chunk, chunk_size, chunks_in_flight, equal_chunks
from kvstore.server import Service

_PROBE_VALUES = 1 << 16
_UPLOAD_BYTES = 8 << 20


class ServerError(RuntimeError):
    """A server could not do what it was asked."""


class ChunkedArray:
    """A flat array whose chunks are keys. Every transfer is in place, and ends with `wait`."""

    def __init__(self, client: "Client", values: np.ndarray, chunks: Sequence[Chunk]) -> None:
        self.values = values
        self.chunks = list(chunks)
        forms = [Form(c.server, c.stop - c.start, values.dtype.name) for c in chunks]
        self.keys, new = client.keys.lease(self, forms)
        self._store = client.store
        # Slices of one NDArray take turns in MXNet's engine, which bounds the chunks in flight.
        in_flight = client.chunks_in_flight * len({chunk.server for chunk in chunks})
        lanes = [native.as_ndarray(values) for _ in range(min(len(chunks), in_flight))]
        self.lanes = lanes
        self._only_pushed = False
        self._parts = [lanes[i % len(lanes)][c.start : c.stop] for i, c in enumerate(chunks)]
        if new:
            self._store.init([self.keys[i] for i in new], [self._parts[i] for i in new])

    def push(self) -> None:
        self._store.push(self.keys, self._parts)
        self._only_pushed = True

    def pull(self) -> None:
        self._store.pull(self.keys, out=self._parts)
        self._only_pushed = False

    def push_and_pull(self, chunks: slice = slice(None)) -> None:
        self._store.pushpull(self.keys[chunks], self._parts[chunks])
        self._only_pushed = False

    def wait(self) -> None:
        """Waiting for a reader, as a push is, costs two more hand-offs between threads."""
        for lane in self.lanes:
            if self._only_pushed:
                native.wait_to_write(lane)
            else:
                lane.wait_to_read()
        self._only_pushed = False


class Client:
    """All workers construct it, and call `array`, in the same order. Commands are one's own."""

    def __init__(self, mode: str) -> None:
        # Placement is ours, so ps-lite must not split a key.
        os.environ["MXNET_KVSTORE_BIGARRAY_BOUND"] = str(2**31 - 1)
        keep_freed_memory()
        self.store = native.open_store(mode)
        self.asynchronous = "async" in self.store.type
        self.rank: int = self.store.rank
        self.workers: int = self.store.num_workers
        self.servers = int(os.environ["DMLC_NUM_SERVER"])
        self.keys = KeyPool(self.servers)
        self._secret = commands.job_secret()
        self._requests = 0
        self._commanding = threading.RLock()
        self.chunk_size, self.chunks_in_flight = MAX_CHUNK, chunks_in_flight(0)
        if self.has_own_servers:
            self._open_mailboxes()
        if not self.asynchronous:
            round_trip, seconds = (self._time_a_sum(values) for values in (1, _PROBE_VALUES))
            self.chunk_size = chunk_size(2 * self.workers * 4 * _PROBE_VALUES / seconds)
            self.chunks_in_flight = chunks_in_flight(round_trip)

    @property
    def has_own_servers(self) -> bool:
        return self._secret is not None

    def array(self, values: np.ndarray, chunks: Sequence[Chunk] | None = None) -> ChunkedArray:
        """Give `values` keys, by default in equal chunks. A reused key holds an old value."""
        return ChunkedArray(self, values, self.spread(len(values)) if chunks is None else chunks)

    def spread(self, length: int) -> list[Chunk]:
        return equal_chunks(length, range(self.servers), self.chunk_size)

    def recycle(self, keys: list[int]) -> None:
        """Free keys that no worker uses any more. All call it, and meet before the next `array`."""
        self.keys.recycle(keys)
        if self.has_own_servers and self.rank == 0:
            self._command("release", keys)

    def barrier(self) -> None:
        native.barrier(self.store)

    def install(self, service: int, build: Callable[[int], Service]) -> None:
        """Have each server run `build(its index)`, replacing any service of that number."""
        assert self._secret is not None
        signed = commands.sign(self._secret, build)
        with self._commanding:
            for start in range(0, len(signed), _UPLOAD_BYTES):
                self._command("upload", signed[start : start + _UPLOAD_BYTES])
            self._collect(self._command("install", service, sys.path))

    def tell(self, service: int, method: str, *arguments: Any) -> None:
        """Call a service's method on every server. A failure there ends the job."""
        self._command("tell", service, method, arguments)

    def ask(self, service: int, method: str, *arguments: Any) -> list[Any]:
        """Call a service's method on every server, and return the results in their order."""
        with self._commanding:
            return self._collect(self._command("ask", service, method, arguments))

    def leave_note(self, name: Any, value: Any) -> None:
        self._command("note", name, value)

    def read_notes(self) -> dict[Any, Any]:
        """The latest value under each name, whichever worker left it."""
        with self._commanding:
            return self._collect(self._command("read_notes"))[0]

    def close(self) -> None:
        native.close_store(self.store)

    def _time_a_sum(self, values: int) -> float:
        """Seconds, the same figure on all workers."""
        probe = self.array(np.zeros(values, np.float32), [Chunk(0, 0, values)])
        quickest = math.inf
        for attempt in range(4):
            probe.values[0] = quickest if attempt else 0
            started = time.perf_counter()
            probe.push_and_pull()
            probe.wait()
            quickest = min(quickest, time.perf_counter() - started)
        return float(probe.values[0]) / self.workers

    def _open_mailboxes(self) -> None:
        size = mailbox.VALUES
        self._mailboxes = [
            self.array(np.zeros(size, np.float32), [Chunk(server, 0, size)])
            for server in range(self.servers)
        ]
        self._command("greet", [box.keys[0] for box in self._mailboxes], self.asynchronous)
        # A server can reach a key's memory only once the key has been pushed to.
        for box in self._mailboxes:
            box.push()
            box.wait()
        self.barrier()

    def _command(self, action: str, *arguments: Any) -> int:
        assert self._secret is not None
        with self._commanding:
            self._requests += 1
            signed = commands.sign(self._secret, (self.rank, self._requests, action, arguments))
            native.send_command(self.store, base64.b64encode(signed).decode())
            return self._requests

    def _collect(self, request: int) -> list[Any]:
        assert self._secret is not None
        pages: list[list[bytes]] = [[] for _ in range(self.servers)]
        unfinished = set(range(self.servers))
        while unfinished:
            page = min(len(pages[server]) for server in unfinished)
            due = sorted(server for server in unfinished if len(pages[server]) == page)
            self._command("post", due, request, page)
            for server in due:
                self._mailboxes[server].pull()
            for server in due:
                box = self._mailboxes[server]
                box.wait()
                found = mailbox.read_page(box.values, (self.rank, request, page))
                if found is None:
                    # Another worker is reading too; an uneven pause takes the two out of step.
                    time.sleep(random.SystemRandom().uniform(0, 0.002 * self.workers))
                    continue
                pages[server].append(found[0])
                if found[1]:
                    unfinished.remove(server)
        self._command("forget")
        answers = [commands.verify(self._secret, b"".join(parts)) for parts in pages]
        for server, (succeeded, result) in enumerate(answers):
            if not succeeded:
                raise ServerError(f"server {server} raised {result}")
        return [result for _, result in answers]
