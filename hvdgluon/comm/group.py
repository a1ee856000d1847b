"""The collective calls. Each opens with headers, so ranks can never pair different calls."""

import itertools
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from hvdgluon.comm import background
from hvdgluon.comm.backends.base import Backend, Channel
from hvdgluon.comm.headers import (
    EngineExchange,
    Flag,
    Header,
    HeaderExchange,
    SoloExchange,
    by_rank,
    name_ranks,
)
from hvdgluon.comm.hosts import Hosts, host_identity
from hvdgluon.comm.loading import LoadingLog, orders_differ
from hvdgluon.comm.operator_sums import OperatorSums
from hvdgluon.comm.sharing import Sharing
from hvdgluon.comm.stopping import stop_is_requested
from hvdgluon.comm.watchdog import Watchdog
from hvdgluon.errors import JobError, UsageError
from hvdgluon.launch.exits import LeftEarlyError, lost_peer_error
from hvdgluon.storage import codec
from hvdgluon.tensors.batch_norm import NOT_POSTED

T = TypeVar("T")

_SMALLEST_PAGE = 1 << 7
_LARGEST_SMALL_PAGE = 1 << 10
_LARGEST_FINE_PAGE = 1 << 14
_LARGEST_PAGE = 1 << 20
_EXIT, _PAUSE = "exit", "pause"
_OF_A_TRAINER = Flag.FOLLOWABLE | Flag.JOINED
_LOADERS_JOIN = (
    ". If the script has no join(), this job has resumed with fewer samples left in the epoch than "
    "it has ranks: finish the epoch at the earlier size"
)
_SHARED_ERRORS = (UsageError, JobError, FileNotFoundError, OSError, ValueError, MemoryError)


class Member(Protocol):
    """A trainer, as the group sees it."""

    def discard(self, flags: int) -> None:
        """Complete the sums that some rank has begun, so that nothing stays in flight."""

    def follow(self, headers: Sequence[Header]) -> None:
        """Take part, from join(), in the call that the other ranks made."""


