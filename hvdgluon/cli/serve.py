"""`hvdgluon serve`."""

import importlib
import os
import signal
import sys
import threading
from typing import Annotated

import typer

from hvdgluon.errors import JobError, UsageError


def serve(
    url: Annotated[
        str,
        typer.Argument(
            envvar="HVDGLUON_REDIS_URL", help="redis://[:PASSWORD@]HOST[:PORT][/DB][#NAME]"
        ),
    ],
    average: Annotated[
        int, typer.Option(min=1, metavar="N", help="Update with the mean of N workers' gradients.")
    ] = 1,
    checkpoint: Annotated[
        str | None,
        typer.Option(
            metavar="DIR", help="Save the model to this folder or URL, and resume from it."
        ),
    ] = None,
    checkpoint_every: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="The time between saves.")
    ] = 60,
    modules: Annotated[
        list[str] | None,
        typer.Option("--import", metavar="MODULE", help="Defines the workers' own optimizer."),
    ] = None,
) -> None:
    """Apply the gradients that AsyncTrainer(store=URL) workers push to Redis, until Ctrl-C."""
    from kvstore.redis.connection import Connection
    from kvstore.redis.heartbeat import Heartbeat
    from kvstore.redis.queue import MAX_AVERAGE, Queue

    if average > MAX_AVERAGE:
        raise UsageError(f"The queue has room for --average {MAX_AVERAGE} at most.")
    try:
        queue = Queue(Connection(url))
    except ValueError as error:
        raise UsageError(str(error)) from None
    try:
        queue.connection.require_no_eviction()
        queue.take_lease()  # both fail before the slow imports
        heartbeat = Heartbeat(queue.lead)
        try:
            _import(modules or [])
            from hvdgluon.tools import serve as serving

            serving.serve(queue, average, checkpoint, checkpoint_every, _stop_on_signal(), _say)
        finally:
            heartbeat.stop(wait=False)
            queue.resign()
    except OSError as error:
        raise JobError(str(error)) from None


def _import(modules: list[str]) -> None:
    sys.path.insert(0, os.getcwd())
    for module in modules:
        try:
            importlib.import_module(module)
        except (ImportError, TypeError, ValueError) as error:
            raise UsageError(
                f"Cannot import {module!r}: {error}. Give --import a module's name, without .py."
            ) from None


def _stop_on_signal() -> threading.Event:
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    return stop


def _say(message: str) -> None:
    print(message, flush=True)
