"""A file that only rank 0 can open, and that all ranks read together, a block at a time."""

import io
import os
from typing import IO, Any

from hvdgluon.comm.group import Group

_BLOCK_BYTES = 1 << 21


def shared_file(group: Group, file: IO[bytes] | None, call: str) -> IO[bytes]:
    """All ranks must make the same reads. The others pass None."""
    if file and group.size == 1:
        return file
    return io.BufferedReader(_FromRoot(group, file, call), _BLOCK_BYTES)


class _FromRoot(io.RawIOBase):
    def __init__(self, group: Group, file: Any, call: str) -> None:
        self._group, self._file, self._call = group, file, call
        self._position, self._size = 0, group.on_root(lambda: file.seek(0, os.SEEK_END), call)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readall(self) -> bytes:
        rest = io.BytesIO()
        while block := self.read(_BLOCK_BYTES):
            rest.write(block)
        return rest.getvalue()

    def readinto(self, buffer: Any) -> int:
        def read() -> bytes:
            self._file.seek(self._position)
            return self._file.read(min(len(buffer), _BLOCK_BYTES))

        block = self._group.on_root(read, self._call) if self._position < self._size else b""
        buffer[: len(block)] = block
        self._position += len(block)
        return len(block)
