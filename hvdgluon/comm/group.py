"""The collective calls. Each opens with headers, so ranks can never pair different calls."""

import itertools
import weakref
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
from hvdgluon.comm.host_group import SharedMemoryGroup
from hvdgluon.comm.hosts import Hosts, host_identity
from hvdgluon.comm.operator_sums import OperatorSums
from hvdgluon.comm.sharing import Sharing
from hvdgluon.comm.watchdog import Watchdog
from hvdgluon.errors import JobError, UsageError
from hvdgluon.launch.exits import LeftEarlyError, lost_peer_error
from hvdgluon.storage import codec

T = TypeVar("T")

_SMALLEST_PAGE = 1 << 7
_LARGEST_SMALL_PAGE = 1 << 10
_LARGEST_FINE_PAGE = 1 << 14
_LARGEST_PAGE = 1 << 20
_EXIT = "exit"
_SHARED_ERRORS = (UsageError, JobError, FileNotFoundError, OSError, ValueError, MemoryError)


class Member(Protocol):
    """A trainer, as the group sees it."""

    def discard_round(self) -> None:
        """Complete a sum that some rank has begun, so that nothing stays in flight."""

    def follow(self, headers: Sequence[Header]) -> None:
        """Take part, from join(), in the call that the other ranks made."""


class Group:
    def __init__(self, backend: Backend, watchdog: Watchdog) -> None:
        self.backend = backend
        self.rank = backend.rank
        self.size = backend.size
        self.watchdog = watchdog
        self.members: weakref.WeakValueDictionary[int, Member] = weakref.WeakValueDictionary()
        self.open_joins = 0
        self._trainer_ids = itertools.count(1)
        self._service_ids = itertools.count(-1, -1)
        self._pages: dict[int, Channel] = {}
        self._ended: JobError | None = None
        self.operator_sums = OperatorSums(self._exchange_once, self.sum_in_place)
        with watchdog.during("init"):
            self._exchange: HeaderExchange = (
                EngineExchange(backend) if self.size > 1 else SoloExchange()
            )
        self.hosts = Hosts(self.allgather(host_identity(backend.host_label), "init"), self.rank)
        self.sharing = Sharing(self.allgather, self.hosts, backend)
        if self.sharing.host_group and self.sharing.host_group.size == self.size:
            self._exchange = self.sharing.host_group
            watchdog.late_ranks = self.sharing.host_group.late_ranks

    @property
    def is_in_shared_memory(self) -> bool:
        """Whether collective calls do without the engine."""
        return isinstance(self._exchange, SharedMemoryGroup)

    def next_trainer_id(self) -> int:
        """The same on every rank."""
        return next(self._trainer_ids)

    def next_service_id(self) -> int:
        """For a service on the servers that does not go by its trainer's id."""
        return next(self._service_ids)

    def finish_queued_work(self) -> None:
        """Wait for the last step and for operators that communicate, so the engine is free."""
        background.finish()
        if not background.is_caller():
            self.operator_sums.finish()

    def exchange_headers(self, header: Header) -> list[Header]:
        """Every rank's header. Raises on all ranks unless they entered the same call."""
        # A step has waited before it sent. Another wait would be for a sum that some never join.
        if not header.flags & Flag.SENT:
            self.finish_queued_work()
        while self.operator_sums.take_part(headers := self._exchange_once(header)):
            pass
        active = [other for other in headers if not other.flags & Flag.JOINED]
        if len({other[:2] for other in active or headers}) > 1 or (
            0 < len(active) < self.size and not active[0].flags & Flag.FOLLOWABLE
        ):
            raise self._disagreement(headers)
        return headers

    def _exchange_once(self, header: Header) -> list[Header]:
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
            return self._exchange.exchange(header)

    def _disagreement(self, headers: Sequence[Header]) -> JobError:
        if any(header.call == _EXIT for header in headers):
            self._ended = _early_exit(headers, self.rank)
            return self._ended
        for number in sorted({header.subject for header in headers if header.flags & Flag.SENT}):
            self.members[number].discard_round()
        calls = by_rank(dict(enumerate(map(_describe, headers))))
        return JobError(
            f"The ranks entered different collective calls: {calls}. All ranks must make these "
            "calls in the same order, so keep them out of `if job.rank == 0:`. If ranks have "
            "different numbers of batches, put only the training loop in `with trainer.join():`."
        )

    def barrier(self, call: str = "barrier") -> None:
        self.exchange_headers(Header(call))

    def allgather(self, value: Any, call: str = "allgather") -> list[Any]:
        return [codec.from_bytes(part) for part in self._gather(value, Header(call), sends=True)]

    def broadcast(self, value: Any, root: int = 0, call: str = "broadcast") -> Any:
        self.check_root(root)
        parts = self._gather(value, Header(call, subject=root), sends=self.rank == root)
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
        if values.dtype != np.float32:  # the one type that both engines sum
            return np.asarray(np.sum(self.allgather(values, call), axis=0, dtype=_sum_type(values)))
        total = values.flatten()
        self.sum_in_place(total, call)
        return total.reshape(values.shape)

    def leave(self) -> None:
        """Wait for all ranks to finish, for however long one of them still works alone."""
        self.watchdog.timeout = float("inf")
        self.barrier(_EXIT)
        self.backend.close()

    def _gather(self, value: Any, header: Header, sends: bool) -> list[memoryview]:
        payload, problem = b"", None
        try:
            payload = codec.to_bytes(value) if sends else b""
        except UsageError as error:
            payload, problem = str(error).encode(), error
        headers = self.exchange_headers(
            header._replace(detail=len(payload), fingerprint=bool(problem))
        )
        starts = [0, *itertools.accumulate(other.detail for other in headers)]
        # Sums of 16-bit words and zeros are exact in float32.
        words = np.zeros(-(-starts[-1] // 2), np.uint16)
        data = words.view(np.uint8)
        data[starts[self.rank] : starts[self.rank + 1]] = np.frombuffer(payload, np.uint8)
        self.sum_in_place(words, header.call)
        parts = [data[start:stop].data for start, stop in itertools.pairwise(starts)]
        for rank, other in enumerate(headers):
            if other.fingerprint:
                raise UsageError(f"{header.call}() on rank {rank}: {bytes(parts[rank]).decode()}")
        return parts

    def sum_in_place(self, values: np.ndarray, call: str) -> None:
        """Inside a call whose headers have told all ranks the length. It sums in float32."""
        if self.size == 1:
            return
        if isinstance(self._exchange, SharedMemoryGroup):
            with self.watchdog.during(call):
                self._exchange.sum_in_place(values)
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


def _page_length(values: int) -> int:
    """A power of two. Short pages, which a sparse step sends, come in finer steps."""
    length = max(_SMALLEST_PAGE, 1 << (values - 1).bit_length())
    step = max(_SMALLEST_PAGE, length // 8) if length <= _LARGEST_FINE_PAGE else length
    return -(-values // step) * step


def _sum_type(values: np.ndarray) -> np.dtype:
    return np.dtype(np.int64) if values.dtype == bool else values.dtype


def _describe(header: Header) -> str:
    if header.flags & (Flag.FOLLOWABLE | Flag.JOINED):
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
