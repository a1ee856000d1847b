"""The sum of the ranks' sparse gradients, in two rounds: the row numbers, then the rows."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from hvdgluon.tensors.rows import Rows, SparseGradients, read_rows
from hvdgluon.trainers.base import TrainerContext
from kvstore import trace

_EXACT = 1 << 24  # float32 holds every whole number below it


class RowSum:
    """All tables share both rounds, with their rows numbered through."""

    def __init__(self, context: TrainerContext, gradients: SparseGradients) -> None:
        self._group, self._stats = context.group, context.stats
        self._gradients = gradients
        lengths = [spec.shape[0] for spec in gradients.specs.values()]
        self._first_rows = dict(zip(gradients.specs, np.cumsum([0, *lengths]), strict=False))
        self._own: dict[int, Rows] = {}

    def begin(self, param_indices: Collection[int]) -> int:
        """Returns this rank's number of rows, which `finish` needs of all ranks."""
        chosen = [i for i in self._first_rows if i in param_indices and self._group.size > 1]
        self._own = {index: read_rows(self._gradients.arrays[index]) for index in chosen}
        return sum(len(rows.ids) for rows in self._own.values())

    def finish(self, row_counts: Sequence[int], call: str) -> None:
        """Replace the gradients that `begin` has chosen with their sums."""
        if not self._own:
            return
        touched = np.unique(self._gather_ids(row_counts, call))
        ids, shapes = {}, {}
        for index in self._own:
            first, (length, *row) = self._first_rows[index], self._gradients.specs[index].shape
            ids[index] = touched[slice(*np.searchsorted(touched, [first, first + length]))] - first
            shapes[index] = (len(ids[index]), *row)
        sizes = list(map(math.prod, shapes.values()))
        flat = np.zeros(sum(sizes), np.float32)
        parts = zip(shapes.items(), np.split(flat, np.cumsum(sizes)), strict=False)
        sums = {index: Rows(ids[index], part.reshape(shape)) for (index, shape), part in parts}
        for index, own in self._own.items():
            sums[index].values[np.searchsorted(ids[index], own.ids)] = own.values
        self._sum(flat, "rows", call)
        for index, rows in sums.items():
            self._gradients.put(index, rows)

    def _gather_ids(self, row_counts: Sequence[int], call: str) -> np.ndarray:
        own = np.concatenate([rows.ids + self._first_rows[i] for i, rows in self._own.items()])
        digits = np.zeros((sum(row_counts), 2), np.float32)
        start = sum(row_counts[: self._group.rank])
        digits[start : start + len(own)] = np.stack(np.divmod(own, _EXACT), axis=1)
        self._sum(digits.reshape(-1), "row numbers", call)
        return digits.astype(np.int64) @ [_EXACT, 1]

    def _sum(self, values: np.ndarray, name: str, call: str) -> None:
        with trace.span("exchange", name, bytes=values.nbytes):
            self._group.sum_in_place(values, call)
        if not self._group.is_in_shared_memory:
            self._stats.count_bytes(sent=values.nbytes, received=values.nbytes)
