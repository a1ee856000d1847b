"""A checksum of a data set's order, from what it has stored. No sample is loaded or transformed."""

import os
import zlib
from collections.abc import Iterator
from numbers import Real
from typing import Any

import numpy as np
from mxnet.gluon.data import ArrayDataset, Dataset, SimpleDataset
from mxnet.ndarray import NDArray

_ROWS, _VALUES_IN_A_ROW, _DEPTH = 64, 16, 4
_NOISY_BITS = 18  # hosts may round differently, so a float's last digits do not count


def dataset_checksum(dataset: Any) -> int:
    tables = [_rows(table) for table in _tables(dataset, _DEPTH)]
    return zlib.crc32(repr(sorted(map(repr, tables))).encode())


def _tables(dataset: Any, depth: int) -> Iterator[Any]:
    """The lists and arrays in it that have a row for each sample."""
    if isinstance(dataset, list | tuple | range | np.ndarray | NDArray):
        yield dataset
    elif depth and type(dataset) in (ArrayDataset, SimpleDataset):
        for part in dataset._data if type(dataset) is ArrayDataset else [dataset._data]:
            yield from _tables(part, depth - 1)
    elif depth:
        for name, value in getattr(dataset, "__dict__", {}).items():
            for part in () if "cache" in name else _parts(value):
                if isinstance(part, Dataset) or _length(part) == len(dataset):
                    yield from _tables(part, depth - 1)


def _parts(value: Any) -> list[Any]:
    """An attribute may be a dict of columns, or a list of other data sets."""
    items = list(value.values()) if isinstance(value, dict) else value
    is_few = isinstance(items, list | tuple) and len(items) <= _VALUES_IN_A_ROW
    return [value, *items] if is_few else [value]


def _length(value: Any) -> int | None:
    if isinstance(value, np.ndarray | NDArray):
        return value.shape[0] if value.shape and value.dtype != bool else None  # a cache's mask
    # A list with gaps is a cache, which each rank fills with its own samples.
    is_table = isinstance(value, list | tuple) and all(item is not None for item in value)
    return len(value) if is_table else None


def _rows(table: Any) -> list[Any]:
    return [_summary(table[row], _DEPTH) for row in _spread(len(table), _ROWS)]


def _spread(length: int, count: int) -> range:
    return range(0, length, -(-length // count) or 1)


def _summary(value: Any, depth: int) -> Any:
    if isinstance(value, str | os.PathLike):
        return os.path.basename(value)  # hosts may keep the files in different folders
    if isinstance(value, NDArray):
        value = value.asnumpy()
    if isinstance(value, Real | np.ndarray) and (array := np.asarray(value)).dtype.kind in "biuf":
        values = array.flat[list(_spread(array.size, _VALUES_IN_A_ROW))]
        if array.dtype.kind == "f":
            with np.errstate(all="ignore"):
                values = values.astype(np.float32).view(np.uint32) >> _NOISY_BITS
        return values.tolist()
    if depth and isinstance(value, list | tuple | dict):
        items = [value[key] for key in sorted(value, key=str)] if isinstance(value, dict) else value
        return [_summary(items[i], depth - 1) for i in _spread(len(items), _VALUES_IN_A_ROW)]
    return None
