"""The collective calls. Each opens with a roll call, so ranks can never pair different ones."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from hvdgluon.backends.base import Backend, Channel
from hvdgluon.errors import JobError, UsageError
from hvdgluon.group import roll_call as marks
from hvdgluon.group.hosts import Hosts, host_identity
from hvdgluon.group.roll_call import EngineRollCall, Entry, RollCall, SoloRollCall, by_rank
from hvdgluon.group.sharing import Sharing
from hvdgluon.group.watchdog import Watchdog
from hvdgluon.state import codec

T = TypeVar("T")

_SMALLEST_PAGE = 1 << 10
_LARGEST_PAGE = 1 << 20
_EXIT = "exit"


class Member(Protocol):
    """A trainer, as the group sees it."""

    def discard_round(self) -> None:
        """Complete a sum that some rank has begun, so that nothing stays in flight."""

    def follow(self, entries: Sequence[Entry]) -> None:
        """Take part, from join(), in the call that the other ranks made."""


class Group:
    def __init__(self, backend: Backend, watchdog: Watchdog) -> None:
        self.backend = backend
        self.rank = backend.rank
        self.size = backend.size
        self.watchdog = watchdog
        self.members: weakref.WeakValueDictionary[int, Member] = weakref.WeakValueDictionary()
        self.open_joins = 0
        self._numbers = itertools.count(1)
        self._pages: dict[int, Channel] = {}
        self._ended: JobError | None = None
        with watchdog.during("init"):
            self._roll_call: RollCall = EngineRollCall(backend) if self.size > 1 else SoloRollCall()
        self.hosts = Hosts(self.allgather(host_identity(backend.host_label), "init"), self.rank)
        self.sharing = Sharing(self)
        if self.sharing.team and self.sharing.team.size == self.size:
            self._roll_call = self.sharing.team
            watchdog.late_ranks = self.sharing.team.late_ranks

    def next_number(self) -> int:
        """A new trainer's number, the same on every rank."""
        return next(self._numbers)

    def roll_call(self, entry: Entry) -> list[Entry]:
        """Every rank's entry. Raises on all ranks unless they entered the same call."""
        if self._ended:
            raise self._ended
        if self.watchdog.interrupted and self.size > 1:
            raise JobError(
                f"Rank {self.rank} was interrupted inside {self.watchdog.interrupted}(), so its "
                "weights may be half updated. Resume from the last checkpoint. To stop cleanly, "
                "send SIGTERM and check trainer.should_stop."
            )
        self.watchdog.calls += 1
        with self.watchdog.during(entry.call):
            entries = self._roll_call.exchange(entry)
        active = [other for other in entries if not other.flags & marks.JOINED]
        if len({other[:2] for other in active or entries}) > 1 or (
            0 < len(active) < self.size and not active[0].flags & marks.FOLLOWABLE
        ):
            raise self._disagreement(entries)
        return entries

    def _disagreement(self, entries: Sequence[Entry]) -> JobError:
        if any(entry.call == _EXIT for entry in entries):
            self._ended = _early_exit(entries)
            return self._ended
        for number in sorted({entry.subject for entry in entries if entry.flags & marks.SENT}):
            self.members[number].discard_round()
        calls = by_rank(dict(enumerate(map(_describe, entries))))
        return JobError(
            f"The ranks entered different collective calls: {calls}. All ranks must make these "
            "calls in the same order, so keep them out of `if job.rank == 0:`. If ranks have "
            "different numbers of batches, put only the training loop in `with trainer.join():`."
        )

    def barrier(self, call: str = "barrier") -> None:
        self.roll_call(Entry(call))

    def allgather(self, value: Any, call: str = "allgather") -> list[Any]:
        return [codec.from_bytes(part) for part in self._gather(value, Entry(call), sends=True)]

    def broadcast(self, value: Any, root: int = 0, call: str = "broadcast") -> Any:
        self.check_root(root)
        parts = self._gather(value, Entry(call, subject=root), sends=self.rank == root)
        return codec.from_bytes(parts[root])

    def on_root(self, work: Callable[[], T], call: str, root: int = 0) -> T:
        """Run `work` on one rank. All get its result, or all raise its error."""
        outcome: dict[str, Any] = {}
        if self.rank == root:
            try:
                outcome["result"] = work()
            except tuple(_SHARED_ERRORS.values()) as error:
                kind = next(name for name, k in _SHARED_ERRORS.items() if isinstance(error, k))
                outcome["error"] = (kind, str(error))
        outcome = self.broadcast(outcome, root, call)
        if "error" in outcome:
            kind, message = outcome["error"]
            raise _SHARED_ERRORS[kind](message)
        return outcome["result"]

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
        self._sum(total, call)
        return total.reshape(values.shape)

    def leave(self) -> None:
        """Wait for all ranks to finish, for however long one of them still works alone."""
        self.watchdog.timeout = float("inf")
        self.barrier(_EXIT)
        self.backend.close()

    def _gather(self, value: Any, entry: Entry, sends: bool) -> list[memoryview]:
        payload, problem = b"", None
        try:
            payload = codec.to_bytes(value) if sends else b""
        except UsageError as error:
            payload, problem = str(error).encode(), error
        entries = self.roll_call(entry._replace(detail=len(payload), fingerprint=bool(problem)))
        starts = [0, *itertools.accumulate(other.detail for other in entries)]
        # Sums of 16-bit words and zeros are exact in float32.
        words = np.zeros(-(-starts[-1] // 2), np.uint16)
        data = words.view(np.uint8)
        data[starts[self.rank] : starts[self.rank + 1]] = np.frombuffer(payload, np.uint8)
        self._sum(words, entry.call)
        parts = [data[start:stop].data for start, stop in itertools.pairwise(starts)]
        for rank, other in enumerate(entries):
            if other.fingerprint:
                raise UsageError(f"{entry.call}() on rank {rank}: {bytes(parts[rank]).decode()}")
        return parts

    def _sum(self, values: np.ndarray, call: str) -> None:
        """Sum in place, through a few reused channels: the kvstore never frees a key."""
        if self.size == 1:
            return
        for start in range(0, len(values), _LARGEST_PAGE):
            part = values[start : start + _LARGEST_PAGE]
            length = max(_SMALLEST_PAGE, 1 << (len(part) - 1).bit_length())
            with self.watchdog.during(call):
                if length not in self._pages:
                    small = length == _SMALLEST_PAGE
                    open_page = self.backend.open_small if small else self.backend.open
                    self._pages[length] = open_page(np.zeros(length, np.float32))
                page = self._pages[length]
                page.values[: len(part)] = part
                page.values[len(part) :] = 0
                page.start()
                page.wait()
            part[:] = page.values[: len(part)]


_SHARED_ERRORS: dict[str, type[Exception]] = {
    kind.__name__: kind for kind in (UsageError, JobError, FileNotFoundError, OSError)
}


def _sum_type(values: np.ndarray) -> np.dtype:
    return np.dtype(np.int64) if values.dtype == bool else values.dtype


def _describe(entry: Entry) -> str:
    if entry.flags & (marks.FOLLOWABLE | marks.JOINED):
        return f"{entry.call}() of trainer {entry.subject}"
    return f"{entry.call}({f'root {entry.subject}' if entry.subject else ''})"


def _early_exit(entries: Sequence[Entry]) -> JobError:
    left = [rank for rank, entry in enumerate(entries) if entry.call == _EXIT]
    waiting = {rank: _describe(entry) for rank, entry in enumerate(entries) if rank not in left}
    return JobError(
        f"The script ended on {marks.name_ranks(left)} while the others waited for it "
        f"({by_rank(waiting)}). All ranks must make the same collective calls. If they have "
        "different numbers of batches, put the loop in `with trainer.join():`."
    )
