"""Gluon's DataLoader: each sample is loaded on one rank, and all ranks get the whole batch.

Augmentation has generators of its own, so the script's stay equal on all ranks. MXNet's cannot be
put back, but each thread and each worker process has its own. A data set with a generator or a
cursor of its own would give all ranks the same samples, so every rank loads its whole batches.
"""

import itertools
import sys
import weakref
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import mxnet as mx
import numpy as np
from mxnet.gluon.data import DataLoader, dataloader
from mxnet.ndarray import NDArray

from hvdgluon.data.batching import share
from hvdgluon.drop_in.single.exchange import Packed, pack
from hvdgluon.drop_in.single.generators import EqualGenerators
from hvdgluon.drop_in.single.variables import VariableWatch
from hvdgluon.hooks import replace, when_imported
from hvdgluon.tensors.randomness import derive_seed, seeded_numpy_and_python

if TYPE_CHECKING:
    from hvdgluon.drop_in.single.session import Session

_WHAT = "a batch's indices"
_STACKING = (dataloader.default_batchify_fn, dataloader.default_mp_batchify_fn)
_PLAIN = (type(None), bool, int, float, str, bytes, np.ndarray, np.generic, NDArray)


class Loading:
    def __init__(self, session: "Session", generators: EqualGenerators) -> None:
        self._session, self._generators = session, generators
        self._loops = itertools.count()
        self._keeps_state: weakref.WeakKeyDictionary[DataLoader, bool] = weakref.WeakKeyDictionary()
        replace(DataLoader, "_prefetch_iter", self._start_loop)
        replace(mx.io.MXDataIter, "next", self._next_record_batch)
        when_imported("gluoncv.data.dataloader", self._replace_in_gluoncv)

    @cached_property
    def _thread(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, "hvdgluon-loader")

    def _start_loop(self, start: Any, loader: DataLoader) -> Iterator[Any]:
        if not self._session.may_share or self._keeps_state_in_workers(loader):
            batches = start(loader)
            return map(self._first_ranks, batches) if loader._num_workers else batches
        numpy_state = zlib.crc32(np.random.get_state(legacy=False)["state"]["key"])
        seed = derive_seed(self._generators.mxnet_seed, numpy_state, next(self._loops))
        tasks = self._tasks(loader, seed)
        ahead = deque(itertools.islice(tasks, loader._prefetch if loader._num_workers else 0))

        def batches_in_order() -> Iterator[Any]:
            while True:
                ahead.extend(itertools.islice(tasks, 1))
                if not ahead:
                    return
                yield self._batch(loader, *ahead.popleft())

        return batches_in_order()

    def _keeps_state_in_workers(self, loader: DataLoader) -> bool:
        if not loader._worker_pool or loader._thread_pool or not len(loader._dataset):
            return False
        if loader not in self._keeps_state:
            modes = mx.util.is_np_shape(), mx.util.is_np_array()
            ticket = loader._worker_pool.apply_async(_probe, (modes,))
            self._keeps_state[loader] = ticket.get(loader._timeout)
        return self._keeps_state[loader]

    def _tasks(self, loader: DataLoader, seed: int) -> Iterator[tuple[list[Any], Any]]:
        """Each batch's indices, and a function that waits for this rank's share."""
        exchange = self._session.exchange
        for number, batch in enumerate(loader._batch_sampler):
            indices = list(batch)
            own = indices[share(0, len(indices), exchange.rank, exchange.size)]
            modes = mx.util.is_np_shape(), mx.util.is_np_array()
            stacks = loader._batchify_fn in _STACKING
            task = own, stacks, derive_seed(seed, number, exchange.rank), modes
            if loader._worker_pool and not loader._thread_pool:
                ticket = loader._worker_pool.apply_async(_load, (None, *task))
                yield indices, lambda ticket=ticket: ticket.get(loader._timeout)
            else:  # with threads that load ahead, NumPy's generator could not be put back
                yield (
                    indices,
                    lambda t=task: self._thread.submit(_load, loader._dataset, *t).result(),
                )

    def _batch(self, loader: DataLoader, indices: list[Any], wait: Any) -> Any:
        batch = None
        if loader not in self._keeps_state:
            with VariableWatch() as variables:
                samples = [loader._dataset[index] for index in indices]
            self._keeps_state[loader] = variables.has_changed
            batch = self._first_ranks(loader._batchify_fn(samples))
        elif self._session.may_share and not self._keeps_state[loader]:
            order = np.array([zlib.crc32(repr(indices).encode()) if _are_numbers(indices) else 0])
            shares = self._session.exchange.gather(wait(), _WHAT, [order])
            if all(part is not None for part in shares):
                parts = [item for part in shares for item in part]
                stacks = loader._batchify_fn in _STACKING
                batch = _concatenate(parts) if stacks else loader._batchify_fn(parts)
        if batch is None:  # every rank loads it all, and so raises the same error
            batch = loader._batchify_fn([loader._dataset[index] for index in indices])
        if loader._pin_memory:
            return dataloader._as_in_context(batch, mx.cpu_pinned(loader._pin_device_id))
        return batch

    def _first_ranks(self, batch: Any) -> Any:
        """For a source whose workers draw in no fixed order."""
        if not self._session.may_share or not _is_plain(batch):
            return batch
        exchange = self._session.exchange
        first = exchange.gather(pack(None if exchange.rank else batch), "a batch")[0]
        return first if exchange.rank else batch

    def _next_record_batch(self, next_batch: Any, iterator: Any) -> Any:
        batch = next_batch(iterator)
        batch.data, batch.label = self._first_ranks((batch.data, batch.label))
        return batch

    def _replace_in_gluoncv(self) -> None:
        kind = vars(sys.modules["gluoncv.data.dataloader"])["RandomTransformDataLoader"]
        replace(kind, "__iter__", lambda start, loader: map(self._first_ranks, start(loader)))


