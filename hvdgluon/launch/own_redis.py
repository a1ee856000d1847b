"""A Redis server for one measurement, that ends with its caller."""

import ctypes
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from hvdgluon.errors import JobError, UsageError

_START_SECONDS = 30
_PR_SET_PDEATHSIG = 1


def check_available() -> None:
    if not shutil.which("redis-server"):
        raise UsageError("This needs the redis-server program: apt-get install redis-server")


@contextmanager
def own_redis(*options: str, address: str = "127.0.0.1") -> Iterator[str]:
    """Yields its URL. It stores nothing on disk."""
    check_available()
    with socket.socket() as probe:
        probe.bind((address, 0))
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", address, "--port", str(port), "--save", ""]
    with (
        tempfile.TemporaryDirectory(prefix="hvdgluon-redis-") as folder,
        beside([*command, "--dir", folder, *options]) as server,
    ):
        deadline = time.monotonic() + _START_SECONDS
        while not _listens(address, port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise JobError(f"redis-server did not start on port {port}. Try again.")
            time.sleep(0.01)
        yield f"redis://{address}:{port}"


@contextmanager
def beside(
    command: Sequence[str], env: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen]:
    """A quiet process that is killed on leaving, or when the calling thread dies."""
    prctl = ctypes.CDLL(None).prctl
    with subprocess.Popen(
        command,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def _listens(address: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0
