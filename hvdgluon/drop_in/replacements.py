"""What the drop-in runner replaces. MXNet is imported only once the script asks for it."""

import functools
import inspect
import sys
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

import hvdgluon
from hvdgluon.drop_in.single.start import SingleProcess
from hvdgluon.hooks import replace, when_imported
from hvdgluon.launch.outer_job import engine
from hvdgluon.users_code import is_users


class DropIn:
    """Answers `horovod.mxnet`, `mx.kv.create("dist...")` and a gluon.Trainer on such a store."""

    def __init__(self, single: SingleProcess | None = None) -> None:
        """`single` splits the script's work, for as long as it starts no engine."""
        self.engine: str | None = None
        """The stock engine that the script has asked for: "horovod" or "kvstore"."""
        self.single = single

    def install(self) -> None:
        when_imported("mxnet", self._replace_in_mxnet)
        when_imported("horovod", self._replace_horovod)
        if self.single:
            replace(hvdgluon, "__getattr__", self._own_name)
            when_imported("hvdgluon.horovod", self._replace_own_init)

    def _before_engine(self) -> None:
        single, self.single = self.single, None
        if single:
            single.before_engine()

    def _own_name(self, find: Any, name: str) -> Any:
        """A script that uses hvdgluon itself distributes its own work."""
        if name in hvdgluon.__all__ and is_users(sys._getframe(2)):  # noqa: SLF001 (it is public)
            self._before_engine()
        return find(name)

    def _replace_own_init(self) -> None:
        def init(join: Any, *args: Any, **options: Any) -> None:
            self._before_engine()
            join(*args, **options)

        replace(sys.modules["hvdgluon.horovod"], "init", init)

    def _replace_in_mxnet(self) -> None:
        import mxnet as mx

        replace(mx.kv, "create", self._create_store)
        # The class stays, because scripts and libraries test and subclass it. Instances change.
        replace(mx.gluon.Trainer, "__init__", self._build_trainer)
        replace(mx.mod.module, "_update_params_on_kvstore", _update_module)
        replace(mx.gluon.contrib.nn.SyncBatchNorm, "hybrid_forward", _normalize_alone)

    def _create_store(self, create: Any, name: str = "local") -> Any:
        if not _is_distributed(name):
            return create(name)
        self._before_engine()
        from hvdgluon.drop_in.store import Store

        self.engine = "horovod" if name.lower() == "horovod" else "kvstore"
        return Store(name)

    def _build_trainer(self, build: Any, trainer: Any, *args: Any, **options: Any) -> None:
        import mxnet as mx

        given = inspect.signature(mx.gluon.Trainer.__init__).bind(trainer, *args, **options)
        given.apply_defaults()
        _, params, optimizer, optimizer_params, store, compression, _ = given.args
        if _is_distributed(store):
            self._before_engine()
        elif self.single and self.single.session:
            self.single.session.has_begun = True
        if type(trainer) is mx.gluon.Trainer:  # not ours, nor the script's own subclass
            from hvdgluon.drop_in.store import Store
            from hvdgluon.drop_in.trainers import build_on_store

            store = mx.kv.create(store) if _is_distributed(store) else store
            if isinstance(store, Store):
                build_on_store(trainer, params, optimizer, optimizer_params, store, compression)
                return
        build(trainer, *args, **options)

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
        import_module("mxnet")  # so that our own import does not pass for the script's
        import hvdgluon.horovod as hvd
        from hvdgluon.drop_in.trainers import DropInHorovodTrainer

        if name == "init":

            @functools.wraps(hvd.init)
            def init(*args: Any, **options: Any) -> None:
                self.engine = "horovod"
                hvd.init(*args, **options)

            return init
        return DropInHorovodTrainer if name == "DistributedTrainer" else getattr(hvd, name)


def _update_module(*arguments: Any) -> None:
    from hvdgluon.drop_in.store import update_module

    update_module(*arguments)


def _normalize_alone(forward: Any, layer: Any, operators: Any, *args: Any, **options: Any) -> Any:
    """Until a trainer has converted Gluon's SyncBatchNorm, it would wait for `num_devices`."""
    from hvdgluon.tensors.parameters import context_count
    from hvdgluon.trainers.batch_norm.hooks import LayerForward, Operators

    if not LayerForward.of(layer) and context_count(layer.gamma) == 1:
        operators = Operators(operators, None)
    return forward(layer, operators, *args, **options)


def _is_distributed(store: Any) -> bool:
    return isinstance(store, str) and ("dist" in store.lower() or store.lower() == "horovod")
