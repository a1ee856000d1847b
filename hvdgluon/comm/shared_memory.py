"""Memory that the ranks of a host share. It has no name, so it cannot outlive them."""

import mmap
import os
from typing import NamedTuple

FOLDER = "/dev/shm"


class Handle(NamedTuple):
    """How another process of the host finds the memory, while its maker holds it open."""

    pid: int
    descriptor: int
    inode: int


def create(size: int) -> Handle:
    descriptor = os.open(FOLDER, os.O_TMPFILE | os.O_RDWR, 0o600)
    try:
        # Reserved now: running out later would be a SIGBUS in the middle of a step.
        os.posix_fallocate(descriptor, 0, size)
    except OSError:
        os.close(descriptor)
        raise
    return Handle(os.getpid(), descriptor, os.fstat(descriptor).st_ino)


def attach(handle: Handle, size: int) -> mmap.mmap:
    path = f"/proc/{handle.pid}/fd/{handle.descriptor}"
    found = os.stat(path)
    if (found.st_ino, found.st_size) != (handle.inode, size):
        raise OSError("the ranks of this host cannot see each other's processes")
    with open(path, "r+b") as file:
        return mmap.mmap(file.fileno(), size)
