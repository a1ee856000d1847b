"""`DataLoader`: Gluon's loader, with every global batch split over the ranks."""

import bisect
import dis
import inspect
import math
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any

import mxnet as mx
from mxnet.gluon.data import BatchSampler
from mxnet.gluon.data.dataloader import default_batchify_fn, default_mp_batchify_fn

from hvdgluon import migrations
from hvdgluon.comm.job import Job, current_group, current_job
from hvdgluon.data.batching import rank_batches, share, whole_number
from hvdgluon.data.order import GlobalOrder
from hvdgluon.data.prefetch import Prefetcher
from hvdgluon.data.streams import with_global_streams
from hvdgluon.data.workers import NoWorkers, ProcessWorkers, Task, ThreadWorkers, Workers
from hvdgluon.errors import UsageError
from hvdgluon.tensors.datasets import dataset_checksum
from hvdgluon.tensors.loader import GluonLoader, batch_sampler_arguments
from hvdgluon.tensors.randomness import derive_seed
from kvstore import trace

_LONGEST_WAIT = 2e6  # Seconds. More overflows the milliseconds of poll(2).


@dataclass(eq=False)
class _Progress:
    """For each batch that one loop has yielded: the `time.monotonic`, and the position after it."""

    times: list[float] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    is_open: bool = True


