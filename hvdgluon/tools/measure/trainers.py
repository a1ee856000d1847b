"""Building a contender's trainer, each as its own documentation says."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mxnet as mx
from mxnet import gluon

import hvdgluon as hg
from hvdgluon.tensors.parameters import storage_types
from hvdgluon.tools.measure.contenders import (
    COMPRESSIONS,
    ELASTIC_PERIOD,
    REDIS_URL_VARIABLE,
    Contender,
)


@dataclass(frozen=True)
class JoinedTrainer:
    rank: int
    trainer: gluon.Trainer | None
    step: Callable[[int], None]
    """Takes the number of samples that this rank saw."""
    settled: Callable[[], AbstractContextManager[None]] = nullcontext
    """All ranks enter it. Inside, the net holds the job's weights, and no rank trains."""


def join(
    contender: Contender,
    net: gluon.Block,
    optimizer: str,
    optimizer_params: dict[str, Any],
    total_batch: int,
) -> JoinedTrainer:
    """Connect this process to its job, and build the trainer."""
    params = net.collect_params()
    if contender.mode == "floor":
        return JoinedTrainer(int(os.environ["HVDGLUON_RANK"]), None, lambda _: None)
    if contender.stock:
        return _join_stock(contender, params, optimizer, optimizer_params, total_batch)
    job = hg.init(kvstore=store_mode(contender), ctx=mx.cpu())
    if contender.sync_batch_norm:
        hg.sync_batch_norm(net)
    if contender.mode in ("async", "redis"):
        # Each push is an update from one share, so a sample then moves the weights as far as in
        # a synchronous run.
        rate = optimizer_params["learning_rate"] / job.size
        optimizer_params = optimizer_params | {"learning_rate": rate}
    kind, options = our_trainer(contender)
    trainer = kind(params, optimizer, optimizer_params, **options)
    if contender.is_synchronous:
        return JoinedTrainer(job.rank, trainer, trainer.step)

    @contextmanager
    def settled() -> Iterator[None]:
        job.barrier()  # through Redis, finish() waits for no other worker
        trainer.finish()
        yield
        job.barrier()

    job.barrier()
    return JoinedTrainer(job.rank, trainer, trainer.step, settled)


def store_mode(contender: Contender) -> str:
    return "dist_sync" if contender.is_synchronous else "dist_async"


def our_trainer(contender: Contender) -> tuple[Any, dict[str, Any]]:
    """The class, and the keyword arguments that make the contender's mode."""
    mode = contender.mode
    if mode == "easgd":
        return hg.ElasticTrainer, {"period": ELASTIC_PERIOD, "alpha": 0.9 / contender.workers}
    if not contender.is_synchronous:
        return hg.AsyncTrainer, {"store": _await_redis_url()} if mode == "redis" else {}
    if mode in COMPRESSIONS:
        return hg.Trainer, {"compression": mode}
    return hg.Trainer, {"update_on_kvstore": True} if mode == "server-update" else {}


def _join_stock(
    contender: Contender,
    params: gluon.ParameterDict,
    optimizer: str,
    optimizer_params: dict[str, Any],
    total_batch: int,
) -> JoinedTrainer:
    if contender.backend == "horovod":
        import horovod.mxnet as hvd  # the other contenders must work where Horovod is not built

        hvd.init()
        prefix = next(iter(params))  # Horovod caches by name, and an earlier net had other shapes
        hvd.broadcast_parameters(params, root_rank=0, prefix=prefix)
        groups = int(contender.mode == "grouped")
        averaging = hvd.DistributedTrainer(
            params, optimizer, optimizer_params, prefix=prefix, num_groups=groups
        )
        # The mean batch a rank, which stays right when the workers do not divide the batch.
        mean_batch = total_batch / hvd.size()
        return JoinedTrainer(hvd.rank(), averaging, lambda _: averaging.step(mean_batch))
    store = mx.kv.create("dist_sync") if contender.backend == "kvstore" else None
    on_servers = contender.mode != "worker-update" if store else None
    rank = store.rank if store else 0
    if any(storage_types(param)[0] == "row_sparse" for param in params.values()):
        # The first forward pass already sends the optimizer to the store, so the scale must be in
        # it by then. One process needs a store too, to pull rows from.
        scaled = optimizer_params | {"rescale_grad": 1 / total_batch}
        pulling = gluon.Trainer(params, optimizer, scaled, store or "local")
        return JoinedTrainer(rank, pulling, lambda _: pulling.step(1))
    summing = gluon.Trainer(params, optimizer, optimizer_params, store, None, on_servers)
    return JoinedTrainer(rank, summing, lambda _: summing.step(total_batch))


def _await_redis_url() -> str:
    """If the process that writes it fails, the launcher ends this one."""
    path = Path(os.environ[REDIS_URL_VARIABLE])
    while not path.exists():
        time.sleep(0.05)
    return path.read_text()
