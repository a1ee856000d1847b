"""Replacements for the two stock trainers, each with its meaning of `step`."""

import os
from typing import Any

from mxnet.optimizer import Optimizer

from hvdgluon.errors import UsageError
from hvdgluon.trainers.replicas import copy_from_root
from hvdgluon.trainers.synchronous.decision import CountingTotals
from hvdgluon.trainers.synchronous.trainer import Trainer

_HOROVOD_COMPRESSORS = {"NoneCompressor": None, "FP16Compressor": "fp16"}


def check_whole_job(process_set: Any) -> None:
    if process_set is not None and getattr(process_set, "process_set_id", None) != 0:
        raise UsageError(
            "hvdgluon's calls span the whole job, so they take no process_set. "
            "Launch each group of ranks as a job of its own."
        )


class HorovodTrainer(Trainer):
    """Replaces hvd.DistributedTrainer, on any engine: `step(per_rank_batch)`.

    It takes that class's arguments, then `Trainer`'s. `gradient_predivide_factor`, `prefix` and
    `num_groups` change nothing: sums are in float32, names are automatic, and buckets are flat.
    """

    def __init__(
        self,
        params: Any,
        optimizer: str | Optimizer,
        optimizer_params: dict[str, Any] | None = None,
        compression: Any = None,
        gradient_predivide_factor: float = 1.0,
        prefix: str | None = None,
        num_groups: int = 0,
        process_set: Any = None,
        **options: Any,
    ) -> None:
        check_whole_job(process_set)
        if isinstance(compression, type):
            compression = _HOROVOD_COMPRESSORS.get(compression.__name__, compression.__name__)
        super().__init__(params, optimizer, optimizer_params, compression=compression, **options)


class KVStoreTrainer(Trainer):
    """Replaces gluon.Trainer(kvstore=...), on any engine: `step(total_batch)`.

    It takes `Trainer`'s arguments. The total is over all workers and devices, and every rank
    passes the same one.
    """

    _counting = CountingTotals()


class StockCompatibleTrainer(Trainer):
    """What a script may rely on if it was written for a stock trainer.

    Deferred shapes and MXNet's generators are left to Gluon, so a seed gives the stock run. Each
    rank keeps its own running statistics, and may clip its own gradient. Rank 0's
    weights are copied again at the first step, as the stock kvstore does, so a script may load
    weights on rank 0 alone until then.
    """

    _equalize = staticmethod(copy_from_root)
    _keeps_stock_meaning = True
    _has_copied_again = False

    def allreduce_grads(self) -> None:
        self._copy_again()
        super().allreduce_grads()

    def load_states(self, fname: str | os.PathLike, allow_pickle: bool = True) -> None:
        """Also reads the pickles of the stock trainers, as the script has always done."""
        super().load_states(fname, allow_pickle)

    def _take_step(self, sample_count: float, ignore_stale_grad: bool) -> None:
        self._copy_again()
        super()._take_step(sample_count, ignore_stale_grad)

    def _copy_again(self) -> None:
        group = self._context.group
        if not self._has_copied_again and not group.open_joins:  # a joined rank could not follow
            copy_from_root(group, self._context.parameters, 0, self._call)
        self._has_copied_again = True
