"""The one atomic write: a reader sees the old file or folder, or the whole new one."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

UNFINISHED = ".unfinished-"
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)  # some network and FUSE file systems


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a free name beside `path`. What the block makes there is synced, and renamed."""
    temporary = unfinished_name(path.parent)
    try:
        yield temporary
        if not temporary.is_symlink():
            for written in (*temporary.glob("*"), temporary):
                _sync(written)
        temporary.replace(path)
        with suppress(PermissionError):  # a folder that may be written but not read
            _sync(path.parent)
    finally:
        remove(temporary)


def unfinished_name(folder: Path) -> Path:
    return folder / f"{UNFINISHED}{os.urandom(6).hex()}"


def remove(path: Path) -> None:
    """A file, a link or a folder, as far as that is possible."""
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
    finally:
        os.close(descriptor)
