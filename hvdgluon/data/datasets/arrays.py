"""Arrays as people keep them, turned into channels-first inputs and one label a sample."""

from dataclasses import replace
from typing import Any

import numpy as np

from hvdgluon.data.datasets.ids import look_like_ids, sample_type
from hvdgluon.data.datasets.splits import Data, Labelled, make_data
from hvdgluon.errors import UsageError

_CHANNEL_COUNTS = (1, 3, 4)


def data_from_arrays(
    source: str, train: tuple[Any, Any], test: tuple[Any, Any] | None, *, ids: bool | None = None
) -> Data:
    """`ids` says whether the inputs are ids. Without it, the training split's values decide."""
    splits = [_tidy(source, *split) for split in (train, test) if split]
    if ids is None:
        ids = look_like_ids(source, splits[0][0])
    # A sample of ids with two axes is no image.
    splits = [(x if ids and x.ndim > 1 else channels_first(x), y) for x, y in splits]
    largest_id = max(int(x.max(initial=0)) for x, _ in splits) if ids else 0
    held_out = splits[1] if test else None
    data = make_data(source, splits[0], held_out, scale=not ids, dtype=sample_type(largest_id))
    return replace(data, holds_ids=ids)


def as_numpy(values: Any) -> np.ndarray:
    return values.asnumpy() if hasattr(values, "asnumpy") else np.asarray(values)


def channels_first(inputs: np.ndarray) -> np.ndarray:
    """NHW and NHWC become NCHW. NCHW and flat samples stay as they are."""
    if inputs.ndim in (1, 3):
        return inputs[:, None]
    if inputs.ndim == 4:
        first, last = inputs.shape[1], inputs.shape[3]
        # Where neither end looks like colour, the shorter one is the channels.
        if first not in _CHANNEL_COUNTS and (last in _CHANNEL_COUNTS or last < first):
            return inputs.transpose(0, 3, 1, 2)
    return inputs


def class_labels(source: str, labels: np.ndarray) -> np.ndarray:
    """One whole number or name for each sample, from a vector, a column or one-hot rows."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.ndim != 1:
        raise UsageError(
            f"The labels of {source} have shape {labels.shape}. Give one class for each sample."
        )
    if labels.dtype.kind in "SUO":
        return np.array([_as_text(source, label) for label in labels.tolist()], dtype=str)
    whole = np.isfinite(labels) & (labels == np.floor(labels.astype(np.float64)))
    if not whole.all():
        raise UsageError(
            f"{source} has the label {labels[~whole][0]}, which is not a class. "
            "Labels must be whole numbers or names."
        )
    return labels.astype(np.int64)


def _as_text(source: str, label: Any) -> str:
    try:
        return label.decode() if isinstance(label, bytes) else str(label)
    except UnicodeDecodeError as error:
        raise UsageError(
            f"{source} has the label {label!r}, which is not UTF-8. Save the labels as text."
        ) from error


def _tidy(source: str, inputs: Any, labels: Any) -> Labelled:
    inputs, labels = as_numpy(inputs), class_labels(source, as_numpy(labels))
    if inputs.dtype.kind not in "biuf" or inputs.ndim == 0 or 0 in inputs.shape[1:]:
        raise UsageError(
            f"The inputs of {source} are {inputs.dtype} of shape {inputs.shape}. "
            "Give an array of numbers with one sample a row."
        )
    if len(inputs) != len(labels):
        raise UsageError(
            f"{source} has {len(inputs)} samples and {len(labels)} labels. "
            "Put the samples on the first axis, with one label each."
        )
    if inputs.dtype.kind == "f" and not np.isfinite(inputs).all():
        row = np.argwhere(~np.isfinite(inputs))[0][0]
        raise UsageError(f"Sample {row} of {source} holds NaN or infinity. Fill it in or drop it.")
    return inputs, labels
