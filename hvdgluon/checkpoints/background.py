"""At most one checkpoint is being written in the background, and its failure is never lost."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from hvdgluon.launch.exits import finish_at_exit

# The interpreter waits for this thread before it runs any exit handler.
_writer = ThreadPoolExecutor(1, thread_name_prefix="hvdgluon-checkpoint")
_pending: list[tuple[int, Future]] = []


def start(write: Callable[[], None]) -> None:
    _pending.append((os.getpid(), _writer.submit(write)))


def finish() -> None:
    """Wait for the write, and raise what it raised."""
    while _pending:
        pid, write = _pending.pop()
        if pid == os.getpid():  # a forked child has no such thread
            write.result()


finish_at_exit(finish, "The last checkpoint was not saved. ")
