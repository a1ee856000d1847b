"""A folder of numbered checkpoints. Each appears whole, by one rename, or not at all."""

import fcntl
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from hvdgluon.errors import UsageError
from hvdgluon.storage import atomic

MANIFEST, WEIGHTS, STATE = "manifest.json", "weights.params", "state.npz"
_NUMBERED = re.compile(r"checkpoint-(\d{6,})")
_LATEST = "latest"
_LONGEST_SAVE_SECONDS = 24 * 3600

Writers = Mapping[str, Callable[[IO[bytes]], None]]
Files = Mapping[str, IO[bytes]]


class Folder:
    def __init__(self, path: str | os.PathLike) -> None:
        self._path = Path(path).expanduser().absolute()

    def write(self, files: Writers, keep: int) -> None:
        if (self._path / MANIFEST).exists() or self._path.is_file():
            raise UsageError(f"{self._path} is in use. Save to a folder that holds checkpoints.")
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            with self._locked(fcntl.LOCK_EX) as is_alone:
                self._remove_unfinished(0 if is_alone else _LONGEST_SAVE_SECONDS)
                self._retire_older(self._write(files), keep)
        except OSError as error:
            raise OSError(
                f"Could not save a checkpoint in {self._path}: {error.strerror}. The earlier ones "
                "are intact. Make room there, or choose another folder."
            ) from None

    def read(self, stack: ExitStack) -> tuple[str, Files]:
        """The newest checkpoint's name and files. The folder may also be one checkpoint itself."""
        # A copy may have turned the link into a folder or a file, or left it out.
        parent = Folder(self._path.parent)
        if self._path.name == _LATEST and not self._numbered() and parent._numbered():
            return parent.read(stack)
        if self._path.is_file():
            raise UsageError(f"{self._path} is a file. Pass the folder given to save_checkpoint.")
        with self._locked(fcntl.LOCK_SH):
            if (self._path / MANIFEST).exists():
                chosen = self._path
            elif numbered := self._numbered():
                chosen = numbered[-1][1]
            elif _is_ours(self._path / _LATEST):  # copied without the numbered ones
                chosen = self._path / _LATEST
            else:
                raise FileNotFoundError(f"There is no checkpoint in {self._path} yet.")
            names = [name for name in (MANIFEST, WEIGHTS, STATE) if (chosen / name).is_file()]
            return str(chosen), {n: stack.enter_context(open(chosen / n, "rb")) for n in names}

    @contextmanager
    def _locked(self, kind: int) -> Iterator[bool]:
        """Asynchronous workers may save at once. Some network file systems have no locks."""
        with ExitStack() as held:
            is_locked = False
            with suppress(OSError):
                descriptor = os.open(self._path, os.O_RDONLY)
                held.callback(os.close, descriptor)
                fcntl.flock(descriptor, kind)
                held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a fork may share it
                is_locked = True
            yield is_locked

    def _retire_older(self, newest: Path, keep: int) -> None:
        """The new checkpoint is whole by now, so nothing here may fail the save."""
        latest = self._path / _LATEST
        with suppress(OSError):  # a copy has made a folder of the link
            copied = not latest.is_symlink() and (latest / MANIFEST).read_bytes()
            if copied and any(
                copied == (old / MANIFEST).read_bytes() for _, old in self._numbered()
            ):
                self._discard(latest)
        with suppress(OSError), atomic.replacing(latest) as link:  # not every file system has links
            link.symlink_to(newest.name)
        for _, old in self._numbered()[:-keep]:
            self._discard(old)

    def _discard(self, folder: Path) -> None:
        """Renamed first, so that a kill during its removal leaves no half of a checkpoint."""
        with suppress(OSError):
            atomic.remove(folder.rename(atomic.unfinished_name(self._path)))

    def _write(self, files: Writers) -> Path:
        taken = filter(None, map(_NUMBERED.fullmatch, os.listdir(self._path)))
        number = max((int(match[1]) for match in taken), default=0) + 1
        finished = self._path / f"checkpoint-{number:06d}"
        with atomic.replacing(finished) as folder:
            folder.mkdir()
            for name, write in files.items():
                with open(folder / name, "wb") as file:
                    write(file)
        return finished

    def _numbered(self) -> list[tuple[int, Path]]:
        entries = self._path.iterdir() if self._path.is_dir() else ()
        matches = ((_NUMBERED.fullmatch(entry.name), entry) for entry in entries)
        return sorted((int(match[1]), path) for match, path in matches if match and _is_ours(path))

    def _remove_unfinished(self, older_than: float) -> None:
        for entry in self._path.glob(f"{atomic.UNFINISHED}*"):
            with suppress(OSError):
                if not older_than or time.time() - entry.lstat().st_mtime > older_than:
                    atomic.remove(entry)


def _is_ours(folder: Path) -> bool:
    """Other tools number their checkpoints too. One of ours may have lost a file."""
    return (folder / WEIGHTS).exists() or (folder / STATE).exists()
