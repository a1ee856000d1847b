"""A folder of numbered checkpoints. Each appears whole, by one rename, or not at all."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hvdgluon.errors import UsageError

MANIFEST, WEIGHTS, STATE = "manifest.json", "weights.params", "state.npz"
_NUMBERED = re.compile(r"checkpoint-(\d{6,})")
_UNFINISHED = ".unfinished-"
_LATEST = "latest"


class Folder:
    def __init__(self, path: str | os.PathLike) -> None:
        self._path = Path(path).expanduser().absolute()

    def write(self, files: Mapping[str, bytes], keep: int) -> None:
        if (self._path / MANIFEST).exists() or self._path.is_file():
            raise UsageError(f"{self._path} is in use. Save to a folder that holds checkpoints.")
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            with self._locked(fcntl.LOCK_EX):
                self._remove_unfinished()
                try:
                    self._retire_older(self._write(files), keep)
                finally:
                    self._remove_unfinished()
        except OSError as error:
            raise OSError(
                f"Could not save a checkpoint in {self._path}: {error.strerror}. The earlier ones "
                "are intact. Make room there, or choose another folder."
            ) from None

    def read(self) -> tuple[str, dict[str, bytes]]:
        """The newest checkpoint's name and files. The folder may also be one checkpoint itself."""
        if self._path.is_file():
            raise UsageError(f"{self._path} is a file. Pass the folder given to save_checkpoint.")
        with self._locked(fcntl.LOCK_SH):
            if (self._path / MANIFEST).exists():
                chosen = self._path
            elif numbered := self._numbered():
                chosen = numbered[-1][1]
            else:
                raise FileNotFoundError(f"There is no checkpoint in {self._path} yet.")
            return str(chosen), {f.name: f.read_bytes() for f in chosen.iterdir() if f.is_file()}

    @contextmanager
    def _locked(self, kind: int) -> Iterator[None]:
        """Asynchronous workers may save at once. Some network file systems have no locks."""
        with ExitStack() as held:
            with suppress(OSError):
                descriptor = os.open(self._path, os.O_RDONLY)
                held.callback(os.close, descriptor)
                fcntl.flock(descriptor, kind)
                held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a fork may share it
            yield

    def _retire_older(self, newest: Path, keep: int) -> None:
        with suppress(OSError):  # a convenience, which not every file system allows
            link = self._path / f"{_UNFINISHED}link"
            link.symlink_to(newest.name)
            link.replace(self._path / _LATEST)
        for _, old in self._numbered()[:-keep]:
            # Renamed first, so that being killed here leaves no half of a checkpoint.
            old.rename(self._path / f"{_UNFINISHED}{old.name}")

    def _write(self, files: Mapping[str, bytes]) -> Path:
        number = max((number for number, _ in self._numbered()), default=0) + 1
        unfinished = self._path / f"{_UNFINISHED}{number}"
        unfinished.mkdir()
        for name, content in files.items():
            with open(unfinished / name, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        _sync(unfinished)
        finished = unfinished.rename(self._path / f"checkpoint-{number:06d}")
        _sync(self._path)
        return finished

    def _numbered(self) -> list[tuple[int, Path]]:
        entries = self._path.iterdir() if self._path.is_dir() else ()
        matches = ((_NUMBERED.fullmatch(entry.name), entry) for entry in entries if _is_ours(entry))
        return sorted((int(match[1]), entry) for match, entry in matches if match)

    def _remove_unfinished(self) -> None:
        for entry in self._path.glob(f"{_UNFINISHED}*"):
            if entry.is_symlink():
                entry.unlink()
            else:
                shutil.rmtree(entry, ignore_errors=True)


def _is_ours(folder: Path) -> bool:
    """Other tools number their checkpoints too. One of ours may have lost a file."""
    return (folder / WEIGHTS).exists() or (folder / STATE).exists()


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
