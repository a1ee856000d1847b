"""The trainers under comparison, each used as its own documentation says."""

from collections.abc import Callable
from dataclasses import dataclass

import mxnet as mx
from mxnet import gluon

import hvdgluon as hg
from hvdgluon.compare.settings import Run, Training


@dataclass(frozen=True)
class Contender:
    rank: int
    step: Callable[[int], None]  # takes the number of samples that this rank saw


def join_job(run: Run, training: Training, params: gluon.ParameterDict) -> Contender:
    """Connect this process to its job, and build the run's trainer."""
    options = {"learning_rate": training.learning_rate, "momentum": training.momentum}
    total = training.batch_size
    if not run.stock:
        job = hg.init(ctx=mx.cpu())
        return Contender(job.rank, hg.Trainer(params, "sgd", options).step)
    if run.backend == "horovod":
        import horovod.mxnet as hvd  # the other runs must work where Horovod is not built

        hvd.init()
        hvd.broadcast_parameters(params, root_rank=0)
        averaging = hvd.DistributedTrainer(params, "sgd", options)
        # The mean batch a rank, which stays right when the workers do not divide the batch.
        return Contender(hvd.rank(), lambda _: averaging.step(total / run.workers))
    store = mx.kv.create("dist_sync") if run.backend == "kvstore" else None
    summing = gluon.Trainer(params, "sgd", options, kvstore=store)
    return Contender(store.rank if store else 0, lambda _: summing.step(total))
