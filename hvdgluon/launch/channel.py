"""A Unix socket through which a job's ranks talk to the launcher, or the tool, that started them.

A socket in the file system also reaches the lab's namespaces. On another host, the agent offers
one of its own, and forwards its connections.
"""

import base64
import os
import socket
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress

import psutil

from hvdgluon.launch.keeper import scratch_folder

SOCKET_VARIABLE = "HVDGLUON_BENCH_SOCKET"
_CHUNK_BYTES = 1 << 15


class Channel:
    """Pass it to `run_job`, and `close` it afterwards."""

    def __init__(self, scratch: str = "") -> None:
        """`scratch` names the job's scratch folder, which its keepers delete if we are killed."""
        self._held = ExitStack()
        parent = self._held.enter_context(scratch_folder(scratch))
        self.folder = self._held.enter_context(tempfile.TemporaryDirectory(prefix="", dir=parent))
        descriptor = os.open(self.folder, os.O_PATH)
        self._held.callback(os.close, descriptor)
        # A socket's path has room for 107 bytes, and TMPDIR alone may be longer.
        self.address = f"/proc/{os.getpid()}/fd/{descriptor}/orders"
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(self.address)
        self.listener.listen(socket.SOMAXCONN)
        self.other_hosts: list[Callable[[int], None]] = []
        """Each sends a signal to the job's processes on one host."""

    def processes(self) -> list[psutil.Process]:
        """On this host. The keepers are left out: they must stay awake to end the job."""
        found = []
        for keeper in psutil.Process().children():
            with suppress(psutil.Error, OSError):
                if keeper.environ().get(SOCKET_VARIABLE) == self.address:
                    found += keeper.children(recursive=True)
        return found

    def signal(self, number: int) -> None:
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        for signal_there in self.other_hosts:
            signal_there(number)

    def close(self) -> None:
        with suppress(OSError):
            self.listener.shutdown(socket.SHUT_RDWR)  # wakes a thread that waits in accept()
        self.listener.close()
        self._held.close()


class Forwarder:
    """One end of the forwarding. `send(connection=, data=)` calls `write` at the other end."""

    def __init__(self, channel: Channel, send: Callable[..., None]) -> None:
        self.channel, self._send = channel, send
        self._connections: dict[int, socket.socket] = {}

    def accept(self) -> None:
        """The agent's end, until its channel closes."""
        with suppress(OSError):
            while True:
                number = len(self._connections)
                self._connections[number] = self.channel.listener.accept()[0]
                self._send(connection=number, data="")
                threading.Thread(target=self._pass_on, args=(number,), daemon=True).start()

    def write(self, connection: int, data: str | None) -> None:
        """`data` is in Base64, and is None at the end."""
        with suppress(OSError):
            if connection not in self._connections:
                self._connections[connection] = socket.socket(socket.AF_UNIX)
                self._connections[connection].connect(self.channel.address)
                threading.Thread(target=self._pass_on, args=(connection,), daemon=True).start()
            if data is None:
                self._connections[connection].shutdown(socket.SHUT_WR)
            else:
                self._connections[connection].sendall(base64.b64decode(data))

    def _pass_on(self, number: int) -> None:
        with suppress(OSError), self._connections[number] as connection:
            while data := connection.recv(_CHUNK_BYTES):
                self._send(connection=number, data=base64.b64encode(data).decode())
        self._send(connection=number, data=None)
