"""Dropout masks that depend on the seed, the step and the rank alone."""

import mxnet as mx

from hvdgluon.group.group import Group
from hvdgluon.internals.parameters import process_has_dropout
from hvdgluon.randomness import derive_seed, draw_seed


class DropoutSeeds:
    """MXNet's generator cannot be saved, so a run can be resumed only at a step that seeds it.

    Seeding takes about a millisecond, so it happens only where there is a dropout layer.
    """

    def __init__(self, group: Group) -> None:
        self.batches = 0
        """The calls of step() so far, in this run and in those that it resumes."""
        self.seed: int | None = None
        self._rank = group.rank
        if any(group.allgather(process_has_dropout(), "Trainer")):
            self.seed = group.broadcast(draw_seed(), 0, "Trainer")
            self.reseed()

    def advance(self) -> None:
        self.batches += 1
        self.reseed()

    def reseed(self) -> None:
        if self.seed is not None:
            mx.random.seed(derive_seed(self.seed, self.batches, self._rank))
