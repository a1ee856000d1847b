"""The operator of `custom_op.cc`, for Python operators that sum over the ranks."""

import ctypes
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import mxnet as mx
from mxnet.base import _LIB, check_call

from hvdgluon.tensors import kernel
from hvdgluon.tensors.batch_norm import MEETING
from hvdgluon.tensors.kernel_build import build_custom_op, load

NAME = "_hvdgluon_Custom"
BATCH_NORM = "hvdgluon_sync_batch_norm"
"""The op_type that has a compiled version."""


@functools.cache
def register() -> None:
    """It is compiled at the first use on a host where `hvdgluon setup` has not run."""
    library = load(build_custom_op())
    mx.nd.waitall()  # the engine's threads read MXNet's tables of operators without a lock
    compiled = BATCH_NORM if kernel.library() else ""
    library.register_operator(NAME.encode(), compiled.encode(), ctypes.byref(MEETING))


def call(operators: ModuleType, data: Any, /, *others: Any, **attributes: Any) -> Any:
    """Like `operators.Custom`, for `mx.nd` or `mx.sym`."""
    amp = sys.modules.get("mxnet.contrib.amp.amp")
    if amp and amp._amp_initialized:  # AMP does this for Custom
        data = operators.amp_cast(data, dtype="float32")
    return _function(operators)(data, *others, **attributes)


@functools.cache
def _function(operators: ModuleType) -> Callable[..., Any]:
    register()
    handle = ctypes.c_void_p()
    check_call(_LIB.NNGetOpHandle(NAME.encode(), ctypes.byref(handle)))
    if operators is mx.sym:
        return mx.sym.register._make_symbol_function(handle, NAME, NAME)
    return mx.nd.register._make_ndarray_function(handle, NAME, NAME)
