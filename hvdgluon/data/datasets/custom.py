"""Data from the user's `module:function`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hvdgluon.data.datasets.arrays import as_numpy, channels_first, class_labels, data_from_arrays
from hvdgluon.data.datasets.ids import sample_type
from hvdgluon.data.datasets.splits import Data, Labelled, make_data
from hvdgluon.data.datasets.user_code import call_user_function
from hvdgluon.errors import UsageError


@dataclass(frozen=True)
class _Inputs:
    """A data set's inputs, read on demand so that its transforms run afresh each epoch."""

    dataset: Any

    def __getitem__(self, index: int) -> np.ndarray:
        sample = as_numpy(self.dataset[index][0])
        if sample.dtype == np.uint8:  # a raw image, as Gluon's vision data sets give
            return channels_first(sample[None])[0] / np.float32(255)
        return sample


def load_custom(target: str) -> Data:
    """The function returns one split or `(train, test)`; a split is `(x, y)` or a data set."""
    made = call_user_function(target)
    if _is_array_pair(made):
        return data_from_arrays(target, made, None)
    if _is_pair(made) and all(map(_is_array_pair, made)):
        return data_from_arrays(target, *made)
    if _is_pair(made) and all(map(_is_dataset, made)):
        return _data_from_datasets(target, made)
    if _is_dataset(made):
        return _data_from_datasets(target, [made])
    raise UsageError(
        f"{target} returned a {type(made).__name__} that is not data. Return arrays (x, y), "
        "a data set of (sample, label) pairs, or (train, test) made of either."
    )


def _data_from_datasets(target: str, datasets: Sequence[Any]) -> Data:
    splits: list[Labelled] = []
    largest_id = 0
    for dataset in datasets:
        labels = []
        for index in range(len(dataset)):
            sample, label = dataset[index]
            labels.append(as_numpy(label))
            values = as_numpy(sample)
            if values.dtype.kind in "iu" and values.itemsize > 2:
                largest_id = max(largest_id, int(values.max(initial=0)))
        splits.append((_Inputs(dataset), class_labels(target, np.array(labels))))
    test = splits[1] if len(splits) > 1 else None
    return make_data(target, splits[0], test, scale=False, dtype=sample_type(largest_id))


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _is_array_pair(value: Any) -> bool:
    return _is_pair(value) and hasattr(value[0], "shape")


def _is_dataset(value: Any) -> bool:
    try:
        return len(value) > 0 and _is_pair(value[0])
    except (TypeError, KeyError):
        return False
