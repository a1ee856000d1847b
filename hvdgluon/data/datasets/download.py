"""Fetching a data file once a host."""

import fcntl
import hashlib
import http.client
import os
import shutil
import sys
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from hvdgluon.errors import HvdgluonError
from hvdgluon.storage.atomic import replacing
from hvdgluon.storage.cache import cache_dir

MIRROR_VARIABLE = "HVDGLUON_DATA_MIRROR"
_SILENCE_SECONDS = 20


def fetch(dataset: str, name: str, md5: str, sites: Sequence[str]) -> Path:
    """The cached file, downloaded first if need be. `md5` is the publisher's checksum."""
    path = cache_dir() / "datasets" / dataset / name
    if _is_whole(path, md5):
        return path
    if mirror := os.environ.get(MIRROR_VARIABLE):
        sites = [f"{mirror.rstrip('/')}/{dataset}"]
    urls = [f"{site}/{name}" for site in sites]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_name(f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not _is_whole(path, md5):  # another rank may have fetched it meanwhile
                _download(urls, path, md5)
    except OSError as error:
        raise HvdgluonError(
            f"Cannot write to {path.parent}: {error.strerror}. Make that folder writable."
        ) from error
    return path


def _download(urls: Sequence[str], path: Path, md5: str) -> None:
    failures = []
    for url in urls:
        try:
            with (
                urllib.request.urlopen(url, timeout=_SILENCE_SECONDS) as response,
                replacing(path) as temporary,
            ):
                print(f"Downloading {url}", file=sys.stderr, flush=True)
                with temporary.open("wb") as file:
                    shutil.copyfileobj(response, file)
                if not _is_whole(temporary, md5):
                    raise ValueError("wrong checksum")
            return
        except (OSError, ValueError, http.client.HTTPException) as error:
            failures.append(f"{url}: {getattr(error, 'reason', error)}")
    raise HvdgluonError(
        f"Cannot download {path.name} ({'; '.join(failures)}). Copy the file into {path.parent}, "
        f"set {MIRROR_VARIABLE} to a mirror, or use --data digits, which needs no network."
    )


def _is_whole(path: Path, md5: str) -> bool:
    if not path.is_file():
        return False
    return hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest() == md5
