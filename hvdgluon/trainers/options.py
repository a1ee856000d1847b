"""A trainer's arguments: checked, and compared between the ranks."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from mxnet.gluon import Parameter
from mxnet.optimizer import Optimizer

from hvdgluon.errors import JobError, UsageError
from hvdgluon.group.group import Group
from hvdgluon.group.roll_call import by_rank
from hvdgluon.internals.parameters import storage_types
from hvdgluon.job import SYNCHRONOUS_MODES
from hvdgluon.state.optimizer import shapes_fit
from hvdgluon.updates import settings

_SYNCHRONOUS_STORES = (
    *SYNCHRONOUS_MODES,
    *("device", "local", "local_update_cpu", "local_allreduce_cpu", "local_allreduce_device"),
    *("nccl", "horovod"),
)


@dataclass(frozen=True)
class Options:
    accumulate: int
    clip_norm: float | None
    compression: dict[str, Any] | None
    shared_memory: bool | None
    update_on_kvstore: bool
    check_drift: int | None

    def __post_init__(self) -> None:
        if not isinstance(self.accumulate, Integral) or self.accumulate < 1:
            raise UsageError(f"accumulate must be a whole number from 1, not {self.accumulate!r}.")
        if self.clip_norm is not None and not (
            isinstance(self.clip_norm, Real) and self.clip_norm > 0
        ):
            raise UsageError(
                f"clip_norm must be a positive number or None, not {self.clip_norm!r}."
            )
        if self.check_drift and (
            not isinstance(self.check_drift, Integral) or self.check_drift < 0
        ):
            raise UsageError(f"check_drift must be a number of updates, not {self.check_drift!r}.")
        if self.update_on_kvstore and self.shared_memory:
            raise UsageError(
                "shared_memory=True updates on the workers, so it cannot go with "
                "update_on_kvstore=True. Leave one of them out."
            )
        if self.update_on_kvstore and self.compression is not None:
            raise UsageError(
                "Compression needs the workers to decode the sum, so it cannot go with "
                "update_on_kvstore=True. Pass update_on_kvstore=False."
            )

    def check_fit(self, parameters: Sequence[Parameter]) -> None:
        two_bit = (self.compression or {}).get("type") == "2bit"
        for parameter in parameters:
            if two_bit and storage_types(parameter)[1] != "default":
                raise UsageError(
                    f"2bit compression needs dense gradients, and {parameter.name} has sparse "
                    'ones. Use compression="fp16", or sparse_grad=False.'
                )
            if self.update_on_kvstore and "float64" in str(parameter.dtype):
                raise UsageError(
                    f"{parameter.name} is float64, and weights come back from the servers as "
                    "float32. Pass update_on_kvstore=False."
                )


def check_store(kvstore: Any, trainer: str) -> None:
    """`kvstore` is what gluon.Trainer takes: a store, its name, or None."""
    name = getattr(kvstore, "type", kvstore)
    if name is None or (isinstance(name, str) and name.lower() in _SYNCHRONOUS_STORES):
        return
    raise UsageError(
        f"{trainer} is synchronous, so kvstore cannot be {name!r}. Pass 'dist_sync', or use "
        'hvdgluon.AsyncTrainer for "dist_async".'
    )


def check_parameters(parameters: Sequence[Parameter]) -> None:
    if not parameters:
        raise UsageError("The trainer got no parameters. Pass net.collect_params().")
    for parameter in parameters:
        if storage_types(parameter) not in (("default", "default"), ("default", "row_sparse")):
            raise UsageError(
                f"{parameter.name} is stored sparsely, but every rank needs whole weights. "
                "Use a dense weight with sparse gradients: nn.Embedding(..., sparse_grad=True)."
            )


def check_weight(count: Any) -> float:
    """A step's argument as a float. It may be a number or an array of one value."""
    try:
        weight = float(count.asscalar() if hasattr(count, "asscalar") else count)
    except (TypeError, ValueError):
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise UsageError(f"step() takes the number of samples, zero or more, not {count!r}.")
    return weight


def check_ranks_agree(
    group: Group,
    kind: str,
    options: dict[str, Any],
    optimizer: Optimizer,
    parameters: Sequence[Parameter],
) -> None:
    """Raise on all ranks, with the first difference, unless they built the same trainer."""
    scheduler = optimizer.lr_scheduler
    own = {
        "the trainer": kind,
        **options,
        "the optimizer": type(optimizer).__name__,
        "the scheduler": scheduler and type(scheduler).__name__,
        "the learning rate": settings.current_rate(_with_own_scheduler(optimizer)),
        "rescale_grad": optimizer.rescale_grad,
        **(settings.hyperparameters(optimizer) if settings.is_built_in(optimizer) else {}),
    }
    shapes = [parameter.shape for parameter in parameters]
    everyone = group.allgather(({k: str(value) for k, value in own.items()}, shapes), "Trainer")
    for name in everyone[0][0]:
        values = {rank: described.get(name) for rank, (described, _) in enumerate(everyone)}
        if len(set(values.values())) > 1:
            raise JobError(
                f"The ranks built different trainers: {name} is {by_rank(values)}. "
                "Pass the same arguments on every rank."
            )
    for number, parameter in enumerate(parameters):
        values = {rank: own_shapes[number] for rank, (_, own_shapes) in enumerate(everyone)}
        if not all(shapes_fit(values[0], shape) for shape in values.values()):
            raise JobError(
                f"The ranks have different models: {parameter.name} has shape {by_rank(values)}. "
                "Build the same model on every rank."
            )


def _with_own_scheduler(optimizer: Optimizer) -> Optimizer:
    """Asking a scheduler for its rate can change it."""
    twin = copy.copy(optimizer)
    twin.lr_scheduler = copy.copy(optimizer.lr_scheduler)
    return twin
