"""Copying the working folder to the hosts."""

import subprocess
import threading
from contextlib import suppress

from hvdgluon.launch.cluster import Cluster
from hvdgluon.launch.failures import HostUnreachableError, quote_lines, stopped_before_start
from hvdgluon.launch.hostfile import HostEntry
from hvdgluon.launch.remote.transports import sync_command


def copy_working_folder(cluster: Cluster, host: HostEntry, stop: threading.Event) -> None:
    folder = cluster.sync_folder
    assert folder is not None
    with subprocess.Popen(
        sync_command(cluster, host, folder),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    ) as rsync:
        try:
            complaints = _wait(rsync, stop)
        finally:
            rsync.terminate()
    if rsync.returncode:
        raise HostUnreachableError(
            host,
            f"Could not copy the working folder to {folder} on {host}. Check that ssh reaches "
            "the host without a prompt, that it has rsync, and that you may write there."
            + quote_lines("rsync printed", complaints.splitlines()[-10:]),
        )


def _wait(rsync: "subprocess.Popen[bytes]", stop: threading.Event) -> str:
    while not stop.is_set():
        with suppress(subprocess.TimeoutExpired):
            return rsync.communicate(timeout=0.2)[1].decode(errors="replace")
    raise stopped_before_start()
