"""What `mx.kv.create("dist...")` returns under the drop-in runner."""

from collections.abc import Callable
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray

from hvdgluon.comm.job import init
from hvdgluon.errors import UsageError
from hvdgluon.tensors.rows import Rows, add_rows, read_rows
from kvstore.native import local_store_handle, row_sparse


class Store(mx.kv.KVStore):
    """A local store on each rank, which is given the sum of all ranks' pushes.

    gluon.Trainer never pushes to it. This plain way serves Module scripts, subclasses of
    gluon.Trainer and scripts that push by hand.
    """

    def __init__(self, name: str) -> None:
        super().__init__(local_store_handle())
        self._name = name.lower()
        self.is_asynchronous = "async" in self._name
        self.compression_params: dict[str, Any] | None = None
        self._job = init(kvstore="dist_async" if self.is_asynchronous else "dist_sync")
        if self.is_asynchronous and self._job.backend == "horovod":
            raise UsageError(
                f"The script asks for {name}, and asynchronous training needs servers. "
                "Launch it with --backend kvstore."
            )

    @property
    def type(self) -> str:
        return self._name

    @property
    def rank(self) -> int:
        return self._job.rank

    @property
    def local_rank(self) -> int:
        return self._job.local_rank

    @property
    def num_workers(self) -> int:
        return self._job.size

    def init(self, key: Any, value: Any) -> None:
        super().init(key, _each_key(key, value, lambda parts: self._job.broadcast(parts[0])))

    def broadcast(self, key: Any, value: Any, out: Any, priority: int = 0) -> None:
        self.init(key, value)
        self.pull(key, out, priority)

    def push(self, key: Any, value: Any, priority: int = 0) -> None:
        super().push(key, _each_key(key, value, self._sum), priority)

    def pushpull(self, key: Any, value: Any, out: Any = None, priority: int = 0) -> None:
        self.push(key, value, priority)
        self.pull(key, value if out is None else out, priority)

    def set_gradient_compression(self, compression_params: dict[str, Any]) -> None:
        self.compression_params = compression_params

    def set_optimizer(self, optimizer: mx.optimizer.Optimizer) -> None:
        """Each rank runs the optimizer itself, so later changes to it count."""
        self._set_updater(mx.optimizer.get_updater(optimizer))

    def _barrier(self) -> None:
        self._job.barrier()

    def _send_command_to_servers(self, head: int, body: str) -> None:
        raise UsageError("Under --drop-in, a script cannot send commands to the servers.")

    def _sum(self, parts: list[NDArray]) -> NDArray:
        if self.is_asynchronous or self.compression_params:
            feature = self._name if self.is_asynchronous else "gradient compression"
            raise UsageError(
                f"Under --drop-in, {feature} works only through gluon.Trainer itself, and this "
                "script pushes to the store. Launch it with --stock-servers instead of --drop-in."
            )
        first, *others = (part.as_nd_ndarray().as_in_context(mx.cpu()) for part in parts)
        if first.stype != "row_sparse":
            return self._job.allreduce(sum(others, first)).tostype(first.stype)
        everyone = self._job.allgather([tuple(read_rows(part)) for part in (first, *others)])
        return row_sparse(*add_rows([Rows(*rows) for own in everyone for rows in own]), first.shape)


def _each_key(key: Any, value: Any, combine: Callable[[list[NDArray]], NDArray]) -> Any:
    """One array for each key, from the arrays that the key has on this rank's devices."""
    if isinstance(key, list | tuple):
        return [_each_key(one, own, combine) for one, own in zip(key, value, strict=True)]
    return combine([value] if isinstance(value, NDArray) else list(value))
