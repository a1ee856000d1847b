"""A float32 table that the servers hold, split by rows. Only the rows that are named travel."""

import math
from collections.abc import Iterator, Sequence

import mxnet as mx
import numpy as np

from kvstore.client import Client
from kvstore.key_pool import Form
from kvstore.native import as_ndarray, as_numpy, row_sparse
from kvstore.placement import split_rows


class ShardedTable:
    """All workers build it together. A round ends when each has pushed, even if no rows."""

    def __init__(self, client: Client, shape: Sequence[int]) -> None:
        self._store = client.store
        self._row = tuple(shape[1:])
        self.shards = split_rows(shape[0], math.prod(self._row), client.servers)
        forms = [Form(s.server, s.stop - s.start, f"rows of {self._row}") for s in self.shards]
        self.keys, new = client.keys.lease(self, forms)
        self._shapes = [(shard.stop - shard.start, *self._row) for shard in self.shards]
        for i in new:
            zeros = np.zeros(self._shapes[i], np.float32)
            self._store.init(self.keys[i], row_sparse(np.arange(len(zeros)), zeros, zeros.shape))
        self._pulled = [mx.nd.sparse.zeros("row_sparse", s, mx.cpu()) for s in self._shapes]

    def push(self, ids: np.ndarray, values: np.ndarray) -> None:
        """`ids` ascend. It does not wait, but a later pull sees the round's result."""
        parts = zip(self._split(ids), self._shapes, strict=True)
        messages = [row_sparse(own, values[place], shape) for (own, place), shape in parts]
        self._store.push(self.keys, messages)

    def pull(self, ids: np.ndarray) -> np.ndarray:
        asked = []
        for key, out, (own, place) in zip(self.keys, self._pulled, self._split(ids), strict=True):
            if len(own):
                self._store.row_sparse_pull(key, out, row_ids=as_ndarray(own))
                asked.append((place, out))
        values = np.empty((len(ids), *self._row), np.float32)
        for place, out in asked:
            values[place].reshape(-1)[:] = as_numpy(out, values[place].size)
        return values

    def wait(self) -> None:
        """Until the servers have acted on this worker's last push."""
        self.pull(np.array([shard.start for shard in self.shards]))

    def _split(self, ids: np.ndarray) -> Iterator[tuple[np.ndarray, slice]]:
        """By shard: its own numbers for the rows, and their place in `ids`."""
        for _, start, stop in self.shards:
            place = slice(*np.searchsorted(ids, [start, stop]))
            yield ids[place] - start, place
