"""Images in a RecordIO file, as `im2rec` writes them.

MXNet's reader seeks only with an `.idx` file, and cannot be shared with a loader's worker
processes. The labels need one pass over the file anyway, and that pass finds the offsets.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from hvdgluon.data.datasets.arrays import class_labels
from hvdgluon.data.datasets.images import LabelledImages, data_from_images
from hvdgluon.data.datasets.splits import Data
from hvdgluon.errors import UsageError

_MAGIC = struct.pack("<I", 0xCED7230A)
_HEADER = struct.Struct("<IfQQ")  # number of labels that follow, the label if none do, two ids
_LENGTH_BITS = 29
_WHOLE, _LAST_PART = 0, 3


@dataclass(frozen=True, slots=True)
class _Record:
    path: Path
    offset: int

    def __str__(self) -> str:
        return f"the record at byte {self.offset} of {self.path}"

    def read(self, file: BinaryIO) -> tuple[float, bytes]:
        """The label and the encoded image. Leaves `file` at the next record."""
        file.seek(self.offset)
        try:
            body = _MAGIC.join(_read_parts(file))
            label_count, label, _, _ = _HEADER.unpack_from(body)
            if label_count == 1:
                (label,) = struct.unpack_from("<f", body, _HEADER.size)
        except (ValueError, struct.error) as error:
            raise UsageError(
                f"Cannot read {self}: the file is cut short, or is not an image RecordIO file. "
                "Write it again with im2rec."
            ) from error
        if label_count > 1:
            raise UsageError(f"Found {label_count} labels in {self}. Give each image one class.")
        return label, body[_HEADER.size + 4 * label_count :]

    def read_bytes(self) -> bytes:
        with self.path.open("rb") as file:
            return self.read(file)[1]


def load_recordio(path: Path) -> Data:
    """A file named like `train.rec` takes its test split from `val.rec` or `test.rec`."""
    siblings = (path.with_name(path.name.replace("train", word)) for word in ("val", "test"))
    test = next((file for file in siblings if file != path and file.is_file()), None)
    return data_from_images(path, _list_records(path), _list_records(test) if test else None)


def _list_records(path: Path) -> LabelledImages:
    records, labels = [], []
    size = path.stat().st_size
    if size == 0:
        raise UsageError(f"{path} is empty. Write it again with im2rec.")
    with path.open("rb") as file:
        while file.tell() < size:
            records.append(_Record(path, file.tell()))
            labels.append(records[-1].read(file)[0])
    return records, class_labels(str(path), np.array(labels))


def _read_parts(file: BinaryIO) -> Iterator[bytes]:
    """The writer cuts a record wherever its bytes happen to spell the magic number."""
    while True:
        magic, word = struct.unpack("<4sI", file.read(8))
        if magic != _MAGIC:
            raise ValueError("no magic number")
        kind, length = divmod(word, 1 << _LENGTH_BITS)
        padded = file.read(length + -length % 4)
        if len(padded) < length:
            raise ValueError("short record")
        yield padded[:length]
        if kind in (_WHOLE, _LAST_PART):
            return
