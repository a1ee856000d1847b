"""One file that holds values: a zip of `manifest.json` and one `.npy` for each array."""

import json
import zipfile
from typing import IO, Any

import numpy as np

from hvdgluon.errors import UsageError
from hvdgluon.storage import codec

_MANIFEST = "manifest.json"


Flattened = tuple[dict[str, Any], dict[str, np.ndarray]]


def flatten(content: dict[str, Any]) -> Flattened:
    """A copy that later changes to `content` do not reach."""
    arrays: dict[str, np.ndarray] = {}
    return {name: codec.flatten(value, arrays, name) for name, value in content.items()}, arrays


def write(file: IO[bytes], kind: str, version: int, content: Flattened) -> None:
    tree, arrays = content
    with zipfile.ZipFile(file, "w") as archive:
        manifest = {"kind": kind, "format": version, "content": tree}
        archive.writestr(_MANIFEST, json.dumps(manifest, indent=1, allow_nan=False))
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def read(file: IO[bytes], kind: str, newest: int, label: str) -> tuple[dict[str, Any], int]:
    """The content and its format. The zip's own checksums cover every member."""
    try:
        with zipfile.ZipFile(file) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["kind"] != kind:
                raise UsageError(f"{label} holds {manifest['kind']}, not {kind}.")
            check_version(manifest["format"], newest, label)
            arrays = {}
            for name in archive.namelist():
                if name.endswith(".npy"):
                    with archive.open(name) as member:
                        arrays[name[:-4]] = np.lib.format.read_array(member, allow_pickle=False)
                        member.read()  # the checksum is tested at the member's end
        return codec.unflatten(manifest["content"], arrays), manifest["format"]
    except UsageError:
        raise
    except Exception as error:  # a damaged zip fails in a dozen ways
        raise UsageError(f"{label} is damaged ({error}). Use an earlier copy.") from None


def check_version(found: int, newest: int, label: str) -> None:
    if found > newest:
        raise UsageError(
            f"{label} has format {found}, and this hvdgluon reads up to {newest}. Upgrade hvdgluon."
        )
