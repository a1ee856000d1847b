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
from hvdgluon.launch.hostfile import HostEntry, parse_hosts

_TIMEOUT_SECONDS = 30


def discover_hosts(script: str, stop: threading.Event | None = None) -> list[HostEntry]:
    """A host without a number has one slot."""
    hosts = parse_hosts(_run(script, stop), f"The output of {script}", colon_is_slots=True)
    return [replace(host, slots=host.slots or 1) for host in hosts]


def _run(script: str, stop: threading.Event | None) -> bytes:
    try:
        process = subprocess.Popen(
            [os.path.abspath(script)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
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
            + quote_lines("It printed", complaints.decode(errors="replace").splitlines()[-10:])
        )
    return output


def _await_output(
    script: str, process: "subprocess.Popen[bytes]", stop: threading.Event | None
) -> tuple[bytes, bytes]:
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
