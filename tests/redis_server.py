"""A real redis-server of a test's own, and the primaries that serve it."""

import contextlib
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import redis
from needs import missing

from hvdgluon.launch.own_redis import own_redis
from hvdgluon.tools import serve as serving
from kvstore.redis.connection import Connection
from kvstore.redis.queue import Queue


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
    with own_redis(*options) as url, redis.Redis.from_url(url, protocol=2) as client:
        yield url, client


def serve_command(url, *options):
    return [sys.executable, "-m", "hvdgluon", "serve", url, *map(str, options)]


def primary(url, *options, **popen):
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return running(serve_command(url, *options), **output, **popen)


@contextlib.contextmanager
def served(url, average=1, checkpoint=None):
    """A primary in a thread. Yields what it has said."""
    said, stop = [], threading.Event()
    queue = Queue(Connection(url))
    with ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(serving.serve, queue, average, checkpoint, 60, stop, said.append)
        try:
            wait_until(lambda: said or outcome.done())
            yield said
        finally:
            stop.set()
            outcome.result()
