"""How a rank that waits in join() keeps up with what the active ranks do between steps."""

import numpy as np
from mxnet.gluon import Parameter, Trainer

from hvdgluon.group.group import Group
from hvdgluon.internals import optimizers
from hvdgluon.internals.parameters import is_initialized
from hvdgluon.state.optimizer import OptimizerState
from hvdgluon.state.weights import gather_summaries, share_weights


def catch_up(
    group: Group, trainer: Trainer, state: OptimizerState, leader: int, *, behind: bool, final: bool
) -> None:
    """Give the ranks that are `behind` the leader's settings and weights. All ranks call it.

    The `final` one includes the parameters without a gradient, such as batch-norm statistics.
    """
    parameters = state.parameters
    own = None
    if group.rank == leader:
        own = (
            state.capture(with_live_arrays=False),
            optimizers.gradient_scale(trainer),
            [(p.lr_mult, p.wd_mult, p.grad_req, _dtype(p)) for p in parameters],
        )
    saved, scale, settings = group.broadcast(own, leader, "join")
    if behind:
        state.restore(saved)
        optimizers.set_gradient_scale(trainer, scale)
        for parameter, (lr_mult, wd_mult, grad_req, dtype) in zip(
            parameters, settings, strict=True
        ):
            parameter.lr_mult, parameter.wd_mult = lr_mult, wd_mult
            if parameter.grad_req != grad_req:
                parameter.grad_req = grad_req
            if dtype is not None and _dtype(parameter) != dtype:
                parameter.cast(dtype)
    numbers = [n for n, (_, _, grad_req, _) in enumerate(settings) if final or grad_req != "null"]
    summaries = gather_summaries(group, parameters, numbers, "join")
    share_weights(group, parameters, summaries, leader, "join")


def _dtype(parameter: Parameter) -> str | None:
    return np.dtype(parameter.list_data()[0].dtype).name if is_initialized(parameter) else None
