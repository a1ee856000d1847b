"""One loop's batches, loaded a fixed number ahead."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from hvdgluon.data.workers import Task, Workers


class Prefetcher:
    """Yields (batch, label) for each (task, label). Loading starts when it is built."""

    def __init__(self, workers: Workers, tasks: Iterator[tuple[Task, Any]], ahead: int) -> None:
        self._workers = workers
        self._tasks = tasks
        self._pending: deque[tuple[Any, Any]] = deque()
        self._submit(ahead)

    def __iter__(self) -> "Prefetcher":
        return self

    def __next__(self) -> tuple[Any, Any]:
        self._submit(1)
        if not self._pending:
            raise StopIteration
        ticket, label = self._pending[0]
        try:
            batch = self._workers.collect(ticket)
        except StopIteration as error:
            # It would pass for the end of the epoch, on this rank alone.
            raise RuntimeError("The data set or batchify_fn raised StopIteration.") from error
        self._pending.popleft()
        return batch, label

    def close(self) -> None:
        while self._pending:
            self._workers.forget(self._pending.pop()[0])

    def _submit(self, count: int) -> None:
        for task, label in islice(self._tasks, count):
            self._pending.append((self._workers.submit(task), label))
