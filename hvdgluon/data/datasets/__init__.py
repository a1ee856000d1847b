"""What `--data` means: a data set's name, a path, or `module:function`."""

import difflib
from pathlib import Path

from hvdgluon.data.datasets.custom import load_custom
from hvdgluon.data.datasets.folder import load_image_folder
from hvdgluon.data.datasets.npz import load_npz
from hvdgluon.data.datasets.public import PUBLIC_DATA
from hvdgluon.data.datasets.ratings import generate_ratings
from hvdgluon.data.datasets.recordio import find_training_records, load_recordio
from hvdgluon.data.datasets.splits import Data
from hvdgluon.data.datasets.user_code import names_a_function
from hvdgluon.errors import UsageError

__all__ = ["Data", "load_data"]

_NAMED = {**PUBLIC_DATA, "ratings": generate_ratings}
_FORMS = "a .npz file, a .rec file, a folder of class folders, or module:function"


def load_data(source: str) -> Data:
    """Load a classification data set. Every rank gets the same samples in the same order.

    `source` is a data set's name, or one of these:

    - An `.npz` file with arrays `x` and `y`, or `x_train`, `y_train`, `x_test` and `y_test`.
      Spellings such as `images`, `labels` and `trainX` work too. Inputs are flat, NHW, NHWC or
      NCHW. Labels are whole numbers, names or one-hot rows.
    - A folder of `CLASS/image.png`, `SPLIT/CLASS/image.png` or `CLASS/SPLIT/image.png`. Links are
      followed, and hidden files ignored.
    - A RecordIO file as `im2rec` writes it, or its folder. A `val.rec` beside it is held out.
    - `module:function` or `file.py:function`, which returns `(x, y)`, a data set of pairs, or
      `(train, test)` made of either. It must return the same data on every rank.

    Splits go by names such as `train`, `val`, `dev`, `test` and `holdout`, also inside longer ones.
    Of three, files of arrays hold out the test split, and the others the validation split. Without
    one, a fifth of each class is held out. An ambiguous layout is refused. Classes are numbered in
    the sorted order of their labels.

    Inputs are standardised by the training split. A function's data set keeps its own transforms,
    and only its uint8 images are changed, to channels first and the range 0 to 1.

    Ids for an `Embedding` are not scaled. Arrays named `tokens`, `ids`, `token_ids` or `input_ids`
    hold ids, and `images`, `pixels` and `features` do not. Under another name, integers of 16 bits
    or more are ids unless they look like pixels, years or measurements. `summary()` shows the
    choice. Ids above 2 ** 24 stay int64, and need one of those names.

    Images are turned upright, and transparent pixels become white. Those of mixed sizes, or over
    224 pixels, are scaled and cropped to a square of the median shorter side, at most 224. Deep
    pixels keep their depth, with one white for the whole data set. A damaged image is an error.
    """
    if source in _NAMED:
        return _NAMED[source]()
    path = Path(source).expanduser()
    if source and path.exists():
        try:
            return _load_path(path)
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error}.") from error
    if names_a_function(source):
        return load_custom(source)
    if path.suffix or len(path.parts) > 1:
        raise UsageError(f"There is no file or folder {path.absolute()}. Check the path.")
    close = difflib.get_close_matches(source.lower(), _NAMED, n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    raise UsageError(f"Unknown data set {source!r}.{hint} Use {', '.join(_NAMED)}, {_FORMS}.")


def _load_path(path: Path) -> Data:
    if path.is_dir():
        records = find_training_records(path)
        return load_recordio(records) if records else load_image_folder(path)
    if path.suffix.lower() == ".npz":
        return load_npz(path)
    if path.suffix.lower() == ".rec":
        return load_recordio(path)
    raise UsageError(f"Cannot train on {path}. Give {_FORMS}.")
