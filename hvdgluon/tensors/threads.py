"""Limiting MXNet's threads once it is loaded, when OMP_NUM_THREADS has already been read."""

import ctypes
import os
from contextlib import suppress

from mxnet.base import _LIB


def limit_threads(count: int) -> None:
    """The user's own variables win. oneDNN follows only if no operator has run yet."""
    if os.environ.get("OMP_NUM_THREADS"):
        return
    os.environ.setdefault("MXNET_OMP_MAX_THREADS", str(count))
    with suppress(AttributeError):  # another build of MXNet need not export these
        # MXSetNumOMPThreads does not reach the engine's threads. Only the constructor of
        # mxnet::engine::OpenMP, which holds four plain values, reads the variable above.
        settings = _LIB["_ZN5mxnet6engine6OpenMP3GetEv"]
        settings.restype = ctypes.c_void_p
        _LIB["_ZN5mxnet6engine6OpenMPC1Ev"](ctypes.c_void_p(settings()))
    if not os.environ.get("OPENBLAS_NUM_THREADS"):
        with suppress(AttributeError):
            _LIB.openblas_set_num_threads(count)
