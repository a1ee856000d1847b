"""Equal weights from the first forward pass on, deferred shapes included."""

from collections.abc import Sequence
from functools import partial

from mxnet.gluon import Parameter

from hvdgluon.errors import UsageError
from hvdgluon.group.group import Group
from hvdgluon.internals import parameters as internals
from hvdgluon.randomness import draw_seed, seeded
from hvdgluon.state.weights import gather_summaries, share_weights


def equalize(group: Group, parameters: Sequence[Parameter], root: int, call: str) -> list[int]:
    """Copy the root's values. Parameters that have none yet will draw them from one seed.

    Returns the indices of those.
    """
    if deferred := copy_from_root(group, parameters, root, call):
        seed = group.broadcast(draw_seed(), root, call)
        for number in deferred:
            internals.around_deferred_init(parameters[number], partial(seeded, seed, number))
    return deferred


def copy_from_root(
    group: Group, parameters: Sequence[Parameter], root: int, call: str
) -> list[int]:
    """Returns the indices of the parameters that have no value on any rank yet."""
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
    return [number for number, held in summaries.items() if not held]
