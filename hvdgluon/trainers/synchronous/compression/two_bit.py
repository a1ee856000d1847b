"""MXNet's 2-bit quantisation: each value is sent as -threshold, 0 or +threshold.

MXNet's own version is a setting of the whole store, which would quantise the headers too, and
its sums come back uncompressed.
"""

from collections.abc import Collection

import numpy as np

from hvdgluon.tensors.layout import Layout, allocate
from hvdgluon.trainers.synchronous.transfers import Peers, Transfer, Wait

_EXACT_BITS = 24  # float32 adds whole numbers exactly up to 2**24


class TwoBit(Transfer):
    """Each code gets enough bits for its sum over the ranks, and several share one float32."""

    def __init__(self, peers: Peers, layout: Layout, flat: np.ndarray, threshold: float) -> None:
        super().__init__(peers, layout, flat)
        self._threshold = np.float32(threshold)
        self._bits = (2 * len(peers.ranks)).bit_length()
        rows = _EXACT_BITS // self._bits
        self._codes = np.zeros((rows, -(-layout.length // rows)), np.int32)
        # The last value says that a gradient was not finite, which no code could.
        self._words = self._open(np.zeros(self._codes.shape[1] + 1, np.float32))
        self.memory["residual"] = allocate(layout.length)
        self._unsent = allocate(layout.length)

    def send(self, wait: Wait) -> None:
        wait(len(self.flat))
        with np.errstate(all="ignore"):
            unsent = np.add(self.flat, self.memory["residual"], out=self._unsent)
            signs = (unsent >= self._threshold).astype(np.int8) - (unsent <= -self._threshold)
            unsent -= signs * self._threshold
        self._codes.reshape(-1)[: len(signs)] = signs + 1
        self._words.values[:-1] = sum(row << self._bits * i for i, row in enumerate(self._codes))
        self._words.values[-1] = not np.isfinite(unsent).all()
        self._words.start()

    def receive(self, param_indices: Collection[int]) -> None:
        words = self._complete(self._words).astype(np.int32)
        if words[-1]:
            # Not in the padding: no step rewrites that, so it would spoil every later one.
            for segment in self._layout.segments.values():
                self.flat[segment.span] = np.nan
            return
        for i, row in enumerate(self._codes):
            np.bitwise_and(words[:-1] >> self._bits * i, (1 << self._bits) - 1, out=row)
        self.flat[:] = self._codes.reshape(-1)[: len(self.flat)] - len(self._peers.ranks)
        self.flat *= self._threshold
        self._codes.reshape(-1)[len(self.flat) :] = 0  # or the padding would grow with each sum
        for start, stop in self._layout.runs(param_indices):
            self.memory["residual"][start:stop] = self._unsent[start:stop]
