"""The trainers that stand in for the stock ones."""

from typing import Any

from hvdgluon import horovod
from hvdgluon.drop_in.store import Store
from hvdgluon.errors import UsageError
from hvdgluon.stock import StockCompatibleTrainer
from hvdgluon.tensors.optimizers import show_store
from hvdgluon.trainers.asynchronous.trainer import AsyncTrainer
from hvdgluon.trainers.synchronous.conventions import KVStoreTrainer


class _ForUnchangedScript:
    @staticmethod
    def _listen_for_sigterm() -> None:
        """A stock script never looks at `should_stop`, so SIGTERM must end it as before."""


class DropInHorovodTrainer(_ForUnchangedScript, horovod.DistributedTrainer): ...


class SynchronousStoreTrainer(_ForUnchangedScript, StockCompatibleTrainer, KVStoreTrainer): ...


class AsynchronousStoreTrainer(_ForUnchangedScript, AsyncTrainer): ...


def build_on_store(
    trainer: Any,
    params: Any,
    optimizer: Any,
    optimizer_params: dict[str, Any] | None,
    store: Store,
    compression_params: dict[str, Any] | None,
) -> None:
    """Make ours of a new, empty gluon.Trainer. Its updates are on the workers, on any engine."""
    compression_params = compression_params or store.compression_params
    if not store.is_asynchronous:
        trainer.__class__ = SynchronousStoreTrainer
        trainer.__init__(params, optimizer, optimizer_params, compression=compression_params)
    elif compression_params and compression_params.get("type") != "none":
        raise UsageError("Asynchronous training has no compression. Leave compression_params out.")
    else:
        trainer.__class__ = AsynchronousStoreTrainer
        trainer.__init__(params, optimizer, optimizer_params)
    show_store(trainer, store)
