"""The state that Gluon's trainer, its optimizer and AMP keep outside their arrays."""

from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import mxnet as mx
from mxnet.gluon import Trainer
from mxnet.optimizer import Optimizer

COUNT_ATTRIBUTES = ("_all_index_update_counts", "_index_update_count")


def unwrap(optimizer: Any) -> Any:
    """The optimizer inside a DistributedOptimizer, Horovod's or ours, as it was before wrapping.

    The wrapper would sum the gradients a second time.
    """
    while is_distributed(optimizer):
        own = vars(optimizer)
        if own.get("_average_in_framework"):  # Horovod has put its mean into rescale_grad
            predivide = own["_gradient_predivide_factor"]
            own["_optimizer"].rescale_grad *= own["_process_set"].size() / predivide
            own.update(_average_in_framework=False, _postscale_factor=predivide)
        optimizer = own["_optimizer"]
    return optimizer


def is_distributed(optimizer: Any) -> bool:
    """By name, because Horovod need not be installed."""
    return any(
        kind.__name__ == "DistributedOptimizer"
        and kind.__module__.startswith(("horovod.", "hvdgluon."))
        for kind in type(optimizer).__mro__
    )


def update_counts(optimizer: Optimizer) -> dict[int, int]:
    """How often each parameter has been updated. Adam's bias correction depends on it."""
    return optimizer._index_update_count


def set_update_counts(optimizer: Optimizer, counts: dict[int, int]) -> None:
    optimizer._index_update_count = counts
    optimizer._all_index_update_counts = {0: counts}


def count_on_device(optimizer: Optimizer, device_id: int) -> None:
    """Counts are kept per device, and would start anew wherever the weights moved."""
    optimizer._all_index_update_counts = {device_id: optimizer._index_update_count}


def count_update(optimizer: Optimizer, indices: Iterable[int]) -> None:
    """Advance the counts for an update that is computed elsewhere."""
    counts, first = optimizer._index_update_count, optimizer.begin_num_update
    advanced = {index: counts.get(index, first) + 1 for index in indices}
    counts.update(advanced)
    optimizer.num_update = max(optimizer.num_update, *advanced.values())


def count_and_rates(optimizer: Optimizer, keys: Sequence[Any]) -> tuple[list[float], list[float]]:
    """Count an update in the optimizer's own order. Returns each key's rate and decay."""
    rates, group = [], max(optimizer.aggregate_num, 1)
    for start in range(0, len(keys), group):
        optimizer._update_count(keys[start : start + group])
        rates += optimizer._get_lrs(keys[start : start + group])
    return rates, optimizer._get_wds(keys)


def gradient_scale(trainer: Trainer) -> float:
    """The user's rescale_grad, divided by the loss scale inside amp.scale_loss."""
    return trainer._scale


def set_gradient_scale(trainer: Trainer, scale: float) -> None:
    trainer._scale = scale


def loss_scaler(trainer: Trainer) -> Any:
    """What amp.init_trainer attached, or None."""
    return getattr(trainer, "_amp_loss_scaler", None)


def report_overflow(scaler: Any, overflowed: bool) -> None:
    """The scaler only moves by inspecting parameters, so show it one with the agreed verdict."""
    verdict = mx.nd.full((1,), float("inf") if overflowed else 0.0, ctx=mx.cpu())
    scaler.has_overflow([SimpleNamespace(_grad=[verdict])])


def count_on_devices(optimizer: Optimizer, device_ids: Sequence[int]) -> None:
    """Gluon's updaters count apart, and each goes on from the present counts."""
    counts = optimizer._index_update_count
    optimizer._all_index_update_counts = {number: dict(counts) for number in device_ids}
    optimizer._set_current_context(device_ids[0])


def show_store(trainer: Any, store: Any) -> None:
    """Scripts read a trainer's rank and size from its store."""
    trainer._kvstore, trainer._kv_initialized, trainer._distributed = store, True, True
    trainer._update_on_kvstore, trainer._params_to_init = False, []
