"""The files under a folder, through links, and which of them are images."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from PIL import Image

from hvdgluon.errors import UsageError

# Pillow recognises these, but cannot decode them without another program.
_NOT_DECODED = ("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF")


def list_files(root: Path) -> list[Path]:
    """All that are not hidden, sorted. A link back to a folder above it is not followed."""
    return sorted(_walk(root, (root.resolve(),)))


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "lost+found")


def is_image(path: Path) -> bool:
    """By its suffix, so that a damaged image is reported. With another suffix, by its content."""
    if path.suffix.lower() in _image_suffixes():
        return path.is_file()
    if path.name.endswith(("~", ".bak")) or not path.is_file():
        return False
    try:
        with Image.open(path, formats=_formats_with_a_signature()):
            return True
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if is_visible(entry.name)]
    for entry in entries:
        path = folder / entry.name
        if entry.is_symlink() and not os.path.exists(path):
            _check_broken_link(path)
            yield path
        elif not entry.is_dir():
            yield path
        else:
            real = path.resolve()
            if not any(parent.is_relative_to(real) for parent in above):
                yield from _walk(path, (*above, real))


def _check_broken_link(path: Path) -> None:
    """One that may have led to samples must not drop them silently."""
    if path.suffix.lower() in ("", *_image_suffixes()) and not os.path.islink(
        os.path.realpath(path)  # still a link only if it leads to itself
    ):
        raise UsageError(
            f"{path} is a link to {os.readlink(path)}, which does not exist. Mend it or remove it."
        )


@cache
def _image_suffixes() -> frozenset[str]:
    return frozenset(
        suffix
        for suffix, name in Image.registered_extensions().items()
        if (name in Image.OPEN or name == "MPO") and name not in _NOT_DECODED  # MPO opens as JPEG
    )


@cache
def _formats_with_a_signature() -> tuple[str, ...]:
    Image.init()
    return tuple(
        name for name, (_, accepts) in Image.OPEN.items() if accepts and name not in _NOT_DECODED
    )
