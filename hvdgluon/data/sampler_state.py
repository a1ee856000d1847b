"""A copy of a sampler's attributes, to notice that reading it changed them and to put them back."""

import io
import pickle
from types import FunctionType, ModuleType
from typing import Any

from mxnet.gluon.data import Dataset
from mxnet.ndarray import NDArray

_SHARED = (Dataset, NDArray, type, FunctionType, ModuleType)


class SamplerState:
    """Data sets and code are shared, not copied. The bytes never leave this process."""

    def __init__(self, sampler: Any, dataset: Any) -> None:
        self._sampler = sampler
        self._shared: dict[int, Any] = {id(sampler): sampler, id(dataset): dataset}
        buffer = io.BytesIO()
        pickler = pickle.Pickler(buffer)
        pickler.persistent_id = self._id_if_shared  # type: ignore[method-assign]
        self._pickled: bytes | None = None
        try:
            pickler.dump(getattr(sampler, "__dict__", {}))
        except (TypeError, AttributeError, pickle.PicklingError):  # it holds a lock or a generator
            return
        self._pickled = buffer.getvalue()

    def equals(self, other: "SamplerState") -> bool:
        return self._pickled is not None and self._pickled == other._pickled  # noqa: SLF001

    def restore(self) -> None:
        if self._pickled is not None and hasattr(self._sampler, "__dict__"):
            unpickler = pickle.Unpickler(io.BytesIO(self._pickled))
            unpickler.persistent_load = self._shared.__getitem__  # type: ignore[method-assign]
            vars(self._sampler).clear()
            vars(self._sampler).update(unpickler.load())

    def _id_if_shared(self, value: Any) -> int | None:
        if isinstance(value, _SHARED):
            self._shared[id(value)] = value
        return id(value) if id(value) in self._shared else None
