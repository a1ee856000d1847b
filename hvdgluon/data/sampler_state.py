"""Copies of a sampler's attributes, to notice which ones reading it changes and restore them."""

import io
import pickle
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from mxnet.gluon import Block
from mxnet.gluon.data import Dataset

_SHARED = (Dataset, Block, type, FunctionType, ModuleType)


class SamplerState:
    """Data sets, nets and code are shared, not copied. The bytes never leave this process."""

    def __init__(self, sampler: Any, dataset: Any) -> None:
        self._attributes: dict[str, Any] = getattr(sampler, "__dict__", {})
        self._shared: dict[int, Any] = {id(sampler): sampler, id(dataset): dataset}
        self._copies = {name: self._copy(value) for name, value in self._attributes.items()}

    def changed(self) -> set[str]:
        """The attributes that have changed since, or that could not be copied."""
        copies = {name: self._copy(value) for name, value in self._attributes.items()}
        return {name for name, now in copies.items() if not now or now != self._copies.get(name)}

    def restore(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._copies:
                self._attributes.pop(name, None)
            elif copy := self._copies[name]:
                unpickler = pickle.Unpickler(io.BytesIO(copy))
                unpickler.persistent_load = self._shared.__getitem__  # type: ignore[method-assign]
                self._attributes[name] = unpickler.load()

    def _copy(self, value: Any) -> bytes | None:
        buffer = io.BytesIO()
        pickler = pickle.Pickler(buffer)
        pickler.persistent_id = self._id_if_shared  # type: ignore[method-assign]
        try:
            pickler.dump(value)
        except Exception:  # locks, generators and the like refuse, each with its own error
            return None
        return buffer.getvalue()

    def _id_if_shared(self, value: Any) -> int | None:
        if isinstance(value, _SHARED):
            self._shared[id(value)] = value
        return id(value) if id(value) in self._shared else None
