"""The user's `.npz` file."""

import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from hvdgluon.data.datasets.arrays import data_from_arrays
from hvdgluon.data.datasets.split_names import TEST, TRAIN, VALIDATION, SplitName, parse_split
from hvdgluon.data.datasets.splits import Data, Origin
from hvdgluon.errors import UsageError

_MEASUREMENT_WORDS = ("images", "image", "imgs", "img", "pixels", "pixel", "features")
_TOKEN_WORDS = ("tokens", "tokenids", "inputids")
# The earlier word wins. An array may also be called just "train".
_INPUT_WORDS = ("x", "data", *_MEASUREMENT_WORDS, "inputs", "input", *_TOKEN_WORDS, "")
_LABEL_WORDS = ("y", "labels", "label", "targets", "target")
_WORDS_OF_A_PAIR = {*_INPUT_WORDS, *_LABEL_WORDS} - {""}
_ABOUT_THE_DATA = {"names", "name", "paths", "files", "mean", "std", "shape", "size"}

Keys = tuple[str, str]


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
        read = (*train_keys, *(test_keys or ()))
        unused = [key for key in archive.files if key not in read]
    data = data_from_arrays(str(path), train, test, ids=_names_ids(train_keys[0]))
    return replace(data, origin=Origin(train_keys[0], test_keys[0] if test_keys else None, unused))


def _names_ids(key: str) -> bool | None:
    words = parse_split(key).rest
    if {*words, "".join(words)} & {*_TOKEN_WORDS, "ids"}:
        return True
    return False if {*words} & {*_MEASUREMENT_WORDS} else None


def _choose_keys(path: Path, keys: list[str]) -> tuple[Keys, Keys | None]:
    if sorted(keys) == ["arr_0", "arr_1"]:
        return ("arr_0", "arr_1"), None
    names = [name for name in map(parse_split, keys) if not _ABOUT_THE_DATA & {*name.rest}]
    train = _find_pair(path, names, (TRAIN,)) or _find_pair(path, names, (None,))
    if train is None:
        raise UsageError(
            f"{path} holds {', '.join(keys) or 'no arrays'}. Name the arrays x and y, "
            "or x_train, y_train, x_test and y_test."
        )
    return train, _find_pair(path, names, (TEST, VALIDATION))


def _find_pair(path: Path, names: list[SplitName], splits: tuple[str | None, ...]) -> Keys | None:
    """The inputs and labels of the first of these splits that has both."""
    lone = None
    for split in splits:
        own = [name for name in names if name.split == split and (split or name.rest)]
        labels = _find(path, own, _LABEL_WORDS)
        others = [name for name in own if not {*name.rest} & {*_LABEL_WORDS}]
        # Beside any other array, one that is called ids may only number the samples.
        inputs = _find(path, others, _INPUT_WORDS if len(others) > 1 else (*_INPUT_WORDS, "ids"))
        if inputs and labels:
            return inputs, labels
        # A mask called train, or test_ids, is not half of a split.
        is_half = any(
            name.name in (inputs, labels) and "".join(name.rest) in _WORDS_OF_A_PAIR for name in own
        )
        if split and is_half and not lone:
            word = {TRAIN: "train", VALIDATION: "val", TEST: "test"}[split]
            lone = f"{path} has {inputs or labels} but no {'y' if inputs else 'x'}_{word}. Add it."
    if lone:
        raise UsageError(lone)
    return None


def _find(path: Path, names: list[SplitName], words: tuple[str, ...]) -> str | None:
    """A name that is just the word comes before one that has more, such as x_train_scaled."""
    exact = ([name.name for name in names if "".join(name.rest) == word] for word in words)
    longer = ([name.name for name in names if word in name.rest] for word in words)
    found = next(filter(None, exact), None) or next(filter(None, longer), [])
    if len(found) > 1:
        raise UsageError(
            f"{path} has {' and '.join(found)}, and either may be meant. Save only one of them."
        )
    return found[0] if found else None
