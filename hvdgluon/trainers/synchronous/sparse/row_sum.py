"""The sum of the ranks' sparse gradients, in two rounds: the row numbers, then the rows.

Where there are few rows, a round costs more than its bytes, and both go in one.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np

from hvdgluon.tensors.rows import Rows, SparseGradients
from hvdgluon.trainers.base import TrainerContext
from kvstore import trace

_EXACT = 1 << 24  # float32 holds every whole number below it
_FEW_VALUES = 1 << 13


def sum_rows(
    context: TrainerContext,
    gradients: SparseGradients,
    param_indices: Collection[int],
    row_counts: Sequence[int],
) -> None:
    """Replace these gradients with their sums. `row_counts` tells how many rows each rank has."""
    if param_indices and any(row_counts):
        _RowSum(context, gradients, param_indices).run(row_counts, "step")


class _RowSum:
    """All tables share both rounds, with their rows numbered through."""

    def __init__(
        self, context: TrainerContext, gradients: SparseGradients, param_indices: Collection[int]
    ) -> None:
        self._group, self._stats = context.group, context.stats
        self._gradients = gradients
        lengths = [spec.shape[0] for spec in gradients.specs.values()]
        self._first_rows = dict(zip(gradients.specs, np.cumsum([0, *lengths]), strict=False))
        self._own = {i: gradients.rows(i) for i in gradients.specs if i in param_indices}
        self._dtype = np.result_type(np.float32, *(spec.dtype for spec in gradients.specs.values()))

    def run(self, row_counts: Sequence[int], call: str) -> None:
        widest = max(math.prod(spec.shape[1:]) for spec in self._gradients.specs.values())
        if sum(row_counts) * widest <= _FEW_VALUES:
            all_ids, all_values = self._gather(row_counts, widest, call)
            _, sums = self._zero_sums(all_ids)
            for index, (ids, values) in sums.items():
                own_ids, chosen = self._rows_of(index, all_ids)
                matrix = values.reshape(len(ids), math.prod(values.shape[1:]))
                addends = all_values[chosen, : matrix.shape[1]]
                with np.errstate(all="ignore"):  # the step reports a sum that is not finite
                    np.add.at(matrix, np.searchsorted(ids, own_ids), addends)
        else:
            flat, sums = self._zero_sums(self._gather(row_counts, 0, call)[0])
            for index, (ids, values) in sums.items():
                values[np.searchsorted(ids, self._own[index].ids)] = self._own[index].values
            self._sum(flat, "rows", call)
        for index, rows in sums.items():
            self._gradients.put(index, rows)

    def _rows_of(self, index: int, all_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of one table, by its own numbers, and a mask of their places."""
        ids = all_ids - self._first_rows[index]
        chosen = (ids >= 0) & (ids < self._gradients.specs[index].shape[0])
        return ids[chosen], chosen

    def _zero_sums(self, all_ids: np.ndarray) -> tuple[np.ndarray, dict[int, Rows]]:
        """One buffer, and in it a row for each that some rank has touched."""
        ids = {index: np.unique(self._rows_of(index, all_ids)[0]) for index in self._own}
        shapes = [(len(ids[index]), *self._gradients.specs[index].shape[1:]) for index in ids]
        ends = np.cumsum(list(map(math.prod, shapes)))
        flat = np.zeros(ends[-1], self._dtype)
        parts = map(np.reshape, np.split(flat, ends[:-1]), shapes)
        return flat, {index: Rows(ids[index], part) for index, part in zip(ids, parts, strict=True)}

    def _gather(
        self, row_counts: Sequence[int], width: int, call: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """All ranks' row numbers and, unless `width` is 0, their rows."""
        lines = np.zeros((sum(row_counts), 2 + width), self._dtype if width else np.float32)
        start = sum(row_counts[: self._group.rank])
        for index, (ids, values) in self._own.items():
            own, start = lines[start : start + len(ids)], start + len(ids)
            own[:, 0], own[:, 1] = np.divmod(ids + self._first_rows[index], _EXACT)
            if width and len(ids):
                own[:, 2 : 2 + values[0].size] = values.reshape(len(ids), -1)
        self._sum(lines.reshape(-1), "rows" if width else "row numbers", call)
        return lines[:, :2].astype(np.int64) @ [_EXACT, 1], lines[:, 2:]

    def _sum(self, values: np.ndarray, name: str, call: str) -> None:
        with trace.span("exchange", name, bytes=values.nbytes):
            self._group.sum_in_place(values, call)
        if not self._group.is_in_shared_memory:
            self._stats.count_bytes(sent=values.nbytes, received=values.nbytes)
