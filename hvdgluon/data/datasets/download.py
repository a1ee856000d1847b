"""Fetching a data file once a host."""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hvdgluon.errors import HvdgluonError
from hvdgluon.storage.cache import cache_dir

MIRROR_VARIABLE = "HVDGLUON_DATA_MIRROR"
_SILENCE_SECONDS = 20


def fetch(dataset: str, name: str, md5: str, sites: Sequence[str]) -> Path:
    """The cached file, downloaded first if need be. `md5` is the publisher's checksum."""
    import pooch  # it is slow to import

    folder = cache_dir() / "datasets" / dataset
    if mirror := os.environ.get(MIRROR_VARIABLE):
        sites = [f"{mirror.rstrip('/')}/{dataset}"]
    failures = []
    for site in sites:
        try:
            with _one_rank_at_a_time(folder / f"{name}.lock"):
                download = pooch.HTTPDownloader(timeout=_SILENCE_SECONDS)
                return Path(
                    pooch.retrieve(
                        f"{site}/{name}", f"md5:{md5}", name, folder, downloader=download
                    )
                )
        except (OSError, ValueError) as error:
            failures.append(f"{site}: {error}")
    raise HvdgluonError(
        f"Cannot download {name} ({'; '.join(failures)}). Copy the file into {folder}, "
        f"set {MIRROR_VARIABLE} to a mirror, or use --data digits, which needs no network."
    )


@contextmanager
def _one_rank_at_a_time(lock: Path) -> Iterator[None]:
    with ExitStack() as held:
        with suppress(OSError):  # a cache that is read-only may still hold the file
            lock.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(held.enter_context(lock.open("w")), fcntl.LOCK_EX)
        yield
