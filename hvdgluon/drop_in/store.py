"""What `mx.kv.create("dist...")` returns under the drop-in runner."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray

from hvdgluon.comm.job import current_job, init
from hvdgluon.errors import UsageError
from hvdgluon.horovod.optimizer import DistributedOptimizer, can_queue_sum, queue_sum
from hvdgluon.tensors.rows import Rows, add_rows, read_rows
from kvstore.native import local_store_handle, row_sparse


class Store(mx.kv.KVStore):
    """A local store on each rank, which is given the sum of all ranks' pushes.

    gluon.Trainer never pushes to it. It serves Module scripts, subclasses of gluon.Trainer and
    scripts that push by hand.
    """

    def __init__(self, name: str) -> None:
        super().__init__(local_store_handle())
        self._name = name.lower()
        self.is_asynchronous = "async" in self._name
        self.compression_params: dict[str, Any] | None = None
        self._pushed: list[tuple[Any, NDArray, NDArray]] | None = None
        """With an optimizer: each key of the present push, its gradient, and its weight."""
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
        if self.is_asynchronous or self.compression_params:
            feature = self._name if self.is_asynchronous else "gradient compression"
            raise UsageError(
                f"Under --drop-in, {feature} works only through gluon.Trainer itself, and this "
                "script pushes to the store. Launch it with --stock-servers instead of --drop-in."
            )
        keys, values = (key, value) if isinstance(key, list | tuple) else ([key], [value])
        # The ranks may list the keys in different orders.
        pairs = sorted(zip(keys, values, strict=True), key=lambda pair: str(pair[0]))
        keys = [one for one, _ in pairs]
        own = _each_key(keys, [parts for _, parts in pairs], _add_up)
        if self._pushed is None:
            super().push(keys, _summed(keys, own), priority)
            return
        super().push(keys, own, priority)
        pushed, self._pushed = self._pushed, []
        updater = copy.copy(self._updater)
        updater.optimizer, updater.aggregate_updates = _Summing(updater.optimizer), True
        updater(*map(list, zip(*pushed, strict=True)))

    def pushpull(self, key: Any, value: Any, out: Any = None, priority: int = 0) -> None:
        self.push(key, value, priority)
        self.pull(key, value if out is None else out, priority)

    def set_gradient_compression(self, compression_params: dict[str, Any]) -> None:
        self.compression_params = compression_params

    def set_optimizer(self, optimizer: mx.optimizer.Optimizer) -> None:
        """Each rank runs the optimizer itself, so later changes to it count."""
        self._set_updater(lambda *parts: self._pushed.append(parts))  # type: ignore[union-attr]
        self._updater, self._pushed = mx.optimizer.get_updater(optimizer), []

    def _set_updater(self, updater: Any) -> None:
        super()._set_updater(updater)
        self._pushed = None

    def _barrier(self) -> None:
        self._job.barrier()

    def _send_command_to_servers(self, head: int, body: str) -> None:
        raise UsageError("Under --drop-in, a script cannot send commands to the servers.")


class _Summing(DistributedOptimizer):
    _averages = False

    def _sum(self, keys: Sequence[Any], gradients: Any, factor: float) -> Sequence[NDArray]:
        return _summed(keys, gradients)


def update_module(
    update: Any, weights: Sequence[Any], gradients: Sequence[Any], store: Any, names: Sequence[str]
) -> None:
    """In place of Module's one push and pull for each parameter."""
    if not isinstance(store, Store):
        update(weights, gradients, store, names)
    elif trained := [place for place, own in enumerate(gradients) if own[0] is not None]:
        keys = [names[place] for place in trained]
        store.pushpull(keys, [gradients[p] for p in trained], [weights[p] for p in trained])


def _add_up(parts: list[NDArray]) -> NDArray:
    first, *others = (part.as_nd_ndarray().as_in_context(mx.cpu()) for part in parts)
    return sum(others, first)


def _summed(keys: Sequence[Any], own: Sequence[NDArray]) -> list[NDArray]:
    """New arrays, with the sums over the ranks."""
    if not can_queue_sum(own):
        return list(map(_sum_now, own))
    with mx.autograd.pause():
        copies = [array.copy() for array in own]
    queue_sum(keys, copies)
    return copies


def _sum_now(array: NDArray) -> NDArray:
    if array.stype != "row_sparse":
        return current_job().allreduce(array).tostype(array.stype)
    everyone = current_job().allgather(tuple(read_rows(array)))
    return row_sparse(*add_rows([Rows(*rows) for rows in everyone]), array.shape)


def _each_key(key: Any, value: Any, combine: Callable[[list[NDArray]], NDArray]) -> Any:
    """One array for each key, from the arrays that the key has on this rank's devices."""
    if isinstance(key, list | tuple):
        return [_each_key(one, own, combine) for one, own in zip(key, value, strict=True)]
    return combine([value] if isinstance(value, NDArray) else list(value))
