"""Sums by Horovod's allreduce."""

import ctypes
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
from mxnet.ndarray import NDArray

from hvdgluon.comm.backends.base import Backend, Channel, IdleChannel
from hvdgluon.errors import JobError
from hvdgluon.launch.outer_job import OuterJob
from kvstore.native import as_ndarray

_LINGER = "horovod_linger_microseconds"
_LINGER_SHARE, _LONGEST_LINGER_SECONDS = 0.03, 0.003


class _Allreduce(Channel):
    def __init__(self, hvd: ModuleType, values: Any, name: str, ranks: Any) -> None:
        """`values` is a NumPy array, or an NDArray on any device."""
        self.values = values
        self._hvd = hvd
        self._tensor = values if isinstance(values, NDArray) else as_ndarray(values)
        self.arrays = [self._tensor]
        self._name = name
        self._ranks = ranks

    def start(self) -> None:
        self._hvd.allreduce_(
            self._tensor, op=self._hvd.Sum, name=self._name, process_set=self._ranks
        )

    def wait(self) -> None:
        self._tensor.wait_to_read()


@contextmanager
def _new_threads_never_preempt() -> Iterator[None]:
    """Gloo's socket thread spins on a lock that Horovod's thread holds while it sends.

    On one core, waking it preempts the holder, and it spins for a whole time slice: most of the
    cost of a small allreduce. Threads inherit SCHED_BATCH, under which a wake-up does not preempt.
    """
    ordinary = os.sched_getscheduler(0) == os.SCHED_OTHER
    with ExitStack() as restore:
        with suppress(OSError):
            if ordinary:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _load() -> ModuleType:
    try:
        # Not horovod.mxnet itself, which is ours under the drop-in runner.
        return import_module("horovod.mxnet.mpi_ops")
    except ImportError as error:
        raise JobError(
            f"Horovod is not built for this MXNet ({error}). Run `hvdgluon setup`."
        ) from None


def needs_rendezvous(job: OuterJob) -> bool:
    """A Horovod that is built with MPI finds its ranks through MPI, where that can work."""
    hvd = _load()
    by_mpi = job.launcher in ("mpirun", "mpiexec") or not hvd.gloo_built()
    if hvd.mpi_built() and by_mpi:
        return False
    if hvd.is_initialized():
        raise JobError(
            f"Horovod's own init() has made a job of one of each of {job.launcher}'s {job.size} "
            "processes. Call hvdgluon.init() before it, or `import hvdgluon.horovod as hvd`."
        )
    return True


class HorovodBackend(Backend):
    name = "horovod"
    sums_in_rounds = True

    def __init__(self, timeout: float) -> None:
        hvd = _load()
        # Gloo would give a rank that starts late 30 seconds. Stalls are the watchdog's to report.
        os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(math.ceil(timeout) + 30))
        os.environ.setdefault("HOROVOD_STALL_CHECK_DISABLE", "1")
        os.environ["HOROVOD_SLEEP_WHILE_IDLE"] = "1"  # our build's; any other ignores it
        # Process sets slow every cycle, so only a job with several hosts of several ranks has them.
        counts = (os.environ.get(f"HOROVOD_{kind}_SIZE") for kind in ("LOCAL", "CROSS"))
        if os.environ.get("HOROVOD_SIZE") not in counts and not hvd.is_initialized():
            os.environ["HOROVOD_DYNAMIC_PROCESS_SETS"] = "1"
            self.sums_among_some = True
        with _new_threads_never_preempt():
            hvd.init()
        self._process_sets: dict[tuple[int, ...], Any] = {}
        self._hvd = hvd
        self._names = (f"hvdgluon.{number}" for number in itertools.count())
        self.rank = hvd.rank()
        self.size = hvd.size()
        self.sums_on_gpus = bool(hvd.nccl_built())
        self._is_our_build = hasattr(hvd.MPI_MXNET_LIB_CTYPES, _LINGER)
        self.sums_float16 = self._is_our_build or not hvd.gloo_enabled()
        self.host_label = os.environ.get("HOROVOD_HOSTNAME", "")

    def note_latency(self, seconds: float) -> None:
        if self._is_our_build:
            linger = ctypes.c_long.in_dll(self._hvd.MPI_MXNET_LIB_CTYPES, _LINGER)
            linger.value = round(1e6 * min(_LINGER_SHARE * seconds, _LONGEST_LINGER_SECONDS))

    def open(self, values: np.ndarray) -> Channel:
        return _Allreduce(self._hvd, values, next(self._names), self._hvd.global_process_set)

    def open_on_device(self, array: NDArray) -> Channel:
        return _Allreduce(self._hvd, array, next(self._names), self._hvd.global_process_set)

    def open_among(self, values: np.ndarray, ranks: Sequence[int]) -> Channel:
        if tuple(ranks) not in self._process_sets:
            self._process_sets[tuple(ranks)] = self._hvd.add_process_set(list(ranks))
        name = next(self._names)
        if self.rank not in ranks:
            return IdleChannel(values)
        return _Allreduce(self._hvd, values, name, self._process_sets[tuple(ranks)])

    def close(self) -> None:
        self._hvd.shutdown()
