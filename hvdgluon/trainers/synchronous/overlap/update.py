"""An update whose weights are held, and which a thread carries out once the sums are there."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from hvdgluon.optim.flat import checked_scale
from hvdgluon.tensors.holds import Hold
from hvdgluon.trainers.synchronous.overlap.stream import Stream
from hvdgluon.trainers.synchronous.reducers import Reducer
from hvdgluon.trainers.synchronous.strategy import Update
from kvstore import trace


class QueuedUpdate(ABC):
    """Call `queue` in step(). The thread then calls `run` and, whatever happens, `close`."""

    def __init__(
        self,
        ranks: int,
        update: Update,
        reducer: Reducer,
        stream: Stream | None,
        clip_norm: float | None,
    ) -> None:
        self.by_bucket = stream is not None and clip_norm is None
        """Each bucket is updated when its sum arrives. Otherwise the norm of all comes first."""
        self.ready: list[Hold] = []
        """By bucket. Each starts when its gradient can be read."""
        self.update_seconds = 0.0
        self._ranks = ranks
        self._update = update
        self._reducer = reducer
        self._stream = stream
        self._clip_norm = clip_norm
        self._buckets = reducer.buffer.layout.buckets
        self._holds: list[Hold] = []

    @abstractmethod
    def queue(self) -> None:
        """Count the update, with the optimizer's settings as they are now, and place the holds."""

    def run(self, on_backward_end: Callable[[], None], on_approval: Callable[[], None]) -> bool:
        """False if the gradient is not finite. The weights then have their old values."""

        def approve(scale: float = self._update.scale) -> None:
            self._approve(scale)
            on_approval()

        if self._stream and self.by_bucket:
            is_finite = self._stream.run(self, on_backward_end, approve)
        else:
            addends = self._sum_everything(on_backward_end)
            started = time.perf_counter()
            scale = checked_scale(self._update.scale, self._measure(addends), self._clip_norm)
            self._note_time("norm", started)
            if is_finite := scale is not None:
                approve(scale)
                for number in reversed(range(len(self._buckets))):
                    self.apply(number)
        self._reducer.host_group.barrier()  # the next gradient goes where the others still read
        if not is_finite:
            self._restore()
        return is_finite

    def apply(self, number: int) -> None:
        """Update one bucket with its sum, and let the next forward pass have its weights."""
        started = time.perf_counter()
        self._apply(number)
        self.ready[number].release()
        self._note_time(f"update {number}", started)

    def close(self, error: BaseException | None = None) -> None:
        for hold in self._holds:
            hold.release(error)

    def wait(self) -> None:
        """After `close`: until the engine is done with all holds."""
        for hold in self._holds:
            hold.wait()

    @abstractmethod
    def fill(self, number: int) -> None:
        """Wait for a bucket's gradient, and put it where the reducer takes it."""

    @abstractmethod
    def is_own_finite(self) -> bool:
        """After all buckets are filled. True on all ranks means that the sum is finite too."""

    @abstractmethod
    def _measure(self, addends: Sequence[np.ndarray]) -> float: ...

    @abstractmethod
    def _approve(self, scale: float) -> None: ...

    @abstractmethod
    def _apply(self, number: int) -> None: ...

    @abstractmethod
    def _restore(self) -> None: ...

    @abstractmethod
    def _addends(self) -> Sequence[np.ndarray]: ...

    def _hold(self, arrays: Sequence) -> Hold:
        self._holds.append(Hold(arrays))
        return self._holds[-1]

    def _sum_everything(self, on_backward_end: Callable[[], None]) -> Sequence[np.ndarray]:
        if self._stream:
            self._stream.run(self, on_backward_end, None)
            return [self._reducer.work]
        for number in range(len(self._buckets)):
            self.fill(number)
        on_backward_end()
        self._reducer.host_group.barrier()
        return self._addends()

    def _note_time(self, name: str, started: float) -> None:
        now = time.perf_counter()
        self.update_seconds += now - started
        trace.add("update", name, started, now)
