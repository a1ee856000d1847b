"""Equal weights from the first forward pass on, deferred shapes included."""

from collections.abc import Sequence
from functools import partial

from mxnet.gluon import Parameter

from hvdgluon.errors import UsageError
from hvdgluon.group.group import Group
from hvdgluon.internals import parameters as internals
from hvdgluon.randomness import draw_seed, seeded
from hvdgluon.state.weights import gather_summaries, share_weights


def equalize(group: Group, parameters: Sequence[Parameter], root: int, call: str) -> None:
    """Copy the root's values. Parameters that have none yet will draw them from one seed."""
    unusable = [
        parameter.name
        for parameter in parameters
        if not internals.is_initialized(parameter) and not internals.is_deferred(parameter)
    ]
    for rank, names in enumerate(group.allgather(unusable[:1], call)):
        if names:
            raise UsageError(
                f"{names[0]} is not initialised on rank {rank}. Call net.initialize(ctx=job.ctx) "
                f"on every rank before {call}()."
            )
    summaries = gather_summaries(group, parameters, range(len(parameters)), call)
    share_weights(group, parameters, summaries, root, call)
    deferred = [number for number, held in summaries.items() if not held]
    if deferred:
        seed = group.broadcast(draw_seed(), root, call)
        for number in deferred:
            internals.around_deferred_init(parameters[number], partial(seeded, seed, number))
