"""Sums by MXNet's ps-lite parameter servers."""

import os
from collections.abc import Sequence

import mxnet as mx
import numpy as np

from hvdgluon.comm.backends.base import Backend, Channel
from hvdgluon.comm.backends.stall_log import ServerStallLog
from hvdgluon.errors import UsageError
from kvstore.client import Client
from kvstore.optional_array import OptionalArray
from kvstore.placement import Chunk


class _Round(Channel):
    """A synchronous server answers once it has every worker's push."""

    def __init__(self, client: Client, values: np.ndarray, chunks: Sequence[Chunk]) -> None:
        self.values = values
        self._client = client
        self._array = client.array(values, chunks)
        self.arrays = self._array.lanes

    def start(self) -> None:
        self._array.push_and_pull()

    def wait(self) -> None:
        self._array.wait()


class _RoundWithBarrier(_Round):
    """An asynchronous server answers at once, so the workers meet before they pull."""

    def start(self) -> None:
        self._array.push()

    def wait(self) -> None:
        self._array.wait()
        self._client.barrier()
        self._array.pull()
        self._array.wait()


class _RoundAmongSome(Channel):
    def __init__(self, client: Client, values: np.ndarray, takes_part: bool) -> None:
        self.values = values
        self._array = OptionalArray(client, values, takes_part)
        self.arrays = self._array.messages

    def start(self) -> None:
        self._array.push_and_pull()

    def wait(self) -> None:
        self._array.wait()


class KVStoreBackend(Backend):
    name = "kvstore"

    def __init__(self, mode: str) -> None:
        self._client = Client(mode)
        if self._client.asynchronous:
            self.servers('init(kvstore="dist_async")')
        # ps-lite orders its ranks by host name and port, which no user chose.
        self.rank = int(os.environ.get("HVDGLUON_RANK", self._client.rank))
        self.size = self._client.workers
        self.stall_log = ServerStallLog(self._client) if self._client.has_own_servers else None
        self.asynchronous = self._client.asynchronous
        self.sums_among_some = not self.asynchronous
        if self._client.has_own_servers and not self.asynchronous:
            self.own_servers = self._client

    def open(self, values: np.ndarray) -> Channel:
        return self._open(values, self._client.spread(len(values)))

    def open_small(self, values: np.ndarray) -> Channel:
        return self._open(values, [Chunk(0, 0, len(values))])

    def _open(self, values: np.ndarray, chunks: Sequence[Chunk]) -> Channel:
        kind = _RoundWithBarrier if self._client.asynchronous else _Round
        return kind(self._client, values, chunks)

    def open_among(self, values: np.ndarray, ranks: Sequence[int]) -> Channel:
        return _RoundAmongSome(self._client, values, self.rank in ranks)

    def unused_buffers(self) -> list[int]:
        unused = self._client.keys.unused()
        mx.nd.waitall()  # a dropped asynchronous trainer's last push may still be on its way
        return unused

    def reuse_buffers(self, buffers: list[int]) -> None:
        self._client.recycle(buffers)

    def close(self) -> None:
        self._client.close()

    def servers(self, wanted_by: str) -> Client:
        if not self._client.has_own_servers:
            raise UsageError(
                f"{wanted_by} needs hvdgluon's own servers, but this job has stock ones, which "
                "only sum. Leave it out, or launch with `hvdgluon run` or launch.py."
            )
        return self._client