class DataLoader(GluonLoader):
    """Takes `gluon.data.DataLoader`'s arguments, and yields this rank's part of each global batch.

    `batch_size` is per rank; `global_batch_size` instead fixes the total at any job size. The
    global order depends on `seed` and `epoch` alone. `sampler` and `batch_sampler` describe the
    global order and the global batches. `shard=False` gives this rank everything. The loader never
    communicates, so a rank may use it alone. The next collective call compares the ranks' loops.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        shuffle: bool = False,
        sampler: Any = None,
        last_batch: str | None = None,
        batch_sampler: Any = None,
        batchify_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        pin_memory: bool = False,
        pin_device_id: int | None = None,
        prefetch: int | None = None,
        thread_pool: bool = False,
        timeout: float = 120,
        auto_reload: bool = False,
        *,
        seed: int = 0,
        global_batch_size: int | None = None,
        shard: bool = True,
    ) -> None:
        if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
            raise UsageError(
                f"The data set needs __getitem__ and __len__, and {type(dataset).__name__} lacks "
                "one. Wrap arrays in gluon.data.ArrayDataset."
            )
        job = current_job()
        self._job_rank, self._loading = job.rank, current_group().loading
        self._rank, self._size = (job.rank, job.size) if shard else (0, 1)
        self._seed = whole_number("seed", seed)

        if batch_sampler is not None:
            others = (batch_size, global_batch_size, sampler, last_batch)
            if shuffle or any(other is not None for other in others):
                raise UsageError(
                    "batch_sampler decides the batches alone. Leave out batch_size, "
                    "global_batch_size, shuffle, sampler and last_batch."
                )
            sampler = batch_sampler
            if type(batch_sampler) is BatchSampler:
                sampler, global_batch_size, last_batch = batch_sampler_arguments(batch_sampler)
        elif shuffle and sampler is not None:
            raise UsageError("sampler decides the order alone. Leave out shuffle.")
        if last_batch not in (None, "keep", "discard", "rollover"):
            raise UsageError(
                f"last_batch must be 'keep', 'discard' or 'rollover', not {last_batch!r}."
            )
        if batch_sampler is None or global_batch_size is not None:
            global_batch_size = _global_batch(batch_size, global_batch_size, self._size)
            if batch_size is not None:
                sampler = with_global_streams(sampler, batch_size, global_batch_size)
            rows = share(0, global_batch_size, self._rank, self._size)
            batch_size = rows.stop - rows.start
        self._order = GlobalOrder(
            len(dataset), global_batch_size, last_batch or "keep", shuffle, sampler, self._seed
        )
        if self._size > 1:
            data = dataset_checksum(dataset)
            self._common = data, self._order.identity(), global_batch_size, last_batch or "keep"
        self._is_shuffled = shuffle

        if pin_device_id is None:
            pin_device_id = job.ctx.device_id if pin_memory else 0
        device_id = whole_number("pin_device_id", pin_device_id, 0)
        self._pinned = mx.cpu_pinned(device_id) if pin_memory else None
        num_workers = max(0, whole_number("num_workers", num_workers))
        prefetch = 2 * num_workers if prefetch is None else whole_number("prefetch", prefetch)
        self._prefetch = max(0, prefetch)
        if batchify_fn is None:
            is_forked = num_workers and not thread_pool
            batchify_fn = default_mp_batchify_fn if is_forked else default_batchify_fn
        self._set_gluon_attributes(dataset, batchify_fn, num_workers, batch_size)
        self._workers = _start_workers(dataset, batchify_fn, num_workers, thread_pool, timeout, job)
        self.auto_reload = auto_reload
        self._preloaded: Prefetcher | None = None
        self._counted = (-1, 0), 0
        self._move_to(epoch=0, start=0)

    @property
    def epoch(self) -> int:
        """The epoch that the next loop runs. It advances when a loop ends after its last batch."""
        return self._epoch + self._left_at_end

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. Naming the current epoch keeps a restored position."""
        epoch = whole_number("epoch", epoch, 0)
        self._left_at_end = False
        if epoch != self._epoch:
            self._move_to(epoch, start=0)

    def refresh(self) -> None:
        """Start loading the next loop's batches now, from the data set as it is now."""
        self.clean()
        self._preloaded = self._start_loading()

    def clean(self) -> None:
        """Drop the batches that were loaded ahead for the next loop."""
        if self._preloaded is not None:
            self._preloaded.close()
        self._preloaded = None

    def __len__(self) -> int:
        """The number of batches that the next loop yields on this rank."""
        place = self._next_place()
        if place != self._counted[0]:
            count, start = self._order.skip_full_batches(*place)
            self._counted = place, count + len(self._batches(place[0], start))
        return self._counted[1]

    def __iter__(self) -> Iterator[Any]:
        if self._left_at_end:  # zip() takes its second loader's last batch, and never asks again
            self._move_to(self._epoch + 1, start=0)
        loops = self._loops
        with ExitStack() as joined:
            if self._join and self._leaves_ranks_without_a_batch():
                joined.enter_context(self._join())
            try:
                yield from self._run_loop()
            except GeneratorExit:  # the other ranks still wait for this one to leave the join
                return
        if loops is self._loops:  # Otherwise the loop's body has moved the loader elsewhere.
            self._move_to(self._epoch + 1, start=0)

    def state_dict(self, until: float = math.inf, is_interrupted: bool = False) -> dict[str, Any]:
        """The epoch, and how many samples of its global order have been yielded.

        The arguments are for `save_checkpoint`. Batches yielded at the `time.monotonic` of `until`,
        or later, count as unused. A loop that `is_interrupted` at its last batch is not over.
        """
        used = [loop.positions[: bisect.bisect_left(loop.times, until)] for loop in self._loops]
        epoch, position = self._epoch, next((each[-1] for each in used[::-1] if each), self._start)
        if self._left_at_end and not is_interrupted and self._loops[-1].times[-1] < until:
            epoch, position = epoch + 1, 0
        return {
            "format": migrations.LOADER_FORMAT,
            "epoch": epoch,
            "position": position,
            "order_checksum": self._order.checksum(epoch) if position else None,
            **self._order.identity(),
        }

    def first_yield_after(self, moment: float) -> float:
        """For `save_checkpoint`: a `time.monotonic`, or infinity if this epoch has had none."""
        later = (loop.times[bisect.bisect(loop.times, moment) :] for loop in self._loops)
        return min((times[0] for times in later if times), default=math.inf)

    def load_state_dict(
        self, state: Mapping[str, Any], join: Callable[[], AbstractContextManager] | None = None
    ) -> None:
        """Make the next loop go on from `state`, which a job of any size may have saved.

        `load_checkpoint` passes the trainer's `join`, in case the epoch has fewer samples left than
        the job has ranks.
        """
        self.check_state_dict(state)
        state = migrations.loader_state(state)
        self._move_to(int(state["epoch"]), int(state["position"]))
        self._join: Callable[[], AbstractContextManager] | None = join

    def check_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raise `UsageError` unless `load_state_dict` would succeed."""
        expected = self.state_dict()
        state = migrations.loader_state(state) if isinstance(state, Mapping) else {}
        if state.get("format") != migrations.LOADER_FORMAT:
            raise UsageError(
                f"This is not a loader state of format {migrations.LOADER_FORMAT}. Pass what "
                "DataLoader.state_dict() returned; one from a newer hvdgluon needs that version."
            )
        if missing := sorted(expected.keys() - state.keys()):
            raise UsageError(f"The loader state lacks {missing}. Pass all of state_dict().")
        for name, ours in self._order.identity().items():
            if state[name] != ours:
                raise UsageError(
                    f"The saved position is that of another loader: its {name} was "
                    f"{state[name]!r}, and this one's is {ours!r}. Build the loader as before, or "
                    "leave its state out and call set_epoch()."
                )
        epoch = whole_number("The saved epoch", state["epoch"], 0)
        position = whole_number("The saved position", state["position"], 0)
        if position > (length := len(self._order.indices(epoch))):
            raise UsageError(
                f"The saved position ({position}) is past the end of epoch {epoch} ({length} "
                "samples). Build the loader as before, or leave its state out and call set_epoch()."
            )
        if state["order_checksum"] not in (None, self._order.checksum(epoch)):
            raise UsageError(
                f"The sampler gives another order for epoch {epoch} than when the position was "
                "saved, so samples would be lost and repeated. Give it a set_epoch(epoch) method "
                "that fixes its order, or leave the loader's state out."
            )

    def _run_loop(self) -> Iterator[Any]:
        asked_at, loops, loop, length = time.perf_counter(), self._loops, _Progress(), len(self)
        self._note_start()
        asked_from = _calling()
        batches, self._preloaded = self._preloaded or self._start_loading(), None
        loaded = self._loading.note_loop(len(self._dataset))
        try:
            for batch, (indices, position) in batches:
                if self._pinned is not None:
                    batch = _copy_to(batch, self._pinned)
                # After one batch it may be a peek, so the loops before it still count.
                loops[:] = [loop] if loop.times else [*loops[-2:], loop]
                now = time.perf_counter()
                self._loading.seconds += now - asked_at
                trace.add("data", "data", asked_at, now, epoch=self._epoch, batch=len(loop.times))
                loaded.append(indices)
                loop.times.append(time.monotonic())
                loop.positions.append(position)
                yield batch
                asked_at = time.perf_counter()
        finally:
            batches.close()
            loop.is_open = False
            if len(loop.times) == 1 and loop in loops and any(other.is_open for other in loops):
                loops.remove(loop)
            is_peek = loop not in loops or (
                length == 1 and asked_from is not None and asked_from == _calling()
            )
            self._left_at_end = loops is self._loops and len(loop.times) == length and not is_peek

    def _note_start(self) -> None:
        if self._size > 1:
            order = self._is_shuffled and self._epoch, self._order.checksum(self._epoch)
            self._loading.orders.add(zlib.crc32(repr((self._common, order, self._start)).encode()))
        if self._is_shuffled and any(
            not loop.is_open and len(loop.times) > 1 for loop in self._loops
        ):
            warnings.warn(
                "This loop repeats the batches of one that was left early. For a new shuffle, call "
                "loader.set_epoch(epoch) before each loop.",
                RuntimeWarning,
                stacklevel=4,
            )

    def _leaves_ranks_without_a_batch(self) -> bool:
        ends = self._order.batch_ends(self._epoch, self._start)
        return bool(ends) and ends[-1] - self._start < self._size

    def _move_to(self, epoch: int, start: int) -> None:
        self._left_at_end = False
        self._epoch, self._start = epoch, start
        self._loops: list[_Progress] = []
        self._join = None
        self.clean()
        if self.auto_reload:
            self.refresh()

    def _next_place(self) -> tuple[int, int]:
        """The epoch and position at which the next loop starts."""
        return (self._epoch + 1, 0) if self._left_at_end else (self._epoch, self._start)

    def _next_batches(self) -> Iterator[list[Any]]:
        epoch, start = self._next_place()
        indices = self._order.indices(epoch)
        return (indices[run].tolist() for run, _ in self._batches(epoch, start))

    def _batches(self, epoch: int, start: int) -> list[tuple[slice, int]]:
        return rank_batches(start, self._order.batch_ends(epoch, start), self._rank, self._size)

    def _start_loading(self) -> Prefetcher:
        indices = self._order.indices(self._epoch)
        # A seed for each batch, so that augmentation does not depend on which worker loads it.
        seed_at = partial(derive_seed, self._seed, self._epoch, self._job_rank)
        ends = self._order.batch_ends(self._epoch, 0) if self._start else []
        batches = self._batches(self._epoch, self._start)
        tasks = (
            (Task(indices[run].tolist(), seed_at(end), number), (indices[run], end))
            for number, (run, end) in enumerate(batches, bisect.bisect(ends, self._start))
        )
        return Prefetcher(self._workers, tasks, self._prefetch)


def _calling() -> tuple[int, int] | None:
    """The call that the script is in. `next(iter(loader))` begins and drops a loop in one call."""
    frame = inspect.currentframe()
    while frame and frame.f_globals is globals():
        frame = frame.f_back
    if frame is None or dis.opname[frame.f_code.co_code[frame.f_lasti]] == "FOR_ITER":
        return None
    return id(frame), frame.f_lasti


def _global_batch(batch_size: int | None, global_batch_size: int | None, size: int) -> int:
    if (batch_size is None) == (global_batch_size is None):
        raise UsageError(
            "Pass exactly one of batch_size (for each rank), global_batch_size (for all ranks "
            "together) and batch_sampler."
        )
    if batch_size is not None:
        return whole_number("batch_size", batch_size, 1) * size
    total = whole_number("global_batch_size", global_batch_size, 1)
    if total < size:
        raise UsageError(
            f"A global batch of {total} cannot give each of {size} ranks a sample. "
            f"Raise it to at least {size}, or run fewer ranks."
        )
    return total


def _start_workers(
    dataset: Any, batchify_fn: Callable, count: int, threads: bool, timeout: float, job: Job
) -> Workers:
    if not isinstance(timeout, Real) or not timeout > 0:
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if not callable(batchify_fn):
        raise UsageError(f"batchify_fn must be a function of a list of samples: {batchify_fn!r}.")

    def load(indices: list[Any]) -> Any:
        return batchify_fn([dataset[index] for index in indices])

    if count == 0:
        return NoWorkers(load, job.rank if job.size > 1 else None)
    timeout = min(timeout, _LONGEST_WAIT)
    if threads:
        return ThreadWorkers(load, count, timeout, job.rank)
    return ProcessWorkers(load, count, timeout)


def _copy_to(batch: Any, ctx: mx.Context) -> Any:
    if isinstance(batch, mx.nd.NDArray):
        return batch.as_in_context(ctx)
    if isinstance(batch, dict):
        return {key: _copy_to(value, ctx) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        parts = [_copy_to(part, ctx) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    return batch
