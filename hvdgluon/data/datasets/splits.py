"""The form that every data source ends in: training and held-out samples, classes 0 to k-1."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hvdgluon.errors import UsageError

HELD_OUT_SHARE = 0.2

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
        seen = np.stack([inputs[row] for row in rows[::stride]]).astype(np.float64)
        axes = (0, *range(2, seen.ndim))
        # The floor keeps a feature that is nearly always blank from becoming huge.
        spread = np.maximum(seen.std(axes, keepdims=True), np.ptp(seen, axes, keepdims=True) / 10)
        spread[spread == 0] = 1
        mean = seen.mean(axes, keepdims=True)
        return cls(mean[0].astype(np.float32), spread[0].astype(np.float32))

    def __call__(self, sample: np.ndarray) -> np.ndarray:
        return (sample - self.mean) / self.spread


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

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.int32]:
        row = int(self.rows[index])
        sample = np.asarray(self.inputs[row], dtype=np.float32)
        return (self.scaling(sample) if self.scaling else sample), self.labels[row]


@dataclass(frozen=True)
class Data:
    train: Samples
    test: Samples
    class_names: Sequence[str]

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @property
    def shape(self) -> tuple[int, ...]:
        """One sample's shape: (channels, height, width), or (features,)."""
        return self.train[0][0].shape


def make_data(source: str, train: Labelled, test: Labelled | None, *, scale: bool = True) -> Data:
    """Number the classes, hold out a test split if none is given, and scale the inputs."""
    inputs, labels = train
    names, numbers = np.unique(labels, return_inverse=True)
    if len(names) < 2:
        raise UsageError(f"{source} has {len(names)} class(es) to train on. It needs at least two.")
    if test is None:
        train_rows, test_rows = _hold_out(source, numbers)
        test_inputs, test_numbers = inputs, numbers
    else:
        test_inputs, test_labels = test
        _check_test_split(source, train, test, names)
        train_rows, test_rows = np.arange(len(labels)), np.arange(len(test_labels))
        test_numbers = np.searchsorted(names, test_labels)
    scaling = Scaling.measure(inputs, train_rows) if scale else None
    return Data(
        Samples(inputs, numbers.astype(np.int32), train_rows, scaling),
        Samples(test_inputs, test_numbers.astype(np.int32), test_rows, scaling),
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
