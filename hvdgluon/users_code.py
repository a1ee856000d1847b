"""Telling the user's own code from that of the libraries."""

import inspect
import linecache
import os
import re
import sys
import sysconfig
from types import FrameType

_LIBRARIES = {"gluoncv", "gluonnlp", "horovod", "hvdgluon", "kvstore", "mxnet", "numpy"}


def is_users(frame: FrameType) -> bool:
    """Whether the frame runs the user's own code, and not a library's."""
    spec = frame.f_globals.get("__spec__")  # unlike __name__, it tells which module is __main__
    package = spec.name.partition(".")[0] if spec else None
    return package not in _LIBRARIES and package not in sys.stdlib_module_names


def users_frame() -> FrameType | None:
    """The innermost one that is running."""
    frame = inspect.currentframe()
    while frame and not is_users(frame):
        frame = frame.f_back
    return frame


def users_files() -> list[str]:
    """Of the modules that are loaded, those that are not installed."""
    installed = (*sysconfig.get_paths().values(), sys.base_prefix + os.sep + "lib")
    frame = users_frame()
    found = {frame.f_code.co_filename} if frame else set()
    for name, module in list(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__") or ""
        ours = name.partition(".")[0] in ("hvdgluon", "kvstore")
        if path.endswith(".py") and not ours and not path.startswith(installed):
            found.add(path)
    return sorted(found)


def is_mentioned(pattern: str) -> bool:
    """Whether any of the user's loaded modules has a match."""
    return any(re.search(pattern, "".join(linecache.getlines(path))) for path in users_files())
