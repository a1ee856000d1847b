"""Encoded images of any size and colour mode, decoded to one shape."""

import io
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image, ImageOps

from hvdgluon.data.datasets.splits import Data, Labelled, make_data
from hvdgluon.errors import UsageError

LONGEST_SIDE = 224
IN_MEMORY_BYTES = 256 << 20
_IMAGES_TO_INSPECT = 500
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B")


class Encoded(Protocol):
    """An image file or a record. Its `str` tells the user where it is."""

    def read_bytes(self) -> bytes: ...


LabelledImages = tuple[Sequence[Encoded], np.ndarray]


@dataclass(frozen=True)
class DecodedImages:
    images: Sequence[Encoded]
    shape: tuple[int, int, int]

    def __getitem__(self, index: int) -> np.ndarray:
        channels, height, width = self.shape
        with _opened(self.images[index]) as opened:
            image: Any = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I"):  # Pillow would clip 16-bit values, not scale them
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.mode in ("RGBA", "LA") or "transparency" in image.info:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            image = ImageOps.fit(image.convert("L" if channels == 1 else "RGB"), (width, height))
        return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def data_from_images(source: Path, train: LabelledImages, test: LabelledImages | None) -> Data:
    shape = _common_shape(train[0])

    def decode(images: Sequence[Encoded], labels: np.ndarray) -> Labelled:
        decoded = DecodedImages(images, shape)
        if 0 < len(images) * np.prod(shape) <= IN_MEMORY_BYTES:
            return np.stack([decoded[index] for index in range(len(images))]), labels
        return decoded, labels

    return make_data(str(source), decode(*train), test and decode(*test))


def _common_shape(images: Sequence[Encoded]) -> tuple[int, int, int]:
    sizes, grey = [], True
    for encoded in images[:: max(1, len(images) // _IMAGES_TO_INSPECT)]:
        with _opened(encoded) as image:
            sizes.append(image.size)
            grey = grey and image.mode in _GREY_MODES
    width, height = sizes[0]
    if len(set(sizes)) > 1 or max(width, height) > LONGEST_SIDE:
        width = height = min(LONGEST_SIDE, statistics.median_low(map(min, sizes)))
    return (1 if grey else 3), height, width


@contextmanager
def _opened(encoded: Encoded) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(encoded.read_bytes())) as image:
            yield image
    except Image.UnidentifiedImageError as error:
        raise UsageError(f"{encoded} is not an image. Replace it or remove it.") from error
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(f"Cannot decode {encoded}: {error}. Replace it or remove it.") from error
