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
    """Load a classification data set. Every rank gets the same samples in the same order."""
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
