"""The launcher's spare copy of an elastic job's checkpoints.

Such a job may fit on one host, or move to hosts that it has never used. The launcher is the one
part that outlasts every attempt, so it holds the newest checkpoint of each folder until the end.
"""

import errno
import json
import os
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from hvdgluon.launch.channel import SOCKET_VARIABLE, Channel

VARIABLE = "HVDGLUON_SPARE_COPY"
"""Is 1 where the launcher's channel serves spare copies."""
MOST_FOLDERS = 8
_BLOCK_BYTES = 1 << 20

Writers = dict[str, Callable[[IO[bytes]], None]]


class Description(NamedTuple):
    path: str
    """The checkpoint's own folder, on the host that has saved it."""
    number: int
    time: float
    sizes: dict[str, int]
    proof: tuple[str, str]
    """The name and the text of a file that no other checkpoint has."""


class Spares:
    """The launcher's side. It serves until the channel closes."""

    def __init__(self, channel: Channel) -> None:
        self._lock = threading.Lock()
        self._held: dict[str, tuple[Description, dict[str, IO[bytes]]]] = {}
        """By folder, the oldest first. It has no files where the launcher sees the folder."""
        threading.Thread(target=self._accept, args=(channel.listener,), daemon=True).start()

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            while True:
                connection = listener.accept()[0]
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with suppress(OSError), connection, connection.makefile("rwb") as peer:
            kind, folder, detail = _receive(peer)
            if kind == "keep":
                self._keep(peer, folder, Description(*detail))
            else:
                self._give(peer, folder, detail)

    def _keep(self, peer: Any, folder: str, described: Description) -> None:
        files: dict[str, IO[bytes]] = {}  # without names, so that they go with the launcher
        _send(peer, needs_files := not _is_seen(described))
        for name, size in described.sizes.items() if needs_files else ():
            files[name] = tempfile.TemporaryFile()  # noqa: SIM115 (it is held)
            _copy(peer, size, files[name])
        with self._lock:
            self._held.pop(folder, None)
            self._held[folder] = described, files
            if len(self._held) > MOST_FOLDERS:
                del self._held[next(iter(self._held))]
        _send(peer, "kept")

    def _give(self, peer: Any, folder: str, after: float) -> None:
        described, files = self._held.get(folder, (None, {}))
        if described is None or described.time <= after or not (files or _is_seen(described)):
            _send(peer, None)
            return
        _send(peer, described)
        for name, size in described.sizes.items():
            # Opened anew, since several ranks may read at once.
            path = f"/proc/self/fd/{files[name].fileno()}" if files else Path(described.path, name)
            with open(path, "rb") as file:
                _copy(file, size, peer)


def is_kept() -> bool:
    """Whether this rank's launcher keeps spare copies."""
    return os.environ.get(VARIABLE) == "1"


def keep(folder: str, described: Description, files: Mapping[str, IO[bytes]]) -> None:
    """Returns once the launcher holds it."""
    try:
        with _launcher() as peer:
            _send(peer, ["keep", folder, described])
            for name, size in described.sizes.items() if _receive(peer) else ():
                _copy(files[name], size, peer)
            _receive(peer)
    except OSError as error:
        raise OSError(
            f"The launcher could not keep a spare copy of {described.path}: {error.strerror}. "
            "Make room in its TMPDIR, or save to a folder that it shares with the hosts."
        ) from None


@contextmanager
def newer(folder: str, after: float) -> Iterator[tuple[int, Writers] | None]:
    """The launcher's copy, if it was saved later: its number, and writers to call in order."""
    with _launcher() as peer:
        _send(peer, ["give", folder, after])
        if (fields := _receive(peer)) is None:
            yield None
            return
        described = Description(*fields)
        writers: Writers = {n: partial(_copy, peer, size) for n, size in described.sizes.items()}
        yield described.number, writers


@contextmanager
def _launcher() -> Iterator[Any]:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ[SOCKET_VARIABLE])
        with connection.makefile("rwb") as peer:
            yield peer


def _is_seen(described: Description) -> bool:
    name, text = described.proof
    with suppress(OSError):
        return Path(described.path, name).read_bytes() == text.encode()
    return False


def _send(peer: Any, value: Any) -> None:
    peer.write(json.dumps(value).encode() + b"\n")
    peer.flush()


def _receive(peer: Any) -> Any:
    if not (line := peer.readline()).endswith(b"\n"):
        raise _cut_short()
    return json.loads(line)


def _copy(source: IO[bytes], size: int, target: IO[bytes]) -> None:
    while size:
        if not (block := source.read(min(size, _BLOCK_BYTES))):
            raise _cut_short()
        target.write(block)
        size -= len(block)
    target.flush()


def _cut_short() -> OSError:
    return OSError(errno.ECONNRESET, "the transfer was cut short")
