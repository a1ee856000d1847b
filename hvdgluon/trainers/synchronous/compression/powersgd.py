"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): each matrix travels as two thin factors.

What the factors miss is added to the next step's gradient.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from hvdgluon.tensors.layout import Layout, Segment, allocate
from hvdgluon.trainers.synchronous.transfers import Peers, Transfer, Wait

_BLOCK = 1 << 14


class _Matrix(NamedTuple):
    segment: Segment
    left: slice
    right: slice

    def of(self, flat: np.ndarray) -> np.ndarray:
        return flat[self.segment.start : self.segment.stop].reshape(self.segment.spec.shape[0], -1)


class PowerSGD(Transfer):
    """The first round sums the left factors and the uncompressed rest, the second the right ones.

    Whatever all ranks must compute alike avoids BLAS, whose rounding depends on the CPU.
    """

    def __init__(self, peers: Peers, layout: Layout, flat: np.ndarray, rank: int) -> None:
        super().__init__(peers, layout, flat)
        self._rank = rank
        self._matrices: list[_Matrix] = []
        self._whole: list[tuple[slice, slice]] = []
        first = second = 0
        for segment in layout.segments.values():
            rows = segment.spec.shape[0]
            left, right = rank * rows, rank * segment.spec.size // rows
            if 2 * (left + right) > segment.spec.size:
                left = segment.end - segment.start
                self._whole.append((slice(segment.start, segment.end), slice(first, first + left)))
            else:
                matrix = _Matrix(segment, slice(first, first + left), slice(second, second + right))
                self._matrices.append(matrix)
                second += right
            first += left
        self._first = self._open(np.zeros(first, np.float32))
        self._second = self._open(np.zeros(max(second, 1), np.float32))
        self._random = np.random.RandomState(0).randn(second).astype(np.float32)
        self.memory |= {"residual": allocate(layout.length), "directions": self._random.copy()}
        self._corrected = allocate(layout.length)

    def send(self, wait: Wait) -> None:
        wait(len(self.flat))
        first = self._first.values
        for place, message in self._whole:
            first[message] = self.flat[place]
        with np.errstate(all="ignore"):  # what is not finite stays so, and the step reports it
            for matrix in self._matrices:
                corrected = matrix.of(self._corrected)
                np.add(matrix.of(self.flat), matrix.of(self.memory["residual"]), out=corrected)
                directions = self._factor(self.memory["directions"], matrix.right)
                self._factor(first, matrix.left)[:] = directions @ corrected.T
        self._first.start()

    def receive(self, param_indices: Collection[int]) -> None:
        first, second = self._complete(self._first), self._second.values
        with np.errstate(all="ignore"):
            for matrix in self._matrices:
                left = _orthonormalize(self._factor(first, matrix.left))
                self._factor(second, matrix.right)[:] = left @ matrix.of(self._corrected)
            self._second.start()
            for place, message in self._whole:
                self.flat[place] = first[message]
            self._complete(self._second)
            for matrix in self._matrices:
                left, right = self._factor(first, matrix.left), self._factor(second, matrix.right)
                _expand(left, right, matrix.of(self.flat))
        if np.isfinite(first).all() and np.isfinite(second).all():
            for matrix in self._matrices:
                if matrix.segment.spec.param_index in param_indices:
                    self._remember(matrix)

    def _remember(self, matrix: _Matrix) -> None:
        residual = matrix.of(self.memory["residual"])
        np.multiply(matrix.of(self.flat), -1 / len(self._peers.ranks), out=residual)
        residual += matrix.of(self._corrected)
        right = self._factor(self._second.values, matrix.right).astype(np.float64)
        lengths = np.sqrt(np.square(right).sum(axis=1, keepdims=True))
        # A direction that has become zero would stay zero, so it starts anew.
        fresh = self._factor(self._random, matrix.right)
        directions = np.divide(right, lengths, out=fresh.astype(np.float64), where=lengths > 0)
        self._factor(self.memory["directions"], matrix.right)[:] = directions

    def _factor(self, flat: np.ndarray, place: slice) -> np.ndarray:
        return flat[place].reshape(self._rank, -1)


def _orthonormalize(rows: np.ndarray) -> np.ndarray:
    """Gram-Schmidt, in place. A row that the earlier ones already span becomes zero."""
    exact = rows.astype(np.float64)
    floors = 1e-6 * np.sqrt(np.square(exact).sum(axis=1))
    for i, row in enumerate(exact):
        length = np.sqrt(np.square(row).sum())
        row *= 0 if length <= floors[i] else 1 / length
        exact[i + 1 :] -= (exact[i + 1 :] * row).sum(axis=1, keepdims=True) * row
    rows[:] = exact
    return rows


def _expand(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    step = max(1, _BLOCK // out.shape[1])
    for start in range(0, len(out), step):
        block, columns = out[start : start + step], left[:, start : start + step, None]
        np.multiply(columns[0], right[0], out=block)
        for column, row in zip(columns[1:], right[1:], strict=True):
            block += column * row
