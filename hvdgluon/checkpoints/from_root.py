"""A file that only one rank can open, and that all ranks read together, a block at a time."""

import io
import os
from functools import partial
from typing import IO, Any

from hvdgluon.comm.group import Group

BLOCK_BYTES = 1 << 21


def shared_file(group: Group, file: IO[bytes] | None, call: str, root: int = 0) -> IO[bytes]:
    """All ranks must make the same reads. The others pass None."""
    if file and group.size == 1:
        return file
    return io.BufferedReader(_FromRoot(group, file, call, root), BLOCK_BYTES)


class _FromRoot(io.RawIOBase):
    def __init__(self, group: Group, file: Any, call: str, root: int) -> None:
        self._file, self._on_root = file, partial(group.on_root, call=call, root=root)
        self._position, self._size = 0, self._on_root(lambda: file.seek(0, os.SEEK_END))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readall(self) -> bytes:
        rest = io.BytesIO()
        while block := self.read(BLOCK_BYTES):
            rest.write(block)
        return rest.getvalue()

    def readinto(self, buffer: Any) -> int:
        def read() -> bytes:
            self._file.seek(self._position)
            return self._file.read(min(len(buffer), BLOCK_BYTES))

        block = self._on_root(read) if self._position < self._size else b""
        buffer[: len(block)] = block
        self._position += len(block)
        return len(block)
