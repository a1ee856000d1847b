"""A Redis server for one measurement, on loopback, that ends with its caller."""

import ctypes
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hvdgluon.errors import JobError, UsageError

_START_SECONDS = 30
_PR_SET_PDEATHSIG = 1


def check_available() -> None:
    if not shutil.which("redis-server"):
        raise UsageError("This needs the redis-server program: apt-get install redis-server")


@contextmanager
def own_redis(*options: str) -> Iterator[str]:
    """Yields its URL. It stores nothing on disk."""
    check_available()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with (
        tempfile.TemporaryDirectory(prefix="hvdgluon-redis-") as folder,
        beside([*command, "--dir", folder, *options]) as server,
    ):
        deadline = time.monotonic() + _START_SECONDS
        while not _listens(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise JobError(f"redis-server did not start on port {port}. Try again.")
            time.sleep(0.01)
        yield f"redis://127.0.0.1:{port}"


@contextmanager
def beside(command: Sequence[str]) -> Iterator[subprocess.Popen]:
    """A quiet process that is killed on leaving, or when the calling thread dies."""
    prctl = ctypes.CDLL(None).prctl
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
