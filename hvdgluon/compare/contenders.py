"""The trainers under comparison, each used as its own documentation says."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import mxnet as mx
from mxnet import gluon

import hvdgluon as hg
from hvdgluon.compare.settings import COMPRESSIONS, Run, Training

_ELASTIC_PERIOD = 4


@dataclass(frozen=True)
class JoinedTrainer:
    rank: int
    step: Callable[[int], None]  # takes the number of samples that this rank saw
    stats: Callable[[], dict[str, Any]] = dict
    settled: Callable[[], AbstractContextManager[None]] = nullcontext
    """All ranks enter it. Inside, the net holds the job's weights, and no rank trains."""


def join_run(
    run: Run, training: Training, params: gluon.ParameterDict, redis_url: Callable[[], str]
) -> JoinedTrainer:
    sgd = {"learning_rate": training.learning_rate, "momentum": training.momentum}
    if run.stock:
        return join_stock(run.backend, training.batch_size, params, "sgd", sgd)
    if run.is_synchronous:
        compression = run.mode if run.mode in COMPRESSIONS else None
        on_servers = True if run.mode == "server-update" else None
        return join_hvdgluon(
            params, "sgd", sgd, compression=compression, update_on_kvstore=on_servers
        )
    job = hg.init(kvstore="dist_async", ctx=mx.cpu())
    trainer: hg.AsyncTrainer | hg.ElasticTrainer
    if run.mode == "easgd":
        alpha = 0.9 / job.size
        trainer = hg.ElasticTrainer(params, "sgd", sgd, period=_ELASTIC_PERIOD, alpha=alpha)
    else:
        # Each push is an update from one share, so a sample then moves the weights as far as in
        # a synchronous run.
        sgd["learning_rate"] /= job.size
        store = redis_url() if run.mode == "redis" else None
        trainer = hg.AsyncTrainer(params, "sgd", sgd, store=store)

    @contextmanager
    def settled() -> Iterator[None]:
        job.barrier()  # through Redis, finish() waits for no other worker
        trainer.finish()
        yield
        job.barrier()

    job.barrier()
    return JoinedTrainer(job.rank, trainer.step, lambda: trainer.stats, settled)


def join_hvdgluon(
    params: gluon.ParameterDict, optimizer: str, optimizer_params: dict[str, Any], **options: Any
) -> JoinedTrainer:
    job = hg.init(ctx=mx.cpu())
    trainer = hg.Trainer(params, optimizer, optimizer_params, **options)
    return JoinedTrainer(job.rank, trainer.step, lambda: trainer.stats)


def join_stock(
    backend: str,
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
