"""The user's `.npz` file."""

import re
import zipfile
import zlib
from pathlib import Path

import numpy as np

from hvdgluon.data.datasets.arrays import data_from_arrays
from hvdgluon.data.datasets.splits import Data
from hvdgluon.errors import UsageError

_INPUT_WORDS = ("x", "data", "images", "image", "imgs", "inputs", "input", "features")
_LABEL_WORDS = ("y", "labels", "label", "targets", "target")
_TRAIN_WORDS = ("train", "training", "")
_TEST_WORDS = ("test", "testing", "val", "valid", "validation")


def load_npz(path: Path) -> Data:
    if not zipfile.is_zipfile(path):
        raise UsageError(f"{path} is not a whole .npz file. Write it with numpy.savez.")
    with np.load(path, allow_pickle=False) as archive:
        train_keys, test_keys = _choose_keys(path, archive.files)
        try:
            train = (archive[train_keys[0]], archive[train_keys[1]])
            test = (archive[test_keys[0]], archive[test_keys[1]]) if test_keys else None
        except (ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise UsageError(
                f"Cannot read {path}: {error}. Save plain arrays of numbers or text with "
                "numpy.savez; arrays of Python objects are pickles, which are never loaded."
            ) from error
    return data_from_arrays(str(path), train, test)


def _choose_keys(path: Path, keys: list[str]) -> tuple[tuple[str, str], tuple[str, str] | None]:
    if sorted(keys) == ["arr_0", "arr_1"]:
        return ("arr_0", "arr_1"), None
    train = _find_pair(path, keys, _TRAIN_WORDS)
    if train is None:
        raise UsageError(
            f"{path} holds {', '.join(keys) or 'no arrays'}. Name the arrays x and y, "
            "or x_train, y_train, x_test and y_test."
        )
    return train, _find_pair(path, keys, _TEST_WORDS)


def _find_pair(path: Path, keys: list[str], splits: tuple[str, ...]) -> tuple[str, str] | None:
    plain = {re.sub(r"[^a-z0-9]", "", key.lower()): key for key in keys}

    def find(split: str, words: tuple[str, ...]) -> str | None:
        spellings = (name for word in words for name in (word + split, split + word))
        return next((plain[name] for name in spellings if name in plain), None)

    for split in splits:
        inputs, labels = find(split, _INPUT_WORDS), find(split, _LABEL_WORDS)
        if inputs and labels:
            return inputs, labels
        if split and (inputs or labels):
            missing = "y" if inputs else "x"
            raise UsageError(f"{path} has {inputs or labels} but no {missing}_{split}. Add it.")
    return None
