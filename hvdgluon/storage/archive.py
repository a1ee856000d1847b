"""One file that holds values: a zip of `manifest.json` and one `.npy` for each array."""

import json
import zipfile
from typing import IO, Any

import numpy as np

from hvdgluon.errors import HvdgluonError, UsageError
from hvdgluon.storage import codec

_MANIFEST = "manifest.json"


Flattened = tuple[dict[str, Any], dict[str, np.ndarray]]


def flatten(content: dict[str, Any], copies: bool = False) -> Flattened:
    """Unless it `copies`, the arrays are read one by one while they are written."""
    arrays = {} if copies else codec.Uncopied()
    return {name: codec.flatten(value, arrays, name) for name, value in content.items()}, arrays


def write(file: IO[bytes], kind: str, version: int, content: Flattened) -> None:
    tree, arrays = content
    with zipfile.ZipFile(file, "w") as archive:
        manifest = {"kind": kind, "format": version, "content": tree}
        archive.writestr(_MANIFEST, json.dumps(manifest, indent=1, allow_nan=False))
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, codec.values_of(array), allow_pickle=False)


def read(file: IO[bytes], kind: str, newest: int, label: str) -> tuple[dict[str, Any], int]:
    """The content and its format. The zip's own checksums cover every member."""
    try:
        with zipfile.ZipFile(file) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["kind"] != kind:
                raise UsageError(f"{label} holds {manifest['kind']}, not {kind}.")
            check_version(manifest["format"], newest, label)
            return codec.unflatten(manifest["content"], _Members(archive)), manifest["format"]
    except HvdgluonError:
        raise
    except Exception as error:  # a damaged zip fails in a dozen ways
        raise UsageError(f"{label} is damaged ({error}). Use an earlier copy.") from None


class _Members(dict[str, np.ndarray]):
    """Each array is read when it is asked for, and not kept."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive

    def __missing__(self, name: str) -> np.ndarray:
        with self._archive.open(f"{name}.npy") as member:
            array = np.lib.format.read_array(member, allow_pickle=False)
            member.read()  # the checksum is tested at the member's end
        return array


def check_version(found: int, newest: int, label: str) -> None:
    if found > newest:
        raise UsageError(
            f"{label} has format {found}, and this hvdgluon reads up to {newest}. Upgrade hvdgluon."
        )
