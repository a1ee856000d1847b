"""`init()` and the process's one `Job`."""

import functools
import math
import os
from contextlib import suppress
from numbers import Real
from typing import Any

import mxnet as mx
import numpy as np

from hvdgluon.comm.backends.base import Backend
from hvdgluon.comm.backends.horovod import HorovodBackend, needs_rendezvous
from hvdgluon.comm.backends.kvstore import KVStoreBackend
from hvdgluon.comm.backends.local import LocalBackend
from hvdgluon.comm.backends.stall_log import RendezvousStallLog, StallLog
from hvdgluon.comm.devices import OwnDevices
from hvdgluon.comm.group import Group
from hvdgluon.comm.hosts import host_identity
from hvdgluon.comm.loading import LoadingLog
from hvdgluon.comm.watchdog import Watchdog
from hvdgluon.cuda import warn_if_cuda_mxnet_was_replaced
from hvdgluon.errors import JobError, UsageError
from hvdgluon.launch import first_import, outer_job
from hvdgluon.launch.exits import leave_at_exit
from hvdgluon.launch.outer import joining
from hvdgluon.launch.outer.endpoint import find_leader
from hvdgluon.storage.codec import Labelled, read
from hvdgluon.tensors.threads import limit_threads
from kvstore.heap import keep_freed_memory

SYNCHRONOUS_MODES = ("dist_sync", "dist", "dist_device_sync", "dist_sync_device")
_TIMEOUT_VARIABLE = "HVDGLUON_TIMEOUT_SECONDS"


class Job:
    """This process's place in the job. Get it from `init()`. All ranks call the methods together.

    Attributes:
        backend: "horovod", "kvstore" or "local".
        rank, size: this worker's number, and the number of workers. Use them to shard data.
        local_rank, local_size: the same within this host. Use them to pick a device.
        ctx: this worker's device.
    """

    def __init__(self, group: Group, ctx: mx.Context | None) -> None:
        self._group = group
        self.backend: str = group.backend.name
        self.rank: int = group.rank
        self.size: int = group.size
        self.local_rank: int = group.hosts.local_rank
        self.local_size: int = group.hosts.local_size
        gpus = mx.context.num_gpus()
        self.ctx: mx.Context = ctx or (mx.gpu(self.local_rank % gpus) if gpus else mx.cpu())

    def __repr__(self) -> str:
        fields = ("backend", "rank", "size", "local_rank", "local_size", "ctx")
        return f"Job({', '.join(f'{name}={getattr(self, name)!r}' for name in fields)})"

    def barrier(self) -> None:
        """Wait until every rank has called it."""
        self._group.barrier()

    def broadcast(self, obj: Any, root: int = 0) -> Any:
        """A copy of the root's `obj`: JSON-like values, tuples, bytes and arrays.

        An NDArray arrives on the device of the one in the same place of this rank's `obj`. Without
        one, it arrives on `ctx` if it left a GPU or the root's `ctx`, and otherwise on the CPU.
        """
        devices = OwnDevices(obj, self.ctx)
        return devices.receive(*self._group.broadcast(Labelled(obj, devices.on_device), root))

    def allgather(self, obj: Any) -> list[Any]:
        """Every rank's `obj`, in rank order. NDArrays arrive where `broadcast` puts them."""
        devices = OwnDevices(obj, self.ctx)
        sent = self._group.allgather(Labelled(obj, devices.on_device))
        return [devices.receive(value, on_device) for value, on_device in sent]

    def allreduce(self, ndarray: Any) -> Any:
        """The sum of all ranks' arrays, as a new array of the same kind, type and device."""
        if isinstance(ndarray, mx.nd.NDArray):
            return array_like(ndarray, self._group.allreduce(read(ndarray)))
        values = np.asarray(ndarray)
        if values.dtype.kind not in "biufc":
            raise UsageError(
                f"allreduce() sums arrays of numbers, not a {type(ndarray).__name__}. "
                "Use allgather() for other values."
            )
        return self._group.allreduce(values)[()]


def array_like(model: mx.nd.NDArray, values: np.ndarray) -> mx.nd.NDArray:
    """`values` on the device of `model`, as an `mx.np` array if that is one."""
    create = mx.np.array if isinstance(model, mx.np.ndarray) else mx.nd.array
    return create(values, ctx=model.ctx, dtype=values.dtype)


