"""The trainers under comparison, each used as its own documentation says."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mxnet as mx
from mxnet import gluon

import hvdgluon as hg
from hvdgluon.launch.spec import Backend


@dataclass(frozen=True)
class JoinedTrainer:
    rank: int
    step: Callable[[int], None]  # takes the number of samples that this rank saw
    path: Callable[[], str | None] = lambda: None  # what has carried the gradients


def join_hvdgluon(
    params: gluon.ParameterDict, optimizer: str, optimizer_params: dict[str, Any], **options: Any
) -> JoinedTrainer:
    job = hg.init(ctx=mx.cpu())
    trainer = hg.Trainer(params, optimizer, optimizer_params, **options)
    return JoinedTrainer(job.rank, trainer.step, lambda: trainer.stats["path"])


def join_stock(
    backend: Backend,
    total_batch: int,
    params: gluon.ParameterDict,
    optimizer: str,
    optimizer_params: dict[str, Any],
    **options: Any,
) -> JoinedTrainer:
    """Connect this process to its job, and build that engine's own trainer with `options`."""
    if backend == "horovod":
        import horovod.mxnet as hvd  # the other runs must work where Horovod is not built

        hvd.init()
        hvd.broadcast_parameters(params, root_rank=0)
        averaging = hvd.DistributedTrainer(params, optimizer, optimizer_params, **options)
        # The mean batch a rank, which stays right when the workers do not divide the batch.
        mean_batch = total_batch / hvd.size()
        return JoinedTrainer(hvd.rank(), lambda _: averaging.step(mean_batch))
    store = mx.kv.create("dist_sync") if backend == "kvstore" else None
    summing = gluon.Trainer(params, optimizer, optimizer_params, kvstore=store, **options)
    return JoinedTrainer(store.rank if store else 0, lambda _: summing.step(total_batch))
