"""The public data sets that have a name. docs/compare.md credits their authors."""

import gzip
import tarfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from hvdgluon.data.datasets.arrays import data_from_arrays
from hvdgluon.data.datasets.download import fetch
from hvdgluon.data.datasets.splits import Data

# Shipped, because scikit-learn, which also has them, slows every `import mxnet` once installed.
DIGITS = Path(__file__).with_name("digits.npz")
DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")

MNIST_SITES = (
    "https://ossci-datasets.s3.amazonaws.com/mnist",
    "https://storage.googleapis.com/cvdf-datasets/mnist",
)
MNIST_FILES = {
    "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
}
FASHION_MNIST_SITES = (
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
)
FASHION_MNIST_FILES = {
    "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
}
CIFAR10_SITES = ("https://www.cs.toronto.edu/~kriz",)
CIFAR10_MD5 = "c32a1d4ab5d03f1284b67883e8d87530"


def _digits() -> Data:
    with np.load(DIGITS) as digits:
        return data_from_arrays("digits", (digits["images"], digits["labels"]), None)


def _mnist() -> Data:
    files = [fetch("mnist", name, md5, MNIST_SITES) for name, md5 in MNIST_FILES.items()]
    return _from_idx("mnist", files)


def _fashion_mnist() -> Data:
    files = [DEBIAN_FASHION_MNIST / name for name in FASHION_MNIST_FILES]
    if not all(file.is_file() for file in files):
        files = [
            fetch("fashion-mnist", name, md5, FASHION_MNIST_SITES)
            for name, md5 in FASHION_MNIST_FILES.items()
        ]
    return _from_idx("fashion-mnist", files)


def _cifar10() -> Data:
    batches = {}
    with tarfile.open(
        fetch("cifar10", "cifar-10-binary.tar.gz", CIFAR10_MD5, CIFAR10_SITES)
    ) as tar:
        for member in tar:
            if member.name.endswith(".bin") and (file := tar.extractfile(member)):
                rows = np.frombuffer(file.read(), np.uint8).reshape(-1, 1 + 3 * 32 * 32)
                batches[Path(member.name).name] = rows
    test = batches.pop("test_batch.bin")
    train = np.concatenate([batches[name] for name in sorted(batches)])
    splits = [(rows[:, 1:].reshape(-1, 3, 32, 32), rows[:, 0]) for rows in (train, test)]
    return data_from_arrays("cifar10", splits[0], splits[1])


def _from_idx(source: str, files: list[Path]) -> Data:
    train_images, train_labels, test_images, test_labels = map(_read_idx, files)
    return data_from_arrays(source, (train_images, train_labels), (test_images, test_labels))


def _read_idx(path: Path) -> np.ndarray:
    content = gzip.decompress(path.read_bytes())
    dimensions = content[3]
    shape = np.frombuffer(content, ">u4", count=dimensions, offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape)


PUBLIC_DATA: dict[str, Callable[[], Data]] = {
    "digits": _digits,
    "fashion-mnist": _fashion_mnist,
    "mnist": _mnist,
    "cifar10": _cifar10,
}
