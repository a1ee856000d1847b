"""A folder's checkpoints on hosts that have disks of their own. Each such host keeps a copy.

So does the launcher of an elastic job.
"""

import os
import shutil
import socket
import sys
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO

from hvdgluon.checkpoints.folder import FILES, MANIFEST, Folder, Newest
from hvdgluon.checkpoints.from_root import BLOCK_BYTES, shared_file
from hvdgluon.comm.group import Group
from hvdgluon.errors import UsageError
from hvdgluon.launch import spare


class Copies:
    """All ranks make each call together. The first rank of a host stands for it."""

    def __init__(self, group: Group, folder: Folder, call: str) -> None:
        self._group, self._folder, self._call = group, folder, call
        self._is_leader = group.rank in group.hosts.leaders
        own = folder.newest() if self._is_leader else None
        found = enumerate(group.allgather(own, call))
        self._newest = {rank: Newest(*newest) for rank, newest in found if newest}

    @property
    def latest(self) -> Newest:
        """The highest number and time on any host. The next checkpoint's are higher."""
        found = self._newest.values()
        number = max((newest.number for newest in found), default=0)
        return Newest(number, max((newest.time or 0 for newest in found), default=0))

    def holders(self) -> list[int]:
        """The ranks that hold the job's newest checkpoint. Without any, rank 0 says so."""
        readable = [newest for newest in self._newest.values() if newest.time is not None]
        best = max(readable, key=lambda newest: (newest.time, newest.number), default=None)
        damaged = [
            rank
            for rank, newest in self._newest.items()
            if newest.time is None and (best is None or newest.number > best.number)
        ]
        return damaged or [rank for rank, newest in self._newest.items() if newest == best] or [0]

    def find_keepers(self) -> list[int]:
        """The first rank of each other folder, found by who sees whose new file."""
        group = self._group
        with ExitStack() as stack:
            probe = stack.enter_context(self._folder.probe()) if self._is_leader else None
            earlier = group.allgather(probe, self._call)[: group.rank]
            is_first = self._is_leader and not any(map(self._folder.has, filter(None, earlier)))
            firsts = group.allgather(is_first, self._call)
        return [rank for rank, is_keeper in enumerate(firsts) if is_keeper and rank]

    def spread(self, keepers: list[int], keep: int) -> None:
        """Copy the checkpoint that rank 0 has just written."""
        group, problem = self._group, None
        with ExitStack() as stack:
            opened: dict[str, IO[bytes]] = {}

            def open_newest() -> int:
                opened.update(self._folder.read(stack)[1])
                return (self._folder.newest() or self.latest).number

            number = group.on_root(open_newest, self._call)
            sources = {name: shared_file(group, opened.get(name), self._call) for name in FILES}
            if group.rank in keepers:
                writers = {
                    name: partial(shutil.copyfileobj, source, length=BLOCK_BYTES)
                    for name, source in sources.items()
                }
                try:
                    self._folder.write(writers, keep, number)
                except (OSError, UsageError) as error:
                    problem = f"{_where(group)}, which keeps a copy: {error}"
            for source in sources.values():  # every rank takes part in every block
                while source.read(BLOCK_BYTES):
                    pass
        for found in filter(None, group.allgather(problem, self._call)):
            raise OSError(found)


def give_to_launcher(target: str | os.PathLike) -> None:
    """The checkpoint that this rank has just written."""
    folder = Folder(target)
    with ExitStack() as stack:
        path, files = folder.read(stack)
        number, time = folder.newest() or Newest(0, 0)
        sizes = {name: os.fstat(file.fileno()).st_size for name, file in files.items()}
        proof = MANIFEST, Path(path, MANIFEST).read_text()
        described = spare.Description(path, number, time or 0, sizes, proof)
        spare.keep(os.path.abspath(target), described, files)


def take_from_launcher(target: str | os.PathLike) -> None:
    """Add the launcher's copy to this host's folder, unless that has one as new."""
    folder = Folder(target)
    with spare.newer(os.path.abspath(target), folder.newest_time()) as found:
        if found:
            number, writers = found
            folder.write(writers, sys.maxsize, number)


def announce_copy(group: Group, label: str) -> None:
    """A user who has deleted the folder on one host may expect a fresh start."""
    with suppress(OSError):
        print(
            f"hvdgluon: {_where(group)}: resuming from {label}, as rank 0's host has no whole "
            f"copy. To start afresh, delete {os.path.dirname(label)} on every host.",
            file=sys.stderr,
            flush=True,
        )


def _where(group: Group) -> str:
    return f"On {socket.gethostname()} (rank {group.rank})"
