"""Running the user's `--host-discovery-script`, which prints HOST:SLOTS lines as for Horovod."""

import os
import signal
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import replace

from hvdgluon.errors import UsageError
from hvdgluon.launch.failures import JobStoppedError, quote_lines
from hvdgluon.launch.hostfile import HostEntry, parse_list

_TIMEOUT_SECONDS = 30


def discover_hosts(script: str, stop: threading.Event | None = None) -> list[HostEntry]:
    """Of several lines for one host the last counts. A host without a number has one slot."""
    hosts: dict[str, HostEntry] = {}
    for number, line in enumerate(_run(script, stop).splitlines(), start=1):
        if text := line.partition("#")[0].strip():
            try:
                hosts |= {h.name.lower(): replace(h, slots=h.slots or 1) for h in parse_list(text)}
            except ValueError as error:
                raise UsageError(
                    f"Line {number} of the output of {script}: {error}. Print one host a line, "
                    "such as gpu1:4, and all else to standard error."
                ) from None
    return list(hosts.values())


def _run(script: str, stop: threading.Event | None) -> str:
    try:
        process = subprocess.Popen(
            [os.path.abspath(script)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8-sig",
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        cure = "Check the path."
        if os.path.isfile(script):
            cure = "It needs `chmod +x`, a first line such as #!/bin/sh, and Unix line endings."
        raise UsageError(
            f"Cannot run the discovery script {script}: {error.strerror}. {cure}"
        ) from None
    with process:
        try:
            output, complaints = _await_output(script, process, stop)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        raise UsageError(
            f"The discovery script {script} exited with status {process.returncode}."
            + quote_lines("It printed", complaints.splitlines()[-10:])
        )
    return output


def _await_output(
    script: str, process: "subprocess.Popen[str]", stop: threading.Event | None
) -> tuple[str, str]:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        if stop and stop.is_set():
            raise JobStoppedError("Stopped by SIGTERM while waiting for hosts.")
        with suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=0.2)
    raise UsageError(
        f"The discovery script {script} took over {_TIMEOUT_SECONDS} seconds. "
        "It should print the hosts and exit."
    )
