"""The three files of a checkpoint. docs/api.md describes the format."""

import hashlib
import io
import json
import os
from collections.abc import Callable, Mapping
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter

from hvdgluon import migrations
from hvdgluon.checkpoints.folder import MANIFEST, STATE, WEIGHTS
from hvdgluon.errors import UsageError
from hvdgluon.storage import archive
from hvdgluon.tensors.parameters import by_place, read_weight

FORMAT = migrations.CHECKPOINT_FORMAT
_KIND = "checkpoint"


def weights_of(net: Block, shared: Mapping[Parameter, np.ndarray]) -> bytes:
    """The `shared` values take the place of the net's own."""
    mx.nd.waitall()
    if not shared:
        return _written_by(net.save_parameters)
    places = by_place(net).items()
    return weights_from({name: shared[p] if p in shared else read_weight(p) for name, p in places})


def weights_from(arrays: Mapping[str, np.ndarray]) -> bytes:
    create, save = (
        (mx.np.array, mx.npx.save) if mx.util.is_np_array() else (mx.nd.array, mx.nd.save)
    )
    copies = {
        name: create(array, ctx=mx.cpu(), dtype=array.dtype) for name, array in arrays.items()
    }
    return _written_by(lambda path: save(path, copies))


def _written_by(save: Callable[[str], None]) -> bytes:
    """Through memory: MXNet does not notice when a full disk cuts off the end of its file."""
    with open(os.memfd_create("weights"), "rb") as file:
        save(f"/proc/self/fd/{file.fileno()}")
        return file.read()


def pack(weights: bytes, state: archive.Flattened) -> dict[str, bytes]:
    buffer = io.BytesIO()
    archive.write(buffer, _KIND, FORMAT, state)
    files = {WEIGHTS: weights, STATE: buffer.getvalue()}
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    return files | {
        MANIFEST: json.dumps({"format": FORMAT, "sha256": checksums}, indent=1).encode()
    }


def verify(label: str, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The files that belong to the checkpoint, if all are intact."""
    try:
        manifest = json.loads(files[MANIFEST])
        archive.check_version(manifest["format"], FORMAT, label)
        checksums = {name: manifest["sha256"][name] for name in (WEIGHTS, STATE)}
    except UsageError:
        raise
    except (KeyError, RecursionError, TypeError, ValueError):
        raise _damaged(label, f"{MANIFEST} is missing or unreadable") from None
    for name, checksum in checksums.items():
        if name not in files:
            raise _damaged(label, f"{name} is missing")
        if hashlib.sha256(files[name]).hexdigest() != checksum:
            raise _damaged(label, f"{name} does not match its checksum")
    return {name: files[name] for name in checksums}


def unpack(label: str, files: Mapping[str, bytes]) -> dict[str, Any]:
    """The state, with the "weights" by name."""
    try:
        return _unpack(label, files)
    except mx.MXNetError:
        if not mx.util.is_np_shape():
            raise
    # A Redis primary never runs in NumPy mode, and MXNet reads a file only in the mode it wrote it.
    with mx.util.np_array(False), mx.util.np_shape(False):
        return _unpack(label, files)


def _unpack(label: str, files: Mapping[str, bytes]) -> dict[str, Any]:
    state = migrations.checkpoint(*archive.read(io.BytesIO(files[STATE]), _KIND, FORMAT, label))
    return state | {"weights": mx.nd.load_frombuffer(files[WEIGHTS]) or {}}


def _damaged(label: str, problem: str) -> UsageError:
    return UsageError(
        f"The checkpoint {label} is damaged: {problem}. Delete it to resume from the one before."
    )
