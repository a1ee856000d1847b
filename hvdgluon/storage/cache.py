"""Where hvdgluon keeps what is slow to make again: the Horovod wheel and data sets."""

import os
from pathlib import Path

import platformdirs


def cache_dir() -> Path:
    """The user's cache folder for hvdgluon. It may not exist yet."""
    if chosen := os.environ.get("HVDGLUON_CACHE"):
        return Path(chosen).expanduser().absolute()
    return platformdirs.user_cache_path("hvdgluon")
