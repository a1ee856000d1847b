"""Where hvdgluon keeps what is slow to make again: the Horovod wheel and data sets."""

import os
from pathlib import Path


def cache_dir() -> Path:
    """The user's cache folder for hvdgluon. It may not exist yet."""
    if chosen := os.environ.get("HVDGLUON_CACHE"):
        return Path(chosen).expanduser().absolute()
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    # The XDG specification says to ignore a relative path.
    return (base if base.is_absolute() else Path.home() / ".cache") / "hvdgluon"
