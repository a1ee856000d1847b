"""At most one checkpoint is being written in the background, and its failure is never lost."""

import atexit
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from hvdgluon.launch.exits import exit_now

# The interpreter waits for this thread before it runs any exit handler.
_writer = ThreadPoolExecutor(1, thread_name_prefix="hvdgluon-checkpoint")
_pending: list[tuple[int, Future]] = []


def start(write: Callable[[], None]) -> None:
    atexit.unregister(_report_at_exit)
    atexit.register(_report_at_exit)  # last in, so it runs before the ranks wait for each other
    _pending.append((os.getpid(), _writer.submit(write)))


def finish() -> None:
    """Wait for the write, and raise what it raised."""
    while _pending:
        pid, write = _pending.pop()
        if pid == os.getpid():  # a forked child has no such thread
            write.result()


def _report_at_exit() -> None:
    try:
        finish()
    except Exception as error:
        print(f"The last checkpoint was not saved. {error}", file=sys.stderr)
        exit_now(1)
