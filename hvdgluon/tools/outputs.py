"""The files that a command writes for its user. `option` is the one that chose the path."""

import json
import tempfile
from pathlib import Path
from typing import Any

from hvdgluon.errors import UsageError
from hvdgluon.storage.atomic import replacing


def check_writable(path: Path, *, option: str) -> None:
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Give {option} a file name.")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise _cannot_write(path, error, option) from error


def write_json(document: dict[str, Any], path: Path, *, option: str) -> None:
    """JSON has no NaN or infinity, so they become null."""
    text = json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None), indent=2)
    write_whole(f"{text}\n".encode(), path, option=option)


def write_whole(content: bytes, path: Path, *, option: str) -> None:
    try:
        with replacing(path) as temporary:
            temporary.write_bytes(content)
    except OSError as error:
        raise _cannot_write(path, error, option) from error


def _cannot_write(path: Path, error: OSError, option: str) -> UsageError:
    return UsageError(f"Cannot write {path}: {error.strerror}. Choose another {option}.")
