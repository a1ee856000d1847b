"""A real redis-server of a test's own, and the primaries that serve it."""

import contextlib
import shutil
import socket
import subprocess
import sys
import tempfile
import time

import redis
from needs import missing


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def redis_server(*options):
    """Yields its URL, and a client."""
    if not shutil.which("redis-server"):
        missing("redis-server is not installed.")
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
        with running([*command, "--dir", folder, *options], stdout=subprocess.DEVNULL):
            wait_until(lambda: _listens(port))
            with redis.Redis(port=port, host="127.0.0.1", protocol=2) as client:
                yield f"redis://127.0.0.1:{port}", client


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def serve_command(url, *options):
    return [sys.executable, "-m", "hvdgluon", "serve", url, *map(str, options)]


def primary(url, *options, **popen):
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return running(serve_command(url, *options), **output, **popen)
