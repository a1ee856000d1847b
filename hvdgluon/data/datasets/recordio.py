"""Images in a RecordIO file, as `im2rec` writes them.

MXNet's reader seeks only with an `.idx` file, and cannot be shared with a loader's worker
processes. The labels need one pass over the file anyway, and that pass finds the offsets.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from hvdgluon.data.datasets.arrays import class_labels
from hvdgluon.data.datasets.files import is_visible
from hvdgluon.data.datasets.images import LabelledImages, data_from_images
from hvdgluon.data.datasets.split_names import (
    TRAIN,
    SplitName,
    choose_held_out,
    choose_split,
    parse_split,
)
from hvdgluon.data.datasets.splits import Data, Origin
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
    """A file named like `train.rec` takes its held-out split from one like `val.rec` beside it."""
    train, names = _parse(path), _record_files(path.parent)
    test = None
    if train.split == TRAIN:
        taken = {name.rest for name in names if name.split == TRAIN} - {train.rest}
        related = [name for name in names if name.rest not in taken and name.goes_with(train)]
        test = choose_held_out(path.parent, related, train)
    held_out = _list_records(path.with_name(test.name)) if test else None
    others = [name.name for name in names if name not in (train, test)]
    origin = Origin(path.name, test.name if test else None, files=others)
    return replace(data_from_images(path, _list_records(path), held_out), origin=origin)


def find_training_records(folder: Path) -> Path | None:
    """None if the folder is to be read as a folder of images."""
    names = _record_files(folder)
    trains = [name for name in names if name.split == TRAIN]
    if len(trains) == 1:
        return folder / trains[0].name
    if len(names) < 2 or any(path.is_dir() and is_visible(path.name) for path in folder.iterdir()):
        return None
    train = choose_split(folder, names, TRAIN)
    if train is None:
        raise UsageError(
            f"{folder} has {', '.join(name.name for name in names)}, and none is named like a "
            "training split. Give the path of the file to train on, or name it train.rec."
        )
    return folder / train.name


def _parse(path: Path) -> SplitName:
    return replace(parse_split(path.stem, any_affix=True), name=path.name)


def _record_files(folder: Path) -> list[SplitName]:
    paths = sorted(folder.glob("*.[rR][eE][cC]"))
    return [_parse(path) for path in paths if is_visible(path.name) and not path.is_dir()]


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
