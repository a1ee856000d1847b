"""Compiles the kernel once, into the user's cache. It takes about a second."""

import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from hvdgluon.cache import cache_dir
from hvdgluon.errors import HvdgluonError

_SOURCE = Path(__file__).with_name("kernel.c")
_FLAGS = ("-x", "c", "-O3", "-ffp-contract=off", "-fno-math-errno", "-shared", "-fPIC")


def load_kernel() -> ctypes.CDLL:
    digest = hashlib.sha256(_SOURCE.read_bytes() + " ".join(_FLAGS).encode()).hexdigest()[:16]
    library = cache_dir() / f"kernel-{digest}.so"
    try:
        if not library.exists():
            _compile(library)
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise HvdgluonError(
            f"The fused update could not be built or loaded: {error}. Set HVDGLUON_CACHE to a "
            "folder that you can write to and run programs from."
        ) from None


def _compile(library: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    if not shutil.which(compiler[0]):
        raise HvdgluonError(f"The fused update needs {compiler[0]} once. Install it on every host.")
    library.parent.mkdir(parents=True, exist_ok=True)
    # Several ranks may compile at once, so each builds apart and renames.
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        built = Path(folder, library.name)
        command = [*compiler, *_FLAGS, str(_SOURCE), "-o", str(built)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise HvdgluonError(f"The fused update did not compile with g++:\n{result.stderr}")
        built.replace(library)
