"""The three files of a checkpoint. docs/formats.md describes the format."""

import hashlib
import io
import json
import struct
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import IO, Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter
from mxnet.ndarray.ndarray import _DTYPE_NP_TO_MX

from hvdgluon import migrations
from hvdgluon.checkpoints.folder import LONGEST_MANIFEST, MANIFEST, STATE, WEIGHTS, Files, Writers
from hvdgluon.errors import UsageError
from hvdgluon.storage import archive
from hvdgluon.tensors.parameters import by_place, read_weight

FORMAT = migrations.CHECKPOINT_FORMAT
_KIND = "checkpoint"
_LIST, _ARRAY, _ARRAY_IN_NUMPY_MODE = 0x112, 0xF993FAC9, 0xF993FACA  # the marks of mx.nd.save
_BLOCK_BYTES = 1 << 20

Weights = Mapping[str, Callable[[], np.ndarray]]


def weights_of(net: Block, shared: Mapping[Parameter, np.ndarray], copies: bool) -> Weights:
    """The `shared` values take the place of the net's own."""
    reads = {
        name: shared[parameter].view if parameter in shared else partial(read_weight, parameter)
        for name, parameter in by_place(net).items()
    }
    return {name: read().view for name, read in reads.items()} if copies else reads


def pack(weights: Weights, state: archive.Flattened, after: float = 0) -> Writers:
    """To be called in their order. Its time is past `after`, however the hosts' clocks differ."""
    mark = _ARRAY_IN_NUMPY_MODE if mx.util.is_np_shape() else _ARRAY
    checksums = {}

    def checked(name: str, write: Callable[[Any], None], file: IO[bytes]) -> None:
        write(hashing := _Hashing(file))
        checksums[name] = hashing.hash.hexdigest()

    def write_manifest(file: IO[bytes]) -> None:
        manifest = {"format": FORMAT, "time": max(time.time(), after + 1e-3), "sha256": checksums}
        file.write(json.dumps(manifest, indent=1).encode())

    return {
        WEIGHTS: partial(checked, WEIGHTS, partial(_write_weights, weights, mark)),
        STATE: partial(checked, STATE, lambda file: archive.write(file, _KIND, FORMAT, state)),
        MANIFEST: write_manifest,
    }


def verify(label: str, files: Files) -> None:
    try:
        manifest = json.loads(files[MANIFEST].read(LONGEST_MANIFEST))
        archive.check_version(manifest["format"], FORMAT, label)
        checksums = {name: manifest["sha256"][name] for name in (WEIGHTS, STATE)}
    except UsageError:
        raise
    except (KeyError, RecursionError, TypeError, ValueError):
        raise _damaged(label, f"{MANIFEST} is missing or unreadable") from None
    for name, checksum in checksums.items():
        if name not in files:
            raise _damaged(label, f"{name} is missing")
        found = hashlib.sha256()
        while block := files[name].read(_BLOCK_BYTES):
            found.update(block)
        files[name].seek(0)
        if found.hexdigest() != checksum:
            raise _damaged(label, f"{name} does not match its checksum")


def unpack(label: str, files: Files) -> dict[str, Any]:
    """The state, with the "weights" by name."""
    # A Redis primary never runs in NumPy mode, and MXNet reads a file only in the mode it wrote it.
    start = files[WEIGHTS].read(28)
    in_numpy_mode = start[24:] == struct.pack("<I", _ARRAY_IN_NUMPY_MODE)
    keeps_mode = in_numpy_mode and mx.util.is_np_shape()
    files[WEIGHTS].seek(0)
    with mx.util.np_array(keeps_mode and mx.util.is_np_array()), mx.util.np_shape(keeps_mode):
        weights = mx.nd.load_frombuffer(files[WEIGHTS].read()) or {}
        state = migrations.checkpoint(*archive.read(files[STATE], _KIND, FORMAT, label))
    return state | {"weights": weights}


def _write_weights(weights: Weights, mark: int, file: IO[bytes]) -> None:
    """mx.nd.save would need all arrays at once, and does not notice a full disk."""
    file.write(struct.pack("<3Q", _LIST, 0, len(weights)))
    for read in weights.values():
        values, dense, cpu = read(), 0, (1, 0)
        kind = _DTYPE_NP_TO_MX[values.dtype if values.dtype.names else values.dtype.type]
        fields = (mark, dense, values.ndim, *values.shape, *cpu, kind)
        file.write(struct.pack(f"<I2i{values.ndim}q3i", *fields))
        file.write(values.reshape(-1).view(np.uint8).data)
    file.write(struct.pack("<Q", len(weights)))
    for name in map(str.encode, weights):
        file.write(struct.pack("<Q", len(name)) + name)


class _Hashing(io.RawIOBase):
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.hash = file, hashlib.sha256()

    def write(self, data: Any) -> int:
        self.hash.update(data)
        return self._file.write(data)


def _damaged(label: str, problem: str) -> UsageError:
    return UsageError(
        f"The checkpoint {label} is damaged: {problem}. Delete it to resume from the one before."
    )
