"""What every trainer checks when it is built."""

import copy
from collections.abc import Sequence
from typing import Any

from mxnet.gluon import Parameter
from mxnet.optimizer import Optimizer

from hvdgluon.comm.group import Group
from hvdgluon.comm.headers import by_rank
from hvdgluon.errors import JobError, UsageError
from hvdgluon.optim import settings
from hvdgluon.tensors.parameters import storage_types
from kvstore.matching import shapes_fit


def check_parameters(parameters: Sequence[Parameter]) -> None:
    if not parameters:
        raise UsageError("The trainer got no parameters. Pass net.collect_params().")
    for parameter in parameters:
        weight, gradient = storage_types(parameter)
        if weight not in ("default", gradient) or gradient not in ("default", "row_sparse"):
            raise UsageError(
                f"{parameter.name} has a {weight} weight and a {gradient} gradient. Use "
                "grad_stype='row_sparse', with stype='default' or 'row_sparse'."
            )


def check_ranks_agree(
    group: Group,
    call: str,
    options: dict[str, Any],
    optimizer: Optimizer,
    parameters: Sequence[Parameter],
) -> None:
    """Raise on all ranks, with the first difference, unless they built the same trainer."""
    if group.size == 1:
        return
    scheduler = optimizer.lr_scheduler
    own = {
        **options,
        "the optimizer": type(optimizer).__name__,
        "the scheduler": scheduler and type(scheduler).__name__,
        "the learning rate": settings.current_rate(_with_own_scheduler(optimizer)),
        "rescale_grad": optimizer.rescale_grad,
        **(settings.hyperparameters(optimizer) if settings.is_built_in(optimizer) else {}),
    }
    shapes = [parameter.shape for parameter in parameters]
    everyone = group.allgather(({k: str(value) for k, value in own.items()}, shapes), call)
    for name in everyone[0][0]:
        values = {rank: described.get(name) for rank, (described, _) in enumerate(everyone)}
        if len(set(values.values())) > 1:
            raise JobError(
                f"The ranks built different trainers: {name} is {by_rank(values)}. "
                "Pass the same arguments on every rank."
            )
    for index, parameter in enumerate(parameters):
        values = {rank: own_shapes[index] for rank, (_, own_shapes) in enumerate(everyone)}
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
