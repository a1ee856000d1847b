"""Turning lists of indices into batches: in the caller, in threads or in forked processes.

Gluon's own pool will not do. Its workers all inherit one random state, and when one dies, the loop
waits out the whole time-out.
"""

import multiprocessing
import os
import pickle
import queue
import random
import signal
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from itertools import count
from multiprocessing.connection import Connection
from multiprocessing.pool import AsyncResult, ThreadPool
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from multiprocessing.util import Finalize
from typing import Any, NamedTuple, Protocol

import mxnet as mx
import numpy as np

from hvdgluon.errors import JobError
from hvdgluon.launch.slurm import stop_signals
from hvdgluon.tensors.randomness import (
    own_draws,
    own_mxnet_draws,
    seed_mxnet_for,
    seed_numpy_and_python_for,
)

Load = Callable[[list[Any]], Any]

_GRACE_SECONDS = 1.0


class Task(NamedTuple):
    indices: list[Any]
    seed: int
    number: int
    """Of the batch in its epoch."""


class Workers(Protocol):
    def submit(self, task: Task) -> Any:
        """Start on a batch, and return a ticket for it."""

    def collect(self, ticket: Any) -> Any:
        """Wait for the batch. Raises what loading it raised."""

    def forget(self, ticket: Any) -> None:
        """Nobody will collect this batch."""


class NoWorkers:
    """Loads each batch in the caller, when it is collected."""

    def __init__(self, load: Load, rank: int | None) -> None:
        """`rank` is None in a job of one, which uses the script's generators as Gluon does."""
        self._load, self._rank = load, rank

    def submit(self, task: Task) -> Task:
        return task

    def collect(self, ticket: Task) -> Any:
        if (rank := self._rank) is None:
            return self._load(ticket.indices)
        # Seeding MXNet is too slow for each batch. The ranks' generators part at the second, when
        # a first pass has drawn the deferred weights.
        if ticket.number == 1:
            seed_mxnet_for(rank)
        with own_draws(rank), nullcontext() if ticket.number else own_mxnet_draws(rank):
            return self._load(ticket.indices)

    def forget(self, ticket: Task) -> None:
        """No work has started, so there is none to drop."""


class ThreadWorkers:
    """Threads share NumPy's and Python's generators. Each has its own of MXNet's."""

    def __init__(self, load: Load, workers: int, timeout: float, rank: int) -> None:
        self._load, self._rank = load, rank
        self._timeout = timeout
        numpy_mode = (mx.util.is_np_shape(), mx.util.is_np_array())  # Each thread has its own.
        self._pool = ThreadPool(workers, mx.util.set_np, numpy_mode)
        Finalize(self, self._pool.terminate, exitpriority=20)

    def submit(self, task: Task) -> AsyncResult:
        if task.number == 0:
            seed_numpy_and_python_for(self._rank)
        return self._pool.apply_async(_load_seeded, (self._load, task))

    def collect(self, ticket: AsyncResult) -> Any:
        ticket.wait(self._timeout)
        if not ticket.ready():
            raise _too_slow(self._timeout)
        return ticket.get()

    def forget(self, ticket: AsyncResult) -> None:
        """The pool drops a result that nothing refers to."""


