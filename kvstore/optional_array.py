"""A sum to which only some workers contribute.

A synchronous server waits for a push from every worker. A sparse push with no rows counts as one
and carries no data, so each chunk is the single row of a sparse key.
"""

import mxnet as mx
import numpy as np

from kvstore import native
from kvstore.client import Client
from kvstore.key_pool import Form


class OptionalArray:
    def __init__(self, client: Client, values: np.ndarray, takes_part: bool) -> None:
        chunks = client.spread(len(values))
        self._store = client.store
        self._takes_part = takes_part
        forms = [Form(c.server, c.stop - c.start, f"sparse {values.dtype}") for c in chunks]
        self._keys, new = client.keys.lease(self, forms)
        self._rows = [values[c.start : c.stop].reshape(1, -1) for c in chunks]
        self._only_row = mx.nd.zeros(1, ctx=mx.cpu(), dtype="int64")
        if new:
            rows = [_filled(self._rows[i]) for i in new]
            self._store.init([self._keys[i] for i in new], rows)
        create = _filled if takes_part else _empty
        self.messages = [create(row) for row in self._rows]

    def push_and_pull(self) -> None:
        if not self._takes_part:
            self._store.push(self._keys, self.messages)
            return
        for message, row in zip(self.messages, self._rows, strict=True):
            native.as_numpy(message)[:] = row
        self._store.push(self._keys, self.messages)
        for key, message in zip(self._keys, self.messages, strict=True):
            self._store.row_sparse_pull(key, message, row_ids=self._only_row)

    def wait(self) -> None:
        for message, row in zip(self.messages, self._rows, strict=True):
            if self._takes_part:
                row[:] = native.as_numpy(message)
            else:
                native.wait_to_write(message)


def _filled(row: np.ndarray) -> mx.nd.NDArray:
    """Casting to sparse would drop a row of zeros."""
    return native.row_sparse(np.zeros(1, np.int64), row, row.shape)


def _empty(row: np.ndarray) -> mx.nd.NDArray:
    return native.row_sparse(np.zeros(0, np.int64), row[:0], row.shape)
