"""Compiles the kernel once, into the user's cache. It takes about a second."""

import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
from pathlib import Path

from hvdgluon.errors import HvdgluonError
from hvdgluon.storage.atomic import replacing
from hvdgluon.storage.cache import cache_dir

_SOURCE = Path(__file__).with_name("kernel.c")
_FLAGS = ("-x", "c", "-O3", "-ffp-contract=off", "-fno-math-errno", "-shared", "-fPIC")


def load_kernel() -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    flags = " ".join([*compiler[1:], *_FLAGS])
    digest = hashlib.sha256(_SOURCE.read_bytes() + flags.encode()).hexdigest()[:16]
    library = cache_dir() / f"kernel-{digest}.so"
    try:
        if not library.exists():
            _compile(compiler, library)
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise HvdgluonError(
            f"The fused update could not be built or loaded: {error}. Set HVDGLUON_CACHE to a "
            "folder that you can write to and run programs from."
        ) from None


def _compile(compiler: list[str], library: Path) -> None:
    if not shutil.which(compiler[0]):
        raise HvdgluonError(f"The fused update needs {compiler[0]} once. Install it on every host.")
    library.parent.mkdir(parents=True, exist_ok=True)
    with replacing(library) as built:  # several ranks may compile at once
        command = [*compiler, *_FLAGS, str(_SOURCE), "-o", str(built)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise HvdgluonError(f"The fused update did not compile with g++:\n{result.stderr}")
