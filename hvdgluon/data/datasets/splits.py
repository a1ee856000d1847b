"""The form that every data source ends in: training and held-out samples, classes 0 to k-1."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hvdgluon.errors import UsageError

HELD_OUT_SHARE = 0.2
_NAMES_SHOWN = 3

# Inputs and their labels. The inputs are an array, or anything indexed like one.
Labelled = tuple[Any, np.ndarray]


@dataclass(frozen=True)
class Scaling:
    """Centres and scales each channel of an image, or each feature of a flat sample."""

    mean: np.ndarray
    spread: np.ndarray

    @classmethod
    def measure(cls, inputs: Any, rows: np.ndarray) -> "Scaling":
        values_to_read = 2_000_000
        stride = max(1, len(rows) * inputs[rows[0]].size // values_to_read)
        seen = np.stack([inputs[row] for row in rows[::stride]])
        exact = _exact_type(seen)
        seen = seen.astype(np.promote_types(exact, np.float64))
        axes = (0, *range(2, seen.ndim))
        # The floor keeps a feature that is nearly always blank from becoming huge.
        spread = np.maximum(seen.std(axes, keepdims=True), np.ptp(seen, axes, keepdims=True) / 10)
        spread[spread == 0] = 1
        mean = seen.mean(axes, keepdims=True)
        return cls(mean[0].astype(exact), spread[0].astype(exact))

    def __call__(self, sample: np.ndarray) -> np.ndarray:
        return (sample.astype(self.mean.dtype, copy=False) - self.mean) / self.spread


def _exact_type(values: np.ndarray) -> np.dtype:
    """The smallest float that holds the values. In float32, timestamps a minute apart are equal."""
    if values.dtype.kind in "iu" and max(int(values.max()), -int(values.min())) > 2**53:
        return np.dtype(np.longdouble)
    return np.promote_types(values.dtype, np.float32)


@dataclass(frozen=True)
class Samples:
    """A data set for any Gluon loader.

    Samples are NumPy values, which a loader stacks once a batch. NDArray samples would cost an
    engine call each.
    """

    inputs: Any
    labels: np.ndarray
    rows: np.ndarray
    scaling: Scaling | None
    dtype: type = np.float32

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.int32]:
        row = int(self.rows[index])
        sample = np.asarray(self.inputs[row])
        if self.scaling:
            sample = self.scaling(sample)
        return sample.astype(self.dtype, copy=False), self.labels[row]


@dataclass(frozen=True)
class Origin:
    """What the splits are called in the user's files, and what else is there."""

    train: str | None = None
    test: str | None = None
    unused: Sequence[str] = ()
    """Folders or arrays that were not read."""
    files: Sequence[str] = ()
    """Files that were passed over."""


@dataclass(frozen=True)
class Data:
    train: Samples
    test: Samples
    class_names: Sequence[str]
    origin: Origin = Origin()
    holds_ids: bool = False

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @property
    def shape(self) -> tuple[int, ...]:
        """One sample's shape: (channels, height, width), or (features,)."""
        return self.train[0][0].shape

    def summary(self) -> str:
        """One line that says what was read, and what was not."""
        origin, train, test = self.origin, len(self.train), len(self.test)
        train_from, test_from = (
            f" from {name!r}" if name else "" for name in (origin.train, origin.test)
        )
        if self.test.labels is self.train.labels:
            test_from = " (a fifth of each class)"
        values = "ids, not scaled" if self.holds_ids else "not scaled"
        line = (
            f"Read {train + test:,} samples of shape {self.shape} in {self.classes:,} classes "
            f"({_first_few(self.class_names)}): {train:,} for training{train_from}, {test:,} held "
            f"out{test_from}. Inputs are {'standardised' if self.train.scaling else values}."
        )
        if origin.unused:
            line += f" Did not use {_first_few(origin.unused)}."
        if count := len(origin.files):
            line += f" Passed over {count:,} file{'s' * (count > 1)} ({_first_few(origin.files)})."
        return line


def _first_few(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + ", ..." * (len(names) > _NAMES_SHOWN)


def make_data(
    source: str,
    train: Labelled,
    test: Labelled | None,
    *,
    scale: bool = True,
    dtype: type = np.float32,
) -> Data:
    """Number the classes, hold out a test split if none is given, and scale the inputs."""
    inputs, labels = train
    names, numbers = np.unique(labels, return_inverse=True)
    numbers = numbers.astype(np.int32)
    if len(names) < 2:
        raise UsageError(f"{source} has {len(names)} class(es) to train on. It needs at least two.")
    if test is None:
        train_rows, test_rows = _hold_out(source, numbers)
        test_inputs, test_numbers = inputs, numbers
    else:
        test_inputs, test_labels = test
        _check_test_split(source, train, test, names)
        train_rows, test_rows = np.arange(len(labels)), np.arange(len(test_labels))
        test_numbers = np.searchsorted(names, test_labels).astype(np.int32)
    scaling = Scaling.measure(inputs, train_rows) if scale else None
    return Data(
        Samples(inputs, numbers, train_rows, scaling, dtype),
        Samples(test_inputs, test_numbers, test_rows, scaling, dtype),
        [str(name) for name in names],
    )


def _hold_out(source: str, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A share of every class, the same on every rank and in every run."""
    shuffled = np.random.RandomState(0).permutation(len(numbers))
    by_class = shuffled[np.argsort(numbers[shuffled], kind="stable")]
    held_out = np.zeros(len(numbers), dtype=bool)
    for rows in np.split(by_class, np.cumsum(np.bincount(numbers))[:-1]):
        if len(rows) > 1:
            held_out[rows[: max(1, round(len(rows) * HELD_OUT_SHARE))]] = True
    if not held_out.any():
        raise UsageError(
            f"{source} has one sample in each class, so none can be held out. Add samples."
        )
    return np.flatnonzero(~held_out), np.flatnonzero(held_out)


def _check_test_split(source: str, train: Labelled, test: Labelled, names: np.ndarray) -> None:
    if len(test[1]) == 0:
        raise UsageError(f"The test split of {source} is empty. Fill it, or remove it.")
    if train[0][0].shape != test[0][0].shape:
        raise UsageError(
            f"{source} has training samples of shape {train[0][0].shape} and test samples of "
            f"shape {test[0][0].shape}. Give both the same shape."
        )
    unseen = sorted(set(test[1].tolist()) - set(names.tolist()))
    if unseen:
        raise UsageError(
            f"The test split of {source} has classes that the training split lacks: "
            f"{unseen[:5]}. Label both splits alike."
        )
