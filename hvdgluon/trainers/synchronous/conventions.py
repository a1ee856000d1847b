"""Replacements for the two stock trainers, each with its meaning of `step`."""

from typing import Any

from mxnet.optimizer import Optimizer

from hvdgluon.errors import UsageError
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