def _load(
    dataset: Any, indices: list[Any], stacks: bool, seed: int, modes: tuple[bool, bool]
) -> Packed:
    """A list of the samples, or of their stack. None if they cannot be loaded here, or sent."""
    dataset = dataloader._worker_dataset if dataset is None else dataset
    try:
        mx.util.set_np(*modes)
        mx.random.seed(seed >> 1, mx.cpu())  # A C int. A forked worker must not touch a GPU.
        with seeded_numpy_and_python(seed):
            samples = [dataset[index] for index in indices]
        if stacks and samples:
            samples = [dataloader.default_batchify_fn(samples)]
        return pack(samples if _is_plain(samples) else None)
    except Exception:
        return pack(None)


def _probe(modes: tuple[bool, bool]) -> bool:
    """In a worker: whether loading a sample changes the data set."""
    mx.util.set_np(*modes)
    with VariableWatch() as variables, suppress(Exception):  # the real batch will raise it
        dataloader._worker_dataset[0]
    return variables.has_changed


def _is_plain(value: Any) -> bool:
    """Whether another rank would get a value of the same types."""
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return isinstance(value, _PLAIN) and getattr(value, "dtype", None) != np.dtype(object)


def _are_numbers(indices: Sequence[Any]) -> bool:
    return all(isinstance(index, int | np.integer) for index in indices)


def _concatenate(stacks: Sequence[Any]) -> Any:
    """None if one process would have stacked the samples otherwise, or failed."""
    if isinstance(stacks[0], list):
        fields = [_concatenate(parts) for parts in zip(*stacks, strict=False)]
        return None if any(field is None for field in fields) else fields
    if len({(stack.shape[1:], stack.dtype) for stack in stacks}) > 1:
        return None
    if isinstance(stacks[0], mx.np.ndarray):
        return mx.np.concatenate(stacks)
    return mx.nd.concat(*stacks, dim=0)
