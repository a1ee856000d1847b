"""A folder of numbered checkpoints. Each appears whole, by one rename, or not at all."""

import fcntl
import json
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from hvdgluon.errors import UsageError
from hvdgluon.storage import atomic

MANIFEST, WEIGHTS, STATE = "manifest.json", "weights.params", "state.npz"
FILES = (WEIGHTS, STATE, MANIFEST)
LONGEST_MANIFEST = 1 << 16
_NUMBERED = re.compile(r"checkpoint-(\d{6,})")
_LATEST = "latest"
_LONGEST_SAVE_SECONDS = 24 * 3600

Writers = Mapping[str, Callable[[IO[bytes]], None]]
Files = Mapping[str, IO[bytes]]


class Newest(NamedTuple):
    number: int
    time: float | None
    """When it was saved. Zero in format 1, and None if its manifest cannot be read."""


class Folder:
    def __init__(self, path: str | os.PathLike) -> None:
        self._path = Path(path).expanduser().absolute()

    def write(self, files: Writers, keep: int, least_number: int = 1) -> None:
        if (self._path / MANIFEST).exists() or self._path.is_file():
            raise UsageError(f"{self._path} is in use. Save to a folder that holds checkpoints.")
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            with _locked(self._path, fcntl.LOCK_EX) as is_alone:
                self._remove_unfinished(0 if is_alone else _LONGEST_SAVE_SECONDS)
                self._retire_older(self._write(files, least_number), keep)
        except OSError as error:
            raise OSError(
                f"Could not save a checkpoint in {self._path}: {error.strerror}. The earlier ones "
                "are intact. Make room there, or choose another folder."
            ) from None

    def read(self, stack: ExitStack) -> tuple[str, Files]:
        """The newest checkpoint's name and files."""
        folder = _holding_all(self._path)
        if folder.is_file():
            raise UsageError(f"{self._path} is a file. Pass the folder given to save_checkpoint.")
        with _locked(folder, fcntl.LOCK_SH):
            if (chosen := _choose(folder)) is None:
                raise FileNotFoundError(f"There is no checkpoint in {self._path} yet.")
            path = chosen[1]
            names = [name for name in FILES if (path / name).is_file()]
            return str(path), {name: stack.enter_context(open(path / name, "rb")) for name in names}

    def newest(self) -> Newest | None:
        """It never raises, because other ranks wait for the answer."""
        chosen = None
        with suppress(OSError, ValueError, TypeError, AttributeError, RecursionError):
            if chosen := _choose(_holding_all(self._path)):
                with open(chosen[1] / MANIFEST, "rb") as file:
                    manifest = json.loads(file.read(LONGEST_MANIFEST))
                return Newest(chosen[0], float(manifest.get("time", 0)))
        return chosen and Newest(chosen[0], None)

    def newest_time(self) -> float:
        return (self.newest() or Newest(0, 0)).time or 0

    @contextmanager
    def probe(self) -> Iterator[str]:
        """Yields the name of a new file, for `has` on other hosts."""
        path = atomic.unfinished_name(self._path)
        with suppress(OSError):  # the save then fails, and says why
            self._path.mkdir(parents=True, exist_ok=True)
            path.touch()
        try:
            yield path.name
        finally:
            atomic.remove(path)

    def has(self, name: str) -> bool:
        return os.path.exists(self._path / name)

    def _retire_older(self, newest: Path, keep: int) -> None:
        """The new checkpoint is whole by now, so nothing here may fail the save."""
        latest = self._path / _LATEST
        with suppress(OSError):  # a copy has made a folder of the link
            copied = not latest.is_symlink() and (latest / MANIFEST).read_bytes()
            if copied and any(
                copied == (old / MANIFEST).read_bytes() for _, old in _numbered(self._path)
            ):
                self._discard(latest)
        with suppress(OSError), atomic.replacing(latest) as link:  # not every file system has links
            link.symlink_to(newest.name)
        for _, old in _numbered(self._path)[:-keep]:
            self._discard(old)

    def _discard(self, folder: Path) -> None:
        """Renamed first, so that a kill during its removal leaves no half of a checkpoint."""
        with suppress(OSError):
            atomic.remove(folder.rename(atomic.unfinished_name(self._path)))

    def _write(self, files: Writers, least_number: int) -> Path:
        taken = filter(None, map(_NUMBERED.fullmatch, os.listdir(self._path)))
        number = max([least_number, *(int(match[1]) + 1 for match in taken)])
        finished = self._path / f"checkpoint-{number:06d}"
        with atomic.replacing(finished) as folder:
            folder.mkdir()
            for name, write in files.items():
                with open(folder / name, "wb") as file:
                    write(file)
        return finished

    def _remove_unfinished(self, older_than: float) -> None:
        for entry in self._path.glob(f"{atomic.UNFINISHED}*"):
            with suppress(OSError):
                if not older_than or time.time() - entry.lstat().st_mtime > older_than:
                    atomic.remove(entry)


def _is_ours(folder: Path) -> bool:
    """Other tools number their checkpoints too. One of ours may have lost a file."""
    return (folder / WEIGHTS).exists() or (folder / STATE).exists()


def _holding_all(folder: Path) -> Path:
    """A copy may have turned the link to the latest into a folder or a file, or left it out."""
    is_link = folder.name == _LATEST and not _numbered(folder) and _numbered(folder.parent)
    return folder.parent if is_link else folder


def _choose(folder: Path) -> tuple[int, Path] | None:
    """The folder may also be one checkpoint itself."""
    if (folder / MANIFEST).exists():
        return 0, folder
    if numbered := _numbered(folder):
        return numbered[-1]
    copied_alone = folder / _LATEST
    return (0, copied_alone) if _is_ours(copied_alone) else None


@contextmanager
def _locked(folder: Path, kind: int) -> Iterator[bool]:
    """Asynchronous workers may save at once. Some network file systems have no locks."""
    with ExitStack() as held:
        is_locked = False
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, kind)
            held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a fork may share it
            is_locked = True
        yield is_locked


def _numbered(folder: Path) -> list[tuple[int, Path]]:
    entries = folder.iterdir() if folder.is_dir() else ()
    matches = ((_NUMBERED.fullmatch(entry.name), entry) for entry in entries)
    return sorted((int(match[1]), path) for match, path in matches if match and _is_ours(path))
