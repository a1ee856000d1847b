"""Running a function as a job."""

import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from hvdgluon.errors import JobError, UsageError
from hvdgluon.launch import spawned
from hvdgluon.launch.attempts import run_job
from hvdgluon.launch.lab.link import Link
from hvdgluon.launch.spec import Backend, JobSpec

Result = TypeVar("Result")

COMMAND = (sys.executable, "-c", f"from {spawned.__name__} import main; main()")


def spawn(
    fn: Callable[..., Result],
    workers: int,
    backend: Backend = "horovod",
    servers: int | None = None,
    *,
    args: Sequence[Any] = (),
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
    stock_servers: bool = False,
    bandwidth: str | float | None = None,
    latency: str | float | None = None,
    jitter: str | float | None = None,
    loss: str | float | None = None,
) -> list[Result]:
    """Run `fn(*args)` on every rank of a new job, and return the results in rank order.

    `fn` runs in fresh processes and calls `hvdgluon.init()` itself. It may be a closure or come
    from a notebook. If a rank raises or dies, or `timeout` seconds pass, the whole job ends and
    this raises a `JobError` with that rank's last lines.

    Any of `bandwidth`, `latency`, `jitter` and `loss` runs the job in the network lab. Give texts
    such as "100Mbit", "20ms" and "0.1%", or numbers: bits a second, seconds, and a share.
    """
    link = Link.read(bandwidth=bandwidth, latency=latency, jitter=jitter, loss=loss)
    spec = JobSpec(COMMAND, workers, backend, servers, stock_servers, env or {}, **vars(link))
    return call_on_ranks(spec, fn, args, timeout)


def call_on_ranks(
    spec: JobSpec, fn: Callable[..., Result], args: Sequence[Any], timeout: float | None
) -> list[Result]:
    """The spec's command is `COMMAND`."""
    call = _pickle_call(fn, args)
    search_path = [os.path.abspath(entry) for entry in sys.path]
    # Servers import the module that defines a user's optimizer, so they need the path too.
    if spec.backend == "kvstore" and "PYTHONPATH" not in spec.env:
        spec = replace(spec, server_env={"PYTHONPATH": os.pathsep.join(search_path)})
    # Only this user can open the folder, so the pickles in it are the job's own.
    with tempfile.TemporaryDirectory(prefix="hvdgluon-spawn-") as name:
        folder = Path(name)
        spawned.call_file(folder).write_bytes(pickle.dumps((search_path, call)))
        run_job(replace(spec, command=[*spec.command, name]), timeout=timeout)
        return [_load_result(folder, rank) for rank in range(spec.workers)]


def _pickle_call(fn: Callable[..., Any], args: Sequence[Any]) -> bytes:
    if not callable(fn):
        raise UsageError(
            f"spawn() needs a function, but got a {type(fn).__name__}. "
            "Pass the function without calling it: spawn(train, 2, args=(...))."
        )
    if not isinstance(args, tuple | list):
        raise UsageError("spawn()'s args must be a tuple. For one argument, write args=(value,).")
    try:
        return cloudpickle.dumps((fn, args))
    except Exception as error:  # an object's own pickling code may raise anything
        raise UsageError(
            f"spawn() cannot send the function and its arguments to the workers: {error}. "
            "Create that object inside the function."
        ) from error


def _load_result(folder: Path, rank: int) -> Any:
    try:
        data = spawned.result_file(folder, rank).read_bytes()
    except FileNotFoundError:
        raise JobError(
            f"The job failed: worker {rank} exited with status 0 before its function returned. "
            "Return from the function instead of exiting."
        ) from None
    return pickle.loads(data)
