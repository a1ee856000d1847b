"""What NVIDIA's driver says of this host. It needs neither MXNet nor `nvidia-smi`."""

import ctypes
from dataclasses import dataclass
from typing import Any

from hvdgluon.errors import HvdgluonError

LIBRARY = "libcuda.so.1"
NO_CODE_CURE = (
    "MXNet's wheels run on compute capability 5.0 to 8.9, Maxwell to Ada, and not on H100 or "
    "later. Leave such a GPU out of CUDA_VISIBLE_DEVICES; an empty value means the CPU."
)

_NO_DEVICE = 100
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
# mxnet-cu112 to -cu117 hold machine code for sm_50 to sm_86, and no PTX that a driver could compile
# for a later GPU. Machine code also runs on the later minors of its major, such as 8.9.
_MAJORS_WITH_CODE = range(5, 9)


class DriverError(HvdgluonError, RuntimeError):
    """The driver is installed, but does not answer."""


@dataclass(frozen=True)
class Gpu:
    name: str
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.major}.{self.minor})"

    @property
    def has_mxnet_code(self) -> bool:
        return self.major in _MAJORS_WITH_CODE


def is_installed() -> bool:
    try:
        ctypes.CDLL(LIBRARY)
    except OSError:
        return False
    return True


def visible_gpus() -> list[Gpu]:
    """The GPUs that `CUDA_VISIBLE_DEVICES` leaves, numbered as MXNet numbers them."""
    if not is_installed() or _call("cuInit", 0, allowed=_NO_DEVICE) == _NO_DEVICE:
        return []
    return [_describe(_ask("cuDeviceGet", index)) for index in range(_ask("cuDeviceGetCount"))]


def _describe(device: int) -> Gpu:
    name = ctypes.create_string_buffer(256)
    _call("cuDeviceGetName", name, len(name), device)
    major = _ask("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
    minor = _ask("cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
    return Gpu(name.value.decode(), major, minor)


def _ask(function: str, *arguments: int) -> int:
    answer = ctypes.c_int()
    _call(function, ctypes.byref(answer), *arguments)
    return answer.value


def _call(function: str, *arguments: Any, allowed: int = 0) -> int:
    try:
        status = getattr(ctypes.CDLL(LIBRARY), function)(*arguments)
    except AttributeError as error:
        raise DriverError(f"{LIBRARY} is no working driver: it lacks {function}.") from error
    if status not in (0, allowed):
        raise DriverError(f"The NVIDIA driver answered {function} with CUDA error {status}.")
    return status
