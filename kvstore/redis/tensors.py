"""Arrays as a bundle: raw bytes, with their names, types and shapes beside them."""

from collections.abc import Mapping

import numpy as np

from kvstore.redis import bundles
from kvstore.redis.bundles import Bundle, Upload
from kvstore.redis.connection import Connection


def upload(connection: Connection, arrays: Mapping[str, np.ndarray], **notes: int) -> Upload:
    forms = {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
    raw = {name: np.ravel(array).view(np.uint8) for name, array in arrays.items()}
    return bundles.upload(connection, {"arrays": forms, **notes}, raw)


def decode(bundle: Bundle) -> dict[str, np.ndarray]:
    return {
        name: np.frombuffer(b"".join(bundle.items[name]), dtype).reshape(shape)
        for name, (dtype, shape) in bundle.about["arrays"].items()
    }
