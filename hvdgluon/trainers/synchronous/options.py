"""The arguments of `Trainer`, checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from mxnet.gluon import Parameter

from hvdgluon.comm.job import SYNCHRONOUS_MODES
from hvdgluon.data.batching import whole_number
from hvdgluon.errors import UsageError

_SYNCHRONOUS_STORES = (
    *SYNCHRONOUS_MODES,
    *("device", "local", "local_update_cpu", "local_allreduce_cpu", "local_allreduce_device"),
    *("nccl", "horovod"),
)


@dataclass(frozen=True)
class Options:
    accumulate: int
    clip_norm: float | None
    compression: dict[str, Any] | None
    shared_memory: bool | None
    update_on_kvstore: bool
    check_drift: int | None

    def __post_init__(self) -> None:
        whole_number("accumulate", self.accumulate, 1)
        whole_number("check_drift", self.check_drift or 0, 0)
        if self.clip_norm is not None and not (
            isinstance(self.clip_norm, Real) and self.clip_norm > 0
        ):
            raise UsageError(
                f"clip_norm must be a positive number or None, not {self.clip_norm!r}."
            )
        if self.update_on_kvstore and self.shared_memory:
            raise UsageError(
                "shared_memory=True updates on the workers, so it cannot go with "
                "update_on_kvstore=True. Leave one of them out."
            )
        if self.update_on_kvstore and self.compression is not None:
            raise UsageError(
                "Compression needs the workers to decode the sum, so it cannot go with "
                "update_on_kvstore=True. Pass update_on_kvstore=False."
            )

    def check_fit(self, parameters: Sequence[Parameter]) -> None:
        for parameter in parameters:
            if self.update_on_kvstore and "float64" in str(parameter.dtype):
                raise UsageError(
                    f"{parameter.name} is float64, and weights come back from the servers as "
                    "float32. Pass update_on_kvstore=False."
                )


def check_store(kvstore: Any, trainer: str) -> None:
    """`kvstore` is what gluon.Trainer takes: a store, its name, or None."""
    name = getattr(kvstore, "type", kvstore)
    if name is None or (isinstance(name, str) and name.lower() in _SYNCHRONOUS_STORES):
        return
    raise UsageError(
        f"{trainer} is synchronous, so kvstore cannot be {name!r}. Pass 'dist_sync', or use "
        'hvdgluon.AsyncTrainer for "dist_async".'
    )
