"""Data-parallel training for MXNet Gluon, on Horovod or the kvstore.

The names in `__all__` are public, and the few submodules that docs/api.md lists.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hvdgluon.checkpoints.api import load_checkpoint, load_extra, save_checkpoint
    from hvdgluon.comm.job import Job, init
    from hvdgluon.data.loader import DataLoader
    from hvdgluon.data.metrics import gather_batch, reduce_metric
    from hvdgluon.data.sampler import SplitSampler
    from hvdgluon.launch.spawn import spawn
    from hvdgluon.trainers.asynchronous.elastic import ElasticTrainer
    from hvdgluon.trainers.asynchronous.trainer import AsyncTrainer
    from hvdgluon.trainers.batch_norm.convert import sync_batch_norm
    from hvdgluon.trainers.broadcast import (
        average_batch_norm,
        broadcast_optimizer_state,
        broadcast_parameters,
    )
    from hvdgluon.trainers.synchronous.conventions import HorovodTrainer, KVStoreTrainer
    from hvdgluon.trainers.synchronous.trainer import Trainer

__all__ = [
    "AsyncTrainer",
    "DataLoader",
    "ElasticTrainer",
    "HorovodTrainer",
    "Job",
    "KVStoreTrainer",
    "SplitSampler",
    "Trainer",
    "average_batch_norm",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "gather_batch",
    "init",
    "load_checkpoint",
    "load_extra",
    "reduce_metric",
    "save_checkpoint",
    "spawn",
    "sync_batch_norm",
]

# Loaded on first use: importing MXNet takes over a second, and the launcher does not need it.
_HOMES = {
    "AsyncTrainer": "trainers.asynchronous.trainer",
    "DataLoader": "data.loader",
    "ElasticTrainer": "trainers.asynchronous.elastic",
    "HorovodTrainer": "trainers.synchronous.conventions",
    "Job": "comm.job",
    "KVStoreTrainer": "trainers.synchronous.conventions",
    "SplitSampler": "data.sampler",
    "Trainer": "trainers.synchronous.trainer",
    "average_batch_norm": "trainers.broadcast",
    "broadcast_optimizer_state": "trainers.broadcast",
    "broadcast_parameters": "trainers.broadcast",
    "gather_batch": "data.metrics",
    "init": "comm.job",
    "load_checkpoint": "checkpoints.api",
    "load_extra": "checkpoints.api",
    "reduce_metric": "data.metrics",
    "save_checkpoint": "checkpoints.api",
    "spawn": "launch.spawn",
    "sync_batch_norm": "trainers.batch_norm.convert",
}

# Every launcher sets one of these.
_RANKS = {"DMLC_ROLE", "HOROVOD_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK"}
if os.environ.keys() & _RANKS:
    import_module("hvdgluon.launch.first_import").take_place()
if os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
    import_module("hvdgluon.launch.outer.joining").report_early_failure_at_exit()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hvdgluon' has no attribute {name!r}")
    value = getattr(import_module(f"hvdgluon.{_HOMES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return list(__all__)
