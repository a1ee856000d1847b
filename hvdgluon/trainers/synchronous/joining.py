"""join(): a rank that has finished keeps joining the exchanges until all have finished."""

import numpy as np
from mxnet.gluon import Parameter

from hvdgluon.comm.headers import Flag, Header
from hvdgluon.optim.state import snapshot_of
from hvdgluon.tensors import optimizers
from hvdgluon.tensors.parameters import is_initialized
from hvdgluon.trainers.base import TrainerContext
from hvdgluon.trainers.optimizer_state import OptimizerState
from hvdgluon.trainers.replicas import gather_summaries, share_weights
from hvdgluon.trainers.synchronous.accumulator import (
    Accumulator,
    set_users_grad_req,
    users_grad_req,
)
from hvdgluon.trainers.synchronous.decision import Counting


def follow_until_all_have_joined(context: TrainerContext) -> None:
    """Take part in the calls of any trainer."""
    group = context.group
    while True:
        headers = group.exchange_headers(Header("join", context.trainer_id, Flag.JOINED))
        active = [header for header in headers if not header.flags & Flag.JOINED]
        if not active:
            return
        group.members[active[0].subject].follow(headers)


def leave_join(
    context: TrainerContext,
    state: OptimizerState,
    accumulator: Accumulator,
    counting: Counting,
    batches: int,
) -> int:
    """Make all ranks equal to the one that had the most `batches`, and return that number."""
    group = context.group
    if group.size == 1:
        return batches
    own = (batches, accumulator.batches, accumulator.sample_count)
    taken, in_window, counts = zip(*group.allgather(own, "join"), strict=True)
    leader = taken.index(max(taken))
    catch_up(context, state, leader, behind=group.rank != leader, final=True)
    # An open window goes on as one window of all ranks.
    accumulator.batches = max(in_window)
    total = counting.total({}, dict(enumerate(counts)))
    accumulator.sample_count = counting.share(total, group.rank)
    return taken[leader]


def catch_up(
    context: TrainerContext, state: OptimizerState, leader: int, *, behind: bool, final: bool
) -> None:
    """Give the ranks that are `behind` the leader's settings and weights. All ranks call it.

    The `final` one includes the parameters without a gradient, such as batch-norm statistics.
    """
    group, trainer, parameters = context.group, context.trainer, context.parameters
    own = None
    if group.rank == leader:
        stored = state.state_dict(
            snapshot_of(context.optimizer, len(parameters), state.loaded or {})
        )
        own = (
            stored | {"has_arrays": state.loaded is not None, "initial": []},
            optimizers.gradient_scale(trainer),
            [(p.lr_mult, p.wd_mult, users_grad_req(p), _dtype(p)) for p in parameters],
        )
    saved, scale, settings = group.broadcast(own, leader, "join")
    if behind:
        state.load_state_dict(saved)
        optimizers.set_gradient_scale(trainer, scale)
        for parameter, (lr_mult, wd_mult, grad_req, dtype) in zip(
            parameters, settings, strict=True
        ):
            parameter.lr_mult, parameter.wd_mult = lr_mult, wd_mult
            set_users_grad_req(parameter, grad_req)
            if dtype is not None and _dtype(parameter) != dtype:
                parameter.cast(dtype)
    param_indices = [
        n for n, (_, _, grad_req, _) in enumerate(settings) if final or grad_req != "null"
    ]
    summaries = gather_summaries(group, parameters, param_indices, "join")
    share_weights(group, parameters, summaries, leader, "join")


def _dtype(parameter: Parameter) -> str | None:
    return np.dtype(parameter.dtype).name if is_initialized(parameter) else None
