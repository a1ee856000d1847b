"""The script's own collective calls."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import mxnet as mx

import hvdgluon as hg
from hvdgluon.tensors.arrays import arrays_in
from hvdgluon.tools.measure.connection import Message
from hvdgluon.tools.measure.script import sources
from hvdgluon.tools.measure.script.watcher import around

_OF_HOROVOD = (
    *("allreduce", "allreduce_", "grouped_allreduce", "grouped_allreduce_", "allgather"),
    *("broadcast", "broadcast_", "alltoall", "reducescatter", "broadcast_parameters"),
    *("allgather_object", "broadcast_object"),
)
_OF_STORES = ("push", "pushpull")
_OF_JOBS = ("allreduce", "allgather", "broadcast")
NAMES = (*_OF_HOROVOD, *_OF_STORES)


class CollectiveLog:
    def __init__(self, phase: Callable[[], str | None]) -> None:
        """`phase` names the part of an update that the script is in, and is None in a step."""
        self.lines: set[str] = set()
        self.broadcast: set[str] = set()
        """The names of the weights that the script has given to all ranks."""
        self._phase, self._phases = phase, set[str]()
        self._follow(mx.kv.KVStore, _OF_STORES)
        self._follow(hg.Job, _OF_JOBS)
        self._follow(hg, ("broadcast_parameters",))
        self.follow_horovod("hvdgluon.horovod")

    def follow_horovod(self, module: str) -> None:
        self._follow(importlib.import_module(module), _OF_HOROVOD)

    def take(self) -> Message:
        """The phases in which the script has exchanged more than a number since the last call."""
        phases, self._phases = sorted(self._phases), set()
        return {"exchanged_in": phases}

    def _follow(self, owner: Any, names: tuple[str, ...]) -> None:
        for name in names:
            around(owner, name, partial(self._call, name))

    def _call(self, name: str, call: Any, /, *args: Any, **options: Any) -> Any:
        if phase := self._phase():
            self.lines.add(sources.here())
            given = [*args, *options.values()]
            if name == "broadcast_parameters":
                items = given[0].items() if hasattr(given[0], "items") else enumerate(given[0])
                self.broadcast.update(getattr(item, "name", "") or str(key) for key, item in items)
            if name.endswith(("_parameters", "_object")) or any(
                array.shape not in ((), (1,)) for array in arrays_in(given)
            ):
                self._phases.add(phase)
        return call(*args, **options)
