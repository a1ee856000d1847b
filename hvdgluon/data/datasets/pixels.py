"""One encoded image as upright pixels, at the depth that it was saved with."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
from PIL import Image, ImageFile, ImageOps, TiffImagePlugin

from hvdgluon.errors import UsageError

EIGHT_BITS, SIXTEEN_BITS, THIRTY_TWO_BITS, FLOAT = "8-bit", "16-bit", "32-bit", "float"

_LUMA = (0.299, 0.587, 0.114)  # the weights of Pillow's conversion to grey
_ORIENTATION = 0x0112  # the EXIF tag
_UNSIGNED = (1,)  # a TIFF sample format, which Pillow reads as signed at 32 bits


class Encoded(Protocol):
    """An image file or a record. Its `str` tells the user where it is."""

    def read_bytes(self) -> bytes: ...


@contextmanager
def opened(encoded: Encoded) -> Iterator[Image.Image]:
    # Importing GluonCV sets this, and the missing part of an image would then be black.
    pads, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        with Image.open(io.BytesIO(encoded.read_bytes())) as image:
            yield image
    except Image.UnidentifiedImageError as error:
        raise UsageError(
            f"{encoded} is not an image that Pillow reads. Replace it or remove it."
        ) from error
    except UsageError:
        raise
    except Exception as error:  # each of Pillow's decoders has its own ways to fail
        raise UsageError(f"Cannot decode {encoded}: {error}. Replace it or remove it.") from error
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = pads


def is_grey(image: Image.Image) -> bool:
    return image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I")


def depth_of(image: Any) -> str:
    """Call it before the pixels are loaded."""
    if image.mode in ("F", "I"):
        return FLOAT if image.mode == "F" else THIRTY_TWO_BITS
    if image.mode.startswith("I;16"):
        return SIXTEEN_BITS
    # Pillow gives 16-bit colour the mode of 8-bit colour. Only its decoder's arguments differ.
    arguments = str(image.tile[0][3]) if getattr(image, "tile", None) else ""
    marker = {"PNG": ";16", "TIFF": ";16", "PPM": "65535"}.get(image.format)
    return SIXTEEN_BITS if marker and marker in arguments and image.mode != "CMYK" else EIGHT_BITS


def fit_shallow(image: Image.Image, shape: tuple[int, int, int]) -> np.ndarray:
    """An image of 8 bits or fewer, as `uint8` of this shape."""
    channels, height, width = shape
    upright: Any = ImageOps.exif_transpose(image)
    if upright.mode in ("RGBA", "LA", "PA") or "transparency" in upright.info:
        white = Image.new("RGBA", upright.size, "white")
        upright = Image.alpha_composite(white, upright.convert("RGBA"))
    elif upright.mode == "LAB":  # it converts to nothing else
        upright = upright.convert("RGB")
    fitted = ImageOps.fit(upright.convert("L" if channels == 1 else "RGB"), (width, height))
    return np.asarray(fitted).reshape(height, width, channels).transpose(2, 0, 1)


def read_deep(encoded: Encoded, image: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """The channels of an image of more than 8 bits, and its opacity from 0 to 1 if it has one."""
    if not is_grey(image):
        planes = _read_deep_colour(encoded, image)
        return planes[:3], planes[3] / 65535 if image.mode == "RGBA" and len(planes) > 3 else None
    values = np.asarray(ImageOps.exif_transpose(image))
    if image.mode == "I" and image.format == "TIFF":
        sample_format = image.tag_v2.get(TiffImagePlugin.SAMPLEFORMAT, _UNSIGNED)
        values = values.view(np.uint32) if sample_format == _UNSIGNED else values
    if not np.isfinite(values).all():
        raise UsageError(f"{encoded} holds NaN or infinity. Fill those pixels in, or remove it.")
    return values[None].astype(np.float64), None


def fit_deep(planes: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
    channels, height, width = shape
    if len(planes) > channels:
        planes = np.tensordot(_LUMA, planes, 1)[None]
    if planes.shape[1:] != (height, width):
        offset = planes.min()  # Pillow resizes in float32, where a large offset would hide detail
        images = map(Image.fromarray, (planes - offset).astype(np.float32))
        fitted = [np.asarray(ImageOps.fit(image, (width, height))) for image in images]
        planes = np.stack(fitted).astype(np.float64) + offset
    return np.broadcast_to(planes, shape)


def _read_deep_colour(encoded: Encoded, image: Any) -> np.ndarray:
    """Pillow keeps only the high byte of each value, which leaves 10-bit colour four levels."""
    import cv2  # slow to import, and only these images need it

    values = cv2.imdecode(np.frombuffer(encoded.read_bytes(), np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise OSError("its 16-bit pixels are damaged")
    order = (2, 1, 0, 3)[: values.shape[2]]  # OpenCV puts blue first
    planes = [Image.fromarray(values[..., channel].astype(np.float32)) for channel in order]
    if image.format != "TIFF":  # OpenCV has turned a TIFF upright already
        for plane in planes:
            plane.getexif()[_ORIENTATION] = image.getexif().get(_ORIENTATION, 1)
        planes = [ImageOps.exif_transpose(plane) or plane for plane in planes]
    return np.stack([np.asarray(plane, np.float64) for plane in planes])
