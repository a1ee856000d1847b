"""An open accumulation window in a checkpoint: the ranks' sum, so that any job can finish it."""

from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from hvdgluon.comm.group import Group
from hvdgluon.tensors.passes import ParameterWatch
from hvdgluon.tensors.rows import Rows, add_rows, read_rows
from hvdgluon.trainers.base import TrainerContext
from hvdgluon.trainers.synchronous import sums
from hvdgluon.trainers.synchronous.accumulator import Accumulator, adds
from hvdgluon.trainers.synchronous.decision import Counting
from kvstore.native import row_sparse

_CALL = "save_checkpoint"
_NO_WINDOW = {"batches": 0, "weight": 0.0, "gradients": [], "left_over": []}


def gather_window(
    context: TrainerContext,
    accumulator: Accumulator,
    watch: ParameterWatch,
    counting: Counting,
    keeps_left_over: bool,
) -> dict[str, Any] | None:
    """Without a batch that the trainer's own window has not counted yet. All ranks call it.

    With grad_req='add', a gradient that an update has used is left over until it is cleared.
    """
    group, dense, left_over = context.group, {}, []
    for index, parameter in enumerate(context.parameters):
        if not adds(parameter):
            continue
        sums.make_local(parameter)
        arrays = watch.gradients.get(index, parameter.list_grad())
        values = sum((array.asnumpy() for array in arrays), np.zeros((), np.float32))
        if arrays and not watch.is_fresh(index) and keeps_left_over and values.any():
            left_over.append(index)
        if arrays and (watch.is_fresh(index) or index in left_over):
            dense[index] = values.astype(np.promote_types(values.dtype, np.float32))
    forms = {index: (values.shape, values.dtype.name) for index, values in dense.items()}
    sparse = {index: read_rows(total) for index, total in accumulator.sparse_sums.items()}
    fresh = [index for index in dense if index not in left_over]
    own = (accumulator.batches, accumulator.sample_count, forms, sparse, fresh)
    batches, counts, all_forms, all_rows, all_fresh = zip(*group.allgather(own, _CALL), strict=True)
    forms = {index: form for known in all_forms for index, form in known.items()}
    if not forms and not any(batches):
        return None
    gradients = {i: {"rows": None, "values": v} for i, v in _sum_dense(group, dense, forms).items()}
    for index in set().union(*all_rows):
        ids, values = add_rows([Rows(*known[index]) for known in all_rows if index in known])
        gradients[index] = {"rows": ids, "values": values}
    only_left_over = set(forms).difference(*all_fresh)
    return {
        "length": accumulator.length,
        "batches": max(batches),
        "weight": counting.total({}, dict(enumerate(counts))),
        "gradients": [gradients.get(index) for index in context.order],
        "left_over": [place for place, i in enumerate(context.order) if i in only_left_over],
    }


def load_window(
    context: TrainerContext, accumulator: Accumulator, counting: Counting, saved: Any
) -> None:
    """Rank 0 takes the whole sum."""
    rank, order, saved = context.group.rank, context.order, saved or _NO_WINDOW
    pairs = zip(order, saved["gradients"] if rank == 0 else (), strict=False)
    accumulator.refill(
        saved["batches"],
        counting.share(saved["weight"], rank),
        {
            index: _as_array(context.parameters[index], **stored)
            for index, stored in pairs
            if stored
        },
        {order[place] for place in saved["left_over"]},
    )


def _sum_dense(
    group: Group, own: dict[int, np.ndarray], forms: dict[int, tuple[tuple, str]]
) -> dict[int, np.ndarray]:
    totals = {}
    for index, (shape, dtype) in sorted(forms.items()):
        totals[index] = own[index] if index in own else np.zeros(shape, dtype)
        group.sum_in_place(totals[index].reshape(-1), _CALL)
    return totals


def _as_array(parameter: Any, rows: np.ndarray | None, values: np.ndarray) -> NDArray:
    values = values.astype(parameter.dtype)
    if rows is None:
        return mx.nd.array(values, mx.cpu(), values.dtype)
    return row_sparse(rows, values, parameter.shape)