class Group:
    def __init__(self, backend: Backend, watchdog: Watchdog, loading: LoadingLog) -> None:
        self.backend = backend
        self.loading = loading
        self.rank = backend.rank
        self.size = backend.size
        self.watchdog = watchdog
        self.members: weakref.WeakValueDictionary[int, Member] = weakref.WeakValueDictionary()
        self.followers: deque[Any] = deque(maxlen=4)
        """The latest stock trainers, kept alive so that they can follow at the script's end."""
        self.open_joins = 0
        self.should_stop = False
        """Whether any rank had been sent SIGTERM at the latest collective call."""
        self.is_in_shared_memory = False
        """Whether collective calls do without the engine."""
        self._trainer_ids = itertools.count(1)
        self._service_ids = itertools.count(-1, -1)
        self._pages: dict[int, Channel] = {}
        self._ended: JobError | None = None
        self.operator_sums = OperatorSums(self)
        with watchdog.during("init"):
            self.header_exchange: HeaderExchange = (
                EngineExchange(backend) if self.size > 1 else SoloExchange()
            )
        self.hosts = Hosts(self.allgather(host_identity(backend.host_label), "init"), self.rank)
        self.sharing = Sharing(self.allgather, self.hosts, backend)
        sums, headers = self.sharing.host_group, self.sharing.header_group
        if sums and headers and sums.size == self.size:
            self.header_exchange = headers
            self.is_in_shared_memory = True
            watchdog.late_ranks = lambda: sums.late_ranks() or headers.late_ranks()

    def next_trainer_id(self) -> int:
        """The same on every rank."""
        return next(self._trainer_ids)

    def next_service_id(self) -> int:
        """For a service on the servers that does not go by its trainer's id."""
        return next(self._service_ids)

    def finish_queued_work(self) -> None:
        """Wait for the last step and for operators that communicate, so the engine is free."""
        background.finish()
        self.finish_operators()

    def free_the_headers(self) -> None:
        """Wait only for the work that would get in the way of an exchange of headers."""
        # Sums on asynchronous servers meet at ps-lite's one barrier.
        background.finish(None if self.backend.asynchronous else self)
        self.finish_operators()

    def finish_operators(self) -> None:
        if self.operator_sums.is_used and not background.is_running_here():
            self.operator_sums.finish()

    def exchange_headers(self, header: Header) -> list[Header]:
        """Every rank's header. Raises on all ranks unless they entered the same call."""
        # A step has waited before it sent. Another wait would be for a sum that some never join.
        if not header.flags & (Flag.IN_FLIGHT | Flag.QUEUED):
            self.finish_queued_work()
        if stop_is_requested():
            header = header._replace(flags=header.flags | Flag.STOP)
        if self.loading.orders:
            header = header._replace(data_order=self.loading.take_orders())
        headers = self._exchange_with_steps(header)
        self.should_stop = any(other.flags & Flag.STOP for other in headers)
        active = [other for other in headers if not other.flags & Flag.JOINED]
        if len({other[:2] for other in active or headers}) > 1 or (
            0 < len(active) < self.size and not active[0].flags & Flag.FOLLOWABLE
        ):
            raise self._disagreement(headers)
        if orders := [other.data_order for other in headers if other.data_order]:
            self._compare_orders(orders, headers)
        return headers

    def _exchange_with_steps(self, own: Header) -> list[Header]:
        """A stock script has no join(), so a rank without batches follows from its next call."""
        while True:
            may_follow = not own.flags & _OF_A_TRAINER and not background.is_running_here()
            may_follow = may_follow and any(trainer.may_follow() for trainer in self.followers)
            header = own._replace(flags=own.flags | Flag.STOCK) if may_follow else own
            headers = self.exchange_once(header)
            if self.operator_sums.is_used:
                headers = self.operator_sums.serve(header, headers)
            steps = [other for other in headers if other.flags & Flag.FOLLOWABLE]
            if len(steps) in (0, self.size) or not all(h.flags & Flag.STOCK for h in headers):
                return headers
            joined = Header("join", steps[0].subject, Flag.JOINED)
            headers = [other if other.flags & Flag.FOLLOWABLE else joined for other in headers]
            if not may_follow or len({step[:2] for step in steps}) > 1:
                return headers
            self.members[joined.subject].follow(headers)

    def exchange_once(
        self, header: Header, values: np.ndarray | None = None, missing: int = NOT_POSTED
    ) -> list[Header]:
        """It waits for no queued work. With `missing`, the compiled batch norm has begun it."""
        if self._ended:
            raise self._ended
        if self.watchdog.interrupted and self.size > 1:
            raise JobError(
                f"Rank {self.rank} was interrupted inside {self.watchdog.interrupted}(), so its "
                "weights may be half updated. Resume from the last checkpoint. To stop cleanly, "
                "send SIGTERM and check trainer.should_stop."
            )
        self.watchdog.calls += 1
        with self.watchdog.during(header.call):
            if missing != NOT_POSTED and self.sharing.header_group:
                headers = self.sharing.header_group.finish_exchange(missing)
            else:
                headers = self.header_exchange.exchange(header, values)
            while header.call != _PAUSE and any(other.call == _PAUSE for other in headers):
                headers = self.header_exchange.exchange(header, values)
        return headers

    def let_others_pass(self) -> None:
        """One rank waits until the others have reached their next collective call."""
        self.finish_queued_work()
        self.exchange_once(Header(_PAUSE))

    def _disagreement(self, headers: Sequence[Header]) -> JobError:
        if any(header.call == _EXIT for header in headers):
            self._ended = _early_exit(headers, self.rank)
            return self._ended
        self._discard_sums(headers)
        calls = by_rank(dict(enumerate(map(_describe, headers))))
        if any(header.flags & Flag.JOINED for header in headers):
            calls += _LOADERS_JOIN
        return JobError(
            f"The ranks entered different collective calls: {calls}. All ranks must make these "
            "calls in the same order, so keep them out of `if job.rank == 0:`. If ranks have "
            "different numbers of batches, put only the training loop in `with trainer.join():`."
        )

    def _compare_orders(self, orders: list[int], headers: Sequence[Header]) -> None:
        if orders_differ(orders):
            self._discard_sums(headers)
            raise JobError(
                "The ranks' loaders differ in their data, its order, their arguments or their "
                "epoch, so samples would be lost and repeated. Build the same data set on every "
                "rank: sort what comes from a set or a folder, and seed what is random, a "
                "sampler's own generator too. After leaving a SplitSampler's loop early, call "
                "set_epoch(). For data that you have split yourself, pass shard=False."
            )

    def _discard_sums(self, headers: Sequence[Header]) -> None:
        in_flight: dict[int, int] = defaultdict(int)
        for header in headers:
            in_flight[header.subject] |= header.flags & Flag.IN_FLIGHT
        for trainer_id, flags in sorted(in_flight.items()):
            if flags:
                self.members[trainer_id].discard(flags)

    def barrier(self, call: str = "barrier") -> None:
        self.exchange_headers(Header(call))

    def allgather(self, value: Any, call: str = "allgather") -> list[Any]:
        return list(map(codec.from_bytes, self._gather(value, Header(call), self.exchange_headers)))

    def broadcast(self, value: Any, root: int = 0, call: str = "broadcast") -> Any:
        self.check_root(root)
        parts = self._gather(
            value if self.rank == root else None, Header(call, root), self.exchange_headers
        )
        return codec.from_bytes(parts[root])

    def on_root(self, work: Callable[[], T], call: str, root: int = 0) -> T:
        """Run `work` on one rank. All get its result, or all raise its error."""
        outcome: dict[str, Any] = {}
        cause = None
        if self.rank == root:
            try:
                outcome["result"] = work()
            except Exception as error:  # or the other ranks would wait for ever
                cause = error
                kind = next((k for k in _SHARED_ERRORS if isinstance(error, k)), None)
                named = str(error) if kind else f"{call}() failed on rank {root}: {error!r}"
                outcome["error"] = (_SHARED_ERRORS.index(kind or JobError), named)
        outcome = self.broadcast(outcome, root, call)
        if "error" in outcome:
            position, message = outcome["error"]
            raise _SHARED_ERRORS[position](message) from cause
        return outcome["result"]

    def reclaim_buffers(self, call: str) -> None:
        """Let new channels reuse what the engine keeps for those that all ranks have dropped."""
        if (own := self.backend.unused_buffers()) is None:
            return
        if unused := set.intersection(*map(set, self.allgather(own, call))):
            self.backend.reuse_buffers(sorted(unused))
            self.barrier(call)

    def check_root(self, root: int) -> None:
        if not isinstance(root, int | np.integer) or not 0 <= root < self.size:
            raise UsageError(f"The root must be a rank from 0 to {self.size - 1}, not {root!r}.")

    def allreduce(self, values: np.ndarray, call: str = "allreduce") -> np.ndarray:
        kinds = self.allgather(f"{values.dtype} {values.shape}", call)
        if len(set(kinds)) > 1:
            raise JobError(
                f"{call}() needs the same type and shape on every rank, but got "
                f"{by_rank(dict(enumerate(kinds)))}. Use allgather() for arrays that differ."
            )
        return self.total(values, call)

    def total(self, values: np.ndarray, call: str) -> np.ndarray:
        """For ranks that know their arrays to have one type and shape."""
        if values.dtype != np.float32:  # the one type that both engines sum
            return np.asarray(np.sum(self.allgather(values, call), axis=0, dtype=_sum_type(values)))
        total = values.flatten()
        self.sum_in_place(total, call)
        return total.reshape(values.shape)

    def open(self, values: np.ndarray, call: str) -> Channel:
        """A channel that can be in flight beside the headers and the gradients."""
        if self.size == 1 or self.is_in_shared_memory:
            return _SumOnWait(self, values, call)
        return self.backend.open(values)

    def leave(self) -> None:
        """Wait for all ranks to finish, for however long one of them still works alone."""
        self.watchdog.timeout = float("inf")
        self.barrier(_EXIT)
        self.backend.close()

    def gather_at_once(self, value: Any, call: str) -> list[Any]:
        """Inside another call: it waits for no queued work, and serves no operators."""
        return list(map(codec.from_bytes, self._gather(value, Header(call), self.exchange_once)))

    def _gather(
        self, value: Any, header: Header, exchange: Callable[[Header], list[Header]]
    ) -> list[memoryview]:
        try:
            payload = codec.to_bytes(value)
        except UsageError as error:
            payload, header = str(error).encode(), header._replace(flags=Flag.FAILED)
        headers = exchange(header._replace(detail=len(payload)))
        starts = [0, *itertools.accumulate(other.detail for other in headers)]
        # Sums of 16-bit words and zeros are exact in float32.
        words = np.zeros(-(-starts[-1] // 2), np.uint16)
        data = words.view(np.uint8)
        data[starts[self.rank] : starts[self.rank + 1]] = np.frombuffer(payload, np.uint8)
        self.sum_in_place(words, header.call)
        parts = [data[start:stop].data for start, stop in itertools.pairwise(starts)]
        for rank, other in enumerate(headers):
            if other.flags & Flag.FAILED:
                raise UsageError(f"{header.call}() on rank {rank}: {bytes(parts[rank]).decode()}")
        return parts

    def sum_in_place(self, values: np.ndarray, call: str) -> None:
        """Inside a call whose headers have told all ranks the length."""
        if self.size == 1:
            return
        if values.dtype == np.float64:  # the engines sum only float32, so every rank adds them up
            rows = np.zeros((self.size, len(values)))
            rows[self.rank] = values
            self.sum_in_place(rows.reshape(-1).view(np.uint16), call)
            with np.errstate(all="ignore"):
                values[:] = rows.sum(axis=0)
            return
        if self.is_in_shared_memory and self.sharing.host_group:
            with self.watchdog.during(call):
                self.sharing.host_group.sum_in_place(values)
            return
        for start in range(0, len(values), _LARGEST_PAGE):
            part = values[start : start + _LARGEST_PAGE]
            length = _page_length(len(part))
            with self.watchdog.during(call):
                if length not in self._pages:
                    small = length <= _LARGEST_SMALL_PAGE
                    open_page = self.backend.open_small if small else self.backend.open
                    self._pages[length] = open_page(np.zeros(length, np.float32))
                page = self._pages[length]
                page.values[: len(part)] = part
                page.values[len(part) :] = 0
                page.start()
                page.wait()
            part[:] = page.values[: len(part)]


class _SumOnWait(Channel):
    """On one host there is no latency to hide."""

    def __init__(self, group: Group, values: np.ndarray, call: str) -> None:
        self.values = values
        self._group, self._call = group, call

    def start(self) -> None:
        """All happens in `wait`."""

    def wait(self) -> None:
        self._group.sum_in_place(self.values, self._call)


def _page_length(values: int) -> int:
    """A power of two. Short pages, which a sparse step sends, come in finer steps."""
    length = max(_SMALLEST_PAGE, 1 << (values - 1).bit_length())
    step = max(_SMALLEST_PAGE, length // 8) if length <= _LARGEST_FINE_PAGE else length
    return -(-values // step) * step


def _sum_type(values: np.ndarray) -> np.dtype:
    return np.dtype(np.int64) if values.dtype == bool else values.dtype


def _describe(header: Header) -> str:
    if header.flags & _OF_A_TRAINER:
        return f"{header.call}() of trainer {header.subject}"
    return f"{header.call}({f'root {header.subject}' if header.subject else ''})"


def _early_exit(headers: Sequence[Header], own_rank: int) -> JobError:
    left = [rank for rank, header in enumerate(headers) if header.call == _EXIT]
    waiting = {rank: _describe(header) for rank, header in enumerate(headers) if rank not in left}
    return (LeftEarlyError if own_rank in left else lost_peer_error)(
        f"The script ended on {name_ranks(left)} while the others waited for it "
        f"({by_rank(waiting)}). All ranks must make the same collective calls. If they have "
        "different numbers of batches, put the loop in `with trainer.join():`."
    )
