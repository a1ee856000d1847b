"""What a script may rely on if it was written for a stock trainer."""

import os
from typing import Any

from mxnet.gluon import Parameter

from hvdgluon.job import current_group
from hvdgluon.state.initial_weights import copy_from_root
from hvdgluon.trainers.trainer import Trainer


class StockHabits(Trainer):
    """Leaves deferred shapes to Gluon, so that a seed gives the stock run's initial weights.

    Rank 0's weights are copied again at the first step, as the stock kvstore does. So a script
    may also load weights on rank 0 alone until then.
    """

    _not_yet_copied: list[Parameter]

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        self._copy_weights_once()
        super().step(batch_size, ignore_stale_grad)

    def allreduce_grads(self) -> None:
        self._copy_weights_once()
        super().allreduce_grads()

    def load_states(self, fname: str | os.PathLike, allow_pickle: bool = True) -> None:
        """Also reads the pickles of the stock trainers, as the script has always done."""
        super().load_states(fname, allow_pickle)

    def _equalize(self, parameters: list[Any]) -> None:
        copy_from_root(current_group(), parameters, 0, "Trainer")
        self._not_yet_copied = parameters

    def _copy_weights_once(self) -> None:
        group = current_group()
        if self._not_yet_copied and not group.open_joins:  # a joined rank could not follow
            copy_from_root(group, self._not_yet_copied, 0, "Trainer")
        self._not_yet_copied = []