_job: Job | None = None
_group: Group | None = None
_asynchronous = False
_loading = LoadingLog()


def init(
    *,
    kvstore: str = "dist_sync",
    ctx: mx.Context | None = None,
    timeout: float | None = None,
) -> Job:
    """Join the job that the launcher's environment describes, or make a job of one.

    All ranks call it together. Later calls return the same `Job`.

    Args:
        kvstore: "dist_sync", or "dist_async" for asynchronous servers.
        ctx: this worker's device. By default the GPU numbered `local_rank`, or else the CPU.
        timeout: the seconds that a rank may keep the others waiting before the job ends. By
            default HVDGLUON_TIMEOUT_SECONDS, or else 1800.
    """
    global _job, _group, _asynchronous
    if kvstore not in (*SYNCHRONOUS_MODES, "dist_async"):
        raise UsageError(f'kvstore must be "dist_sync" or "dist_async", not {kvstore!r}.')
    if timeout is not None and not (isinstance(timeout, Real) and 0 < timeout < math.inf):
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if ctx is not None and not isinstance(ctx, mx.Context):
        raise UsageError(f"ctx must be one device, such as mx.gpu(0), not {ctx!r}.")
    if _job is None or _group is None:
        warn_if_cuda_mxnet_was_replaced()
        _asynchronous = kvstore == "dist_async"
        _group = _join(kvstore, timeout or _default_timeout())
        _job = Job(_group, ctx)
    elif kvstore == "dist_async" and not _asynchronous and _job.backend == "kvstore":
        raise UsageError(
            'The job has already started with synchronous servers. Call init(kvstore="dist_async") '
            "before anything else of hvdgluon."
        )
    else:
        # A loader or a trainer may have started the job with the defaults.
        _job.ctx = ctx or _job.ctx
        if timeout is not None:
            _group.watchdog.timeout = timeout
    return _job


def current_job() -> Job:
    return _job or init()


def current_group() -> Group:
    current_job()
    assert _group is not None
    return _group


@functools.cache
def solo_group() -> Group:
    """A group of this process alone, whatever job it is in."""
    return Group(LocalBackend(), Watchdog(math.inf, StallLog(), 0), _loading)


def has_joined() -> bool:
    return _job is not None


def _default_timeout() -> float:
    text = os.environ.get(_TIMEOUT_VARIABLE) or "1800"
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise UsageError(f"{_TIMEOUT_VARIABLE} must be a positive number of seconds, not {text!r}.")


def _join(mode: str, timeout: float) -> Group:
    keep_freed_memory()
    outer, engine = outer_job.outer_job(), outer_job.engine()
    watchdog = Watchdog(timeout, StallLog(), outer.rank if outer else 0)
    if outer and needs_rendezvous(outer):
        _meet(outer, watchdog)
    if engine == "horovod" and "HOROVOD_GLOO_RENDEZVOUS_ADDR" in os.environ:
        watchdog.stall_log = RendezvousStallLog()
    if rank := os.environ.get("HOROVOD_RANK") or os.environ.get("HVDGLUON_RANK"):
        watchdog.rank = int(rank)
    with watchdog.during("init"):
        backend = _start_backend(engine, mode, timeout)
    if outer and backend.size != outer.size:
        raise JobError(
            f"{outer.launcher} has started {outer.size} processes, but Horovod's MPI knows of "
            f"{backend.size}. Use the launcher of the MPI that Horovod is built with."
        )
    watchdog.rank, watchdog.stall_log = backend.rank, backend.stall_log or watchdog.stall_log
    group = Group(backend, watchdog, _loading)
    group.operator_sums.connect()
    if backend.name == "local":
        first_import.report_running_alone()
    else:
        outer_job.mark_as_joined()
        leave_at_exit(group.leave)
    return group


def _meet(outer: outer_job.OuterJob, watchdog: Watchdog) -> None:
    with watchdog.during("init"):  # MPI would wait for ever
        leader = find_leader(outer, watchdog.timeout)
    if threads := joining.join(outer, leader, host_identity(outer.node), watchdog.timeout):
        limit_threads(threads)


def _start_backend(engine: str, mode: str, timeout: float) -> Backend:
    if engine == "kvstore":
        return KVStoreBackend(mode)
    return HorovodBackend(timeout) if engine == "horovod" else LocalBackend()
