"""Compiles C and C++ sources once, into the user's cache."""

import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from hvdgluon.errors import HvdgluonError
from hvdgluon.storage.atomic import replacing
from hvdgluon.storage.cache import cache_dir

_KERNEL_FLAGS = ("-x", "c", "-O3", "-ffp-contract=off", "-fno-math-errno")
_CUSTOM_OP_FLAGS = (
    "-std=c++17",
    "-O1",
    "-w",  # the warnings are about MXNet's headers
    "-Wfatal-errors",
    "-fno-access-control",  # an NDArray's layout is private
    "-Wl,-Bsymbolic",  # the same code runs whether or not Horovod has made MXNet's names global
    "-Wl,--no-undefined",  # so that an MXNet of another build fails here, and not in training
    "-D_GLIBCXX_USE_CXX11_ABI=0",
    "-DMXNET_USE_MKLDNN=1",
    "-DMSHADOW_STAND_ALONE=1",
    "-DMSHADOW_USE_F16C=0",
)


def load_kernel() -> ctypes.CDLL:
    return load(build(Path(__file__).with_name("kernel.c"), _KERNEL_FLAGS))


def build_batch_norm() -> Path:
    return build(Path(__file__).with_name("batch_norm.c"), (*_KERNEL_FLAGS, "-fopenmp"), ["-lm"])


def build_custom_op() -> Path:
    """It can be loaded once MXNet is."""
    if (spec := find_spec("mxnet")) is None or spec.origin is None:
        raise HvdgluonError("MXNet is not installed.")
    mxnet = Path(spec.origin).parent
    folders = (f"-I{mxnet}/include", f"-I{mxnet}/include/mkldnn", f"-L{mxnet}")
    source = Path(__file__).with_name("custom_op.cc")
    return build(source, (*_CUSTOM_OP_FLAGS, *folders), ["-lmxnet", str(build_batch_norm())])


def load(library: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise _cache_error(error) from None


def build(source: Path, flags: Sequence[str], links: Sequence[str] = ()) -> Path:
    """A shared library. The source may include the headers beside it."""
    text = b"".join(path.read_bytes() for path in (source, *sorted(source.parent.glob("*.h"))))
    compiler, *own_flags = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    flags = [*own_flags, *flags, "-shared", "-fPIC"]
    digest = hashlib.sha256(text + os.fsencode(" ".join([*flags, *links]))).hexdigest()[:16]
    library = cache_dir() / f"{source.stem}-{digest}.so"
    try:
        if not library.exists():
            _compile([compiler, *flags, str(source), *links], source.name, library)
    except OSError as error:
        raise _cache_error(error) from None
    return library


def _compile(command: list[str], name: str, library: Path) -> None:
    if not shutil.which(command[0]):
        raise HvdgluonError(f"Compiling {name} needs {command[0]} once. Install it on every host.")
    library.parent.mkdir(parents=True, exist_ok=True)
    with replacing(library) as built:  # several ranks may compile at once
        result = subprocess.run([*command, "-o", built], capture_output=True, text=True)
        if result.returncode:
            raise HvdgluonError(f"{name} did not compile with {command[0]}:\n{result.stderr}")


def _cache_error(error: OSError) -> HvdgluonError:
    return HvdgluonError(
        f"Compiled code could not be stored or loaded: {error}. Set HVDGLUON_CACHE to a folder "
        "that you can write to and run programs from."
    )
