"""Drop-in replacements for the two stock trainers, each with its meaning of `step`."""

from typing import Any

import mxnet as mx
from mxnet.optimizer import Optimizer

from hvdgluon.errors import UsageError
from hvdgluon.job import SYNCHRONOUS_MODES
from hvdgluon.trainers.counting import CountingTotals
from hvdgluon.trainers.trainer import Trainer

_HOROVOD_COMPRESSORS = {"NoneCompressor": None, "FP16Compressor": "fp16"}
_SINGLE_HOST_STORES = ("device", "local", "nccl", "horovod", None)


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
        *,
        accumulate: int = 1,
        clip_norm: float | None = None,
        shared_memory: bool | None = None,
        update_on_kvstore: bool | None = None,
        check_drift: int | None = None,
    ) -> None:
        if process_set is not None and getattr(process_set, "process_set_id", None) != 0:
            raise UsageError(
                "A trainer spans the whole job, so it takes no process_set. "
                "Launch each group of ranks as a job of its own."
            )
        if isinstance(compression, type):
            compression = _HOROVOD_COMPRESSORS.get(compression.__name__, compression)
        super().__init__(
            params,
            optimizer,
            optimizer_params,
            accumulate=accumulate,
            clip_norm=clip_norm,
            compression=compression,
            shared_memory=shared_memory,
            update_on_kvstore=update_on_kvstore,
            check_drift=check_drift,
        )


class KVStoreTrainer(Trainer):
    """Replaces gluon.Trainer(kvstore=...), on any engine: `step(total_batch)`.

    It takes that class's arguments, then `Trainer`'s. The total is over all workers and devices,
    and every rank passes the same one. The launcher decides the engine, whatever `kvstore` names.
    """

    _counting = CountingTotals()

    def __init__(
        self,
        params: Any,
        optimizer: str | Optimizer,
        optimizer_params: dict[str, Any] | None = None,
        kvstore: str | mx.kv.KVStore | None = "dist_sync",
        compression_params: dict[str, Any] | None = None,
        update_on_kvstore: bool | None = None,
        *,
        accumulate: int = 1,
        clip_norm: float | None = None,
        compression: Any = None,
        shared_memory: bool | None = None,
        check_drift: int | None = None,
    ) -> None:
        mode = getattr(kvstore, "type", kvstore)
        if mode not in (*SYNCHRONOUS_MODES, *_SINGLE_HOST_STORES):
            raise UsageError(
                f"KVStoreTrainer is synchronous, so kvstore cannot be {mode!r}. Pass 'dist_sync'."
            )
        if compression_params and compression is not None:
            raise UsageError("Pass compression or compression_params, not both.")
        super().__init__(
            params,
            optimizer,
            optimizer_params,
            accumulate=accumulate,
            clip_norm=clip_norm,
            compression=compression_params or compression,
            shared_memory=shared_memory,
            update_on_kvstore=update_on_kvstore,
            check_drift=check_drift,
        )
