"""What the drop-in runner replaces. MXNet is imported only once the script asks for it."""

import functools
import inspect
import sys
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

from hvdgluon.errors import UsageError
from hvdgluon.hooks import replace, when_imported
from hvdgluon.launch.outer_job import engine

THREE_LINES = """\
    import hvdgluon as hg
    trainer = hg.Trainer(...)    # in place of gluon.Trainer(...)
    loader = hg.DataLoader(..., global_batch_size=N)  # in place of Gluon's, with batch_size=N"""


class DropIn:
    """Answers `horovod.mxnet`, `mx.kv.create("dist...")` and a gluon.Trainer on such a store."""

    def __init__(self) -> None:
        self.engine: str | None = None
        """The stock engine that the script has asked for: "horovod" or "kvstore"."""

    def install(self) -> None:
        when_imported("mxnet", self._replace_in_mxnet)
        when_imported("horovod", self._replace_horovod)

    def trainer_for_one_process(self) -> type | None:
        """The class to put in place of a gluon.Trainer that has no distributed store, if any."""
        return None

    def before_local_update(self) -> None:
        """A script that has joined a job may well have a trainer for one rank alone."""
        from hvdgluon.comm.job import has_joined

        if not has_joined():
            raise UsageError(
                "This script trains in one process: it starts neither Horovod nor a distributed "
                "kvstore, so each worker would train a model of its own on all the data. If it "
                "has a flag for distributed training, pass it. Or change three lines:\n"
                + THREE_LINES
            )

    def _replace_in_mxnet(self) -> None:
        import mxnet as mx

        replace(mx.kv, "create", self._create_store)
        # The class stays, because scripts and libraries test and subclass it. Instances change.
        replace(mx.gluon.Trainer, "__init__", self._build_trainer)
        replace(mx.gluon.Trainer, "step", self._update_locally)
        replace(mx.gluon.Trainer, "update", self._update_locally)
        replace(mx.mod.Module, "update", self._update_locally)
        replace(mx.gluon.contrib.nn.SyncBatchNorm, "hybrid_forward", _normalize_alone)

    def _create_store(self, create: Any, name: str = "local") -> Any:
        if not _is_distributed(name):
            return create(name)
        from hvdgluon.drop_in.store import Store

        self.engine = "horovod" if name.lower() == "horovod" else "kvstore"
        return Store(name)

    def _build_trainer(self, build: Any, trainer: Any, *args: Any, **options: Any) -> None:
        import mxnet as mx

        if type(trainer) is not mx.gluon.Trainer:  # ours, or the script's own subclass
            build(trainer, *args, **options)
            return
        from hvdgluon.drop_in.store import Store
        from hvdgluon.drop_in.trainers import build_on_store

        given = inspect.signature(build).bind(trainer, *args, **options)
        given.apply_defaults()
        _, params, optimizer, optimizer_params, store, compression, _ = given.args
        store = mx.kv.create(store) if _is_distributed(store) else store
        if isinstance(store, Store):
            build_on_store(trainer, params, optimizer, optimizer_params, store, compression)
        elif kind := self.trainer_for_one_process():
            trainer.__class__ = kind
            trainer.__init__(params, optimizer, optimizer_params)
        else:
            build(trainer, *args, **options)

    def _update_locally(self, update: Any, updater: Any, *args: Any, **options: Any) -> Any:
        # A subclass that names a distributed store opens it only in its first step.
        named = vars(updater).get("_kvstore_params", {}).get("kvstore")
        if not _is_distributed(named):
            self.before_local_update()
        return update(updater, *args, **options)

    def _replace_horovod(self) -> None:
        if engine() == "horovod":
            with suppress(ImportError):  # the job says so when it starts, with the cure
                import_module("horovod.mxnet.mpi_ops")  # the engine, which must stay the real one
        module = ModuleType("horovod.mxnet")
        vars(module)["__getattr__"] = self._horovod_attribute
        vars(sys.modules["horovod"])["mxnet"] = module
        for suffix in ("", ".compression", ".functions"):
            sys.modules[f"horovod.mxnet{suffix}"] = module

    def _horovod_attribute(self, name: str) -> Any:
        if name.startswith("__") and name != "__all__":
            raise AttributeError(name)
        import hvdgluon.horovod as hvd
        from hvdgluon.drop_in.trainers import DropInHorovodTrainer

        if name == "init":

            @functools.wraps(hvd.init)
            def init(*args: Any, **options: Any) -> None:
                self.engine = "horovod"
                hvd.init(*args, **options)

            return init
        return DropInHorovodTrainer if name == "DistributedTrainer" else getattr(hvd, name)


def _normalize_alone(forward: Any, layer: Any, operators: Any, *args: Any, **options: Any) -> Any:
    """Until a trainer has converted Gluon's SyncBatchNorm, it would wait for `num_devices`."""
    from hvdgluon.tensors.parameters import context_count
    from hvdgluon.trainers.batch_norm.hooks import LayerForward, Operators

    if not LayerForward.of(layer) and context_count(layer.gamma) == 1:
        operators = Operators(operators, None)
    return forward(layer, operators, *args, **options)


def _is_distributed(store: Any) -> bool:
    return isinstance(store, str) and ("dist" in store.lower() or store.lower() == "horovod")
