"""Running a watched script as a job, and collecting what its ranks report."""

import json
import os
import re
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hvdgluon.errors import JobError, UsageError
from hvdgluon.launch import run_job
from hvdgluon.launch.cluster import Cluster
from hvdgluon.launch.keeper import SCRATCH_VARIABLE
from hvdgluon.launch.python_command import split_command, under_module
from hvdgluon.launch.trace.timeline import Trace
from hvdgluon.tools.measure.contenders import job_of
from hvdgluon.tools.measure.script.protocol import MARK, Orders

Message = dict[str, Any]

_REPORT = re.compile(rf"\[worker (\d+)\] {MARK}(.*)")
# A script's own threads may keep it from exiting, and a rank that ends early strands the others.
_EXIT_SECONDS = 10


@dataclass
class Watched:
    messages: list[list[Message]]
    """By rank."""
    error: str | None = None

    def of_kind(self, kind: str) -> list[list[Message]]:
        return [[m for m in messages if m["kind"] == kind] for messages in self.messages]

    @property
    def ends(self) -> list[Message]:
        return [messages[0] for messages in self.of_kind("end") if messages]


def check_command(command: Sequence[str], cluster: Cluster | None) -> None:
    script = split_command(command)[1][0]
    if not cluster and not script.startswith("-") and not os.path.exists(script):
        raise UsageError(f"There is no script {script}. Check the path.")


def watch(
    command: Sequence[str],
    orders: Orders,
    scratch: Path,
    env: Mapping[str, str],
    cluster: Cluster | None,
    timeout: float | None,
    trace: Trace | None = None,
) -> Watched:
    """Never raises for the script's own failure: the result's `error` holds the reason.

    `scratch` is a `scratch_folder`. The script's writes go there, and its downloads stay there.
    """
    workers = orders.contender.workers
    watched, stop = Watched([[] for _ in range(workers)]), threading.Event()
    stopper = threading.Timer(_EXIT_SECONDS, stop.set)
    stopper.daemon = True

    def receive(line: str) -> None:
        if found := _REPORT.fullmatch(line):
            with suppress(ValueError):  # a loader's process may have printed into the line
                watched.messages[int(found[1])].append(message := json.loads(found[2]))
                is_last = message["kind"] == "end" and len(watched.ends) == workers
                if (is_last or message.get("early")) and not stopper.ident:
                    stopper.start()

    with tempfile.TemporaryDirectory(prefix="", dir=scratch) as folder:
        orders = replace(orders, run=Path(folder).name)
        # The servers import the script's modules, and write for real.
        env = {**env, SCRATCH_VARIABLE: scratch.name, "PYTHONDONTWRITEBYTECODE": "1"}
        program = under_module(command, __package__ or "")
        job = job_of(orders.contender, program, Path(folder), {**env, **orders.as_env()}, cluster)
        job = replace(job, grace_seconds=0)
        try:
            run_job(job, output=receive, timeout=timeout, stop=stop, trace=trace)
        except JobError as error:
            lines = (line for line in str(error).split("\n") if MARK not in line)
            watched.error = "\n".join(lines)
        finally:
            stopper.cancel()
    if problems := [end["problem"] for end in watched.ends if end["problem"]]:
        watched.error = problems[0]
    elif len(watched.ends) == workers or stop.is_set():
        watched.error = None  # all that was asked for is here, however the processes left
    elif not watched.error:
        watched.error = "The script exited without returning to Python, as os._exit() does."
    return watched
