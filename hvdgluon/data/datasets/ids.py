"""Telling ids, which index a table and must stay as they are, from integer pixels and features."""

import numpy as np

from hvdgluon.errors import UsageError

EXACT_IN_FLOAT32 = 2**24
_MOST_TABLE_ROWS = 10**9
_FEWEST_PIXELS = 64
_UNLIKE_COLUMNS = 100
_ROWS_TO_INSPECT = 2000


def look_like_ids(source: str, inputs: np.ndarray) -> bool:
    """Doubt goes to ids: scaling destroys them, while unscaled features only train slower."""
    if inputs.dtype.kind not in "iu" or inputs.itemsize == 1 or inputs.ndim > 2 or not inputs.size:
        return False
    rows = inputs.reshape(len(inputs), -1)
    lowest, highest = int(rows.min()), int(rows.max())
    if lowest < -1 or highest >= _MOST_TABLE_ROWS:  # -1 is a usual padding
        return False
    if (highest == 255 and rows.shape[1] >= _FEWEST_PIXELS) or _columns_differ(rows):
        return False
    if highest > EXACT_IN_FLOAT32:
        raise UsageError(
            f"{source} has integers up to {highest:,}, which may be ids or features. Save features "
            "as floats. Name an array of ids `ids` in a .npz file, or return them as a data set."
        )
    return lowest <= max(255, highest // 2)  # ids count from near zero, unlike years


def sample_type(largest_id: int) -> type:
    """Models expect float32. Larger ids stay integers, which `Embedding` also takes."""
    return np.float32 if largest_id <= EXACT_IN_FLOAT32 else np.int64


def _columns_differ(rows: np.ndarray) -> bool:
    """As age and income do. A column that is mostly one value may be padding, so it is left out."""
    rows = rows[:: max(1, len(rows) // _ROWS_TO_INSPECT)]
    varied = (rows == np.median(rows, axis=0)).mean(axis=0) <= 0.5
    peaks = rows.max(axis=0)[varied].tolist()
    return bool(peaks) and max(peaks) > _UNLIKE_COLUMNS * min(peaks)
