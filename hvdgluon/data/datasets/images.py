"""Encoded images of any size, colour mode and depth, decoded to one shape and one scale."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageOps

from hvdgluon.data.datasets import pixels
from hvdgluon.data.datasets.pixels import EIGHT_BITS, FLOAT, Encoded, opened
from hvdgluon.data.datasets.splits import Data, Labelled, make_data
from hvdgluon.errors import UsageError

LONGEST_SIDE = 224
IN_MEMORY_BYTES = 256 << 20
_INSPECTED_FOR_SHAPE = 500
_INSPECTED_FOR_DEPTH = 2000
_INSPECTED_FOR_RANGE = 100
_USUAL_WHITES = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16, 24, 31, 32))

LabelledImages = tuple[Sequence[Encoded], np.ndarray]


@dataclass(frozen=True)
class DecodedImages:
    """Black is 0 and white is 255, at any depth."""

    images: Sequence[Encoded]
    shape: tuple[int, int, int]
    whites: dict[str, float]
    """The value of white at each depth of more than 8 bits that was found."""

    @property
    def dtype(self) -> np.dtype:
        if not self.whites:
            return np.dtype(np.uint8)
        return np.dtype(np.float64 if pixels.THIRTY_TWO_BITS in self.whites else np.float32)

    def __getitem__(self, index: int) -> np.ndarray:
        encoded = self.images[index]
        with opened(encoded) as image:
            depth = pixels.depth_of(image)
            if depth == EIGHT_BITS:
                return pixels.fit_shallow(image, self.shape).astype(self.dtype, copy=False)
            planes, opacity = pixels.read_deep(encoded, image)
        white = self.whites.get(depth, 1 if depth == FLOAT else 65535)
        if opacity is not None:
            planes = planes * opacity + white * (1 - opacity)
        values = pixels.fit_deep(planes, self.shape) * (255 / white)
        return (values if self.whites else values.clip(0, 255).round()).astype(self.dtype)


def data_from_images(source: Path, train: LabelledImages, test: LabelledImages | None) -> Data:
    shape = _common_shape(train[0])
    whites = _whites(source, [split[0] for split in (train, test) if split])

    def decode(images: Sequence[Encoded], labels: np.ndarray) -> Labelled:
        decoded = DecodedImages(images, shape, whites)
        if 0 < len(images) * np.prod(shape) * decoded.dtype.itemsize <= IN_MEMORY_BYTES:
            return np.stack([decoded[index] for index in range(len(images))]), labels
        return decoded, labels

    return make_data(str(source), decode(*train), test and decode(*test))


def _some(images: Sequence[Encoded], count: int) -> Sequence[Encoded]:
    return images[:: max(1, len(images) // count)]


def _common_shape(images: Sequence[Encoded]) -> tuple[int, int, int]:
    sizes, grey = [], True
    for encoded in _some(images, _INSPECTED_FOR_SHAPE):
        with opened(encoded) as image:
            grey = grey and pixels.is_grey(image)
            # Turning an image decodes it. A large one is cropped square, so it need not be turned.
            upright: Any = (
                image if max(image.size) > LONGEST_SIDE else ImageOps.exif_transpose(image)
            )
            sizes.append(upright.size)
    width, height = sizes[0]
    if len(set(sizes)) > 1 or max(width, height) > LONGEST_SIDE:
        width = height = min(LONGEST_SIDE, statistics.median_low(map(min, sizes)))
    return (1 if grey else 3), height, width


def _whites(source: Path, splits: list[Sequence[Encoded]]) -> dict[str, float]:
    """One value for all the images of a depth, so that a dark image stays darker than a light one.

    It matters only where depths are mixed. Otherwise standardising undoes any choice.
    """
    by_depth = defaultdict(list)
    for images in splits:
        for encoded in _some(images, _INSPECTED_FOR_DEPTH):
            with opened(encoded) as image:
                by_depth[pixels.depth_of(image)].append(encoded)
    whites: dict[str, float] = {}
    for depth, images in by_depth.items():
        if depth == EIGHT_BITS:
            continue
        ranges = np.array([_range(encoded) for encoded in _some(images, _INSPECTED_FOR_RANGE)])
        lowest, peak = ranges.min(), np.abs(ranges).max()
        if depth == FLOAT and peak < 2:  # filters overshoot 1 a little
            whites[depth] = 1
        else:
            whites[depth] = next((white for white in _USUAL_WHITES if peak <= white), float(peak))
        if len(by_depth) > 1 and lowest < -peak / 10:
            raise UsageError(
                f"{source} mixes {' and '.join(by_depth)} images, and the {depth} ones, such as "
                f"{images[0]}, go down to {lowest:g}, so they have no common black. "
                "Save them all at one depth."
            )
    return whites


def _range(encoded: Encoded) -> tuple[float, float]:
    with opened(encoded) as image:
        planes, _ = pixels.read_deep(encoded, image)
    return planes.min(), planes.max()