class ProcessWorkers:
    """Forked once, before training starts. They end with this object or with this process."""

    def __init__(self, load: Load, workers: int, timeout: float) -> None:
        self._timeout = timeout
        self._tickets = count()
        self._wanted: set[int] = set()
        self._arrived: dict[int, tuple[Any, str | None]] = {}
        self._pipes: list[Connection] = []
        self._processes: list[BaseProcess] = []
        # Unlike weakref.finalize, this runs before multiprocessing waits for its children at exit,
        # and never in a forked child.
        Finalize(self, _stop, (self._pipes, self._processes), exitpriority=20)
        # A child would wait for ever on an operation that an engine thread had in hand at the fork.
        mx.nd.waitall()
        context = multiprocessing.get_context("fork")
        for _ in range(workers):
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            arguments = (load, theirs, self._pipes, os.getpid())
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            self._processes.append(process)
            theirs.close()

    def submit(self, task: Task) -> int:
        ticket = next(self._tickets)
        self._wanted.add(ticket)
        with suppress(ConnectionError):  # collect() reports a dead worker.
            self._pipes[ticket % len(self._pipes)].send((ticket, task))
        return ticket

    def collect(self, ticket: int) -> Any:
        while ticket not in self._arrived:
            self._receive(ticket % len(self._pipes))
        self._wanted.discard(ticket)
        value, failure = self._arrived.pop(ticket)
        if failure is not None:
            raise value from JobError(f"In a DataLoader worker:\n{failure}")
        return value

    def forget(self, ticket: int) -> None:
        self._wanted.discard(ticket)
        self._arrived.pop(ticket, None)

    def _receive(self, worker: int) -> None:
        pipe, process = self._pipes[worker], self._processes[worker]
        if not pipe.poll(self._timeout):
            raise _too_slow(self._timeout)
        try:
            # Unwanted batches are received too: that is what frees their shared memory.
            ticket, value, failure = pipe.recv()
        except (EOFError, ConnectionError, FileNotFoundError):
            process.join(_GRACE_SECONDS)
            raise JobError(
                f"A DataLoader worker (process {process.pid}) died with exit code "
                f"{process.exitcode}. If memory or /dev/shm ran out, lower num_workers or "
                "prefetch. With num_workers=0, a crash in the data set shows in this process."
            ) from None
        if ticket in self._wanted:
            self._arrived[ticket] = (value, failure)


def _load_seeded(load: Load, task: Task) -> Any:
    mx.random.seed(task.seed >> 1, mx.cpu())  # A C int. A forked child must not touch a GPU.
    return load(task.indices)


def _too_slow(timeout: float) -> JobError:
    return JobError(
        f"A DataLoader worker gave no batch in {timeout:g} s. If loading is that slow, raise "
        "timeout. Otherwise find where it is stuck with num_workers=0."
    )


def _stop(pipes: list[Connection], processes: list[BaseProcess]) -> None:
    for pipe in pipes:
        with suppress(OSError):
            pipe.send(None)  # Closing is not enough: later forks hold copies of our end.
        pipe.close()
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in processes:
        process.join(max(0.0, deadline - time.monotonic()))
        process.kill()
        process.join()


def _serve(load: Load, pipe: Connection, parent_pipes: list[Connection], parent: int) -> None:
    # A signal to the process group is for the rank, which may want more batches before it saves.
    for number in (signal.SIGINT, *stop_signals()):
        signal.signal(number, signal.SIG_IGN)
    for inherited in parent_pipes:
        inherited.close()
    tasks: queue.SimpleQueue[tuple[int, Task] | None] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, tasks, parent), daemon=True).start()
    with suppress(ConnectionError):
        while (message := tasks.get()) is not None:
            pipe.send_bytes(_reply(load, *message))


def _listen(pipe: Connection, tasks: queue.SimpleQueue, parent: int) -> None:
    """Read tasks in a thread, so that the rank never blocks on a worker that is busy sending."""
    with suppress(EOFError, ConnectionError):
        while os.getppid() == parent:
            if pipe.poll(0.5):
                if (message := pipe.recv()) is None:
                    break
                tasks.put(message)
    tasks.put(None)
    # An orphan holds copies of the rank's sockets, which would hide its death from the other ranks.
    time.sleep(_GRACE_SECONDS)
    os._exit(1)


def _reply(load: Load, ticket: int, task: Task) -> memoryview:
    try:
        random.seed(task.seed)
        np.random.seed(task.seed)
        return ForkingPickler.dumps((ticket, _load_seeded(load, task), None))
    except Exception as error:
        failure = traceback.format_exc()
        try:
            portable = pickle.loads(pickle.dumps(error))
        except Exception:
            portable = JobError(f"{type(error).__name__}: {error}")
        return ForkingPickler.dumps((ticket, portable, failure))
