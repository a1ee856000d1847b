"""What a Horovod with NCCL needs of this host, found before anything is compiled."""

import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from hvdgluon.cuda import cuda_major
from hvdgluon.tools.install.commands import SetupError, cxx_compiler

VARIABLE = "HOROVOD_GPU_OPERATIONS"
_USUAL_CUDA_HOMES = Path("/usr/local")
_SYSTEM_PREFIXES = (Path("/usr/local"), Path("/usr"))


class _Missing(Exception):
    """One thing that the build lacks, and how to supply it."""


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    nccl_header: Path
    nccl_library: Path

    def build_settings(self, scratch: Path) -> dict[str, str]:
        # CMake looks for libnccl.so, and NVIDIA's wheel has only libnccl.so.2.
        (scratch / "libnccl.so").symlink_to(self.nccl_library)
        settings = {
            VARIABLE: "NCCL",
            "HOROVOD_CUDA_HOME": str(self.nvcc.parent.parent),
            "HOROVOD_NCCL_INCLUDE": str(self.nccl_header.parent),
            "HOROVOD_NCCL_LIB": str(scratch),
            "HOROVOD_NCCL_LINK": "SHARED",  # MXNet has loaded that one already.
        }
        if capabilities := os.environ.get("HOROVOD_BUILD_CUDA_CC_LIST"):
            settings["HOROVOD_BUILD_CUDA_CC_LIST"] = capabilities
        return settings


def is_wanted() -> bool:
    return os.environ.get(VARIABLE, "").strip().upper() == "NCCL"


def find_toolkit(mxnet: str, *, nccl_is_coming: bool = False) -> Toolkit | None:
    """The toolkit for a build beside the distribution `mxnet`, or None if none is asked for.

    With `nccl_is_coming`, NVIDIA's wheel is about to be installed, and only the rest is checked.
    """
    if not is_wanted():
        if value := os.environ.get(VARIABLE, "").strip():
            raise SetupError(
                f"{VARIABLE} is {value!r}, but this Horovod is built without MPI. "
                "Set it to NCCL, or unset it."
            )
        return None
    major = cuda_major(mxnet)
    missing = [] if major else ["a CUDA MXNet: add --cuda, which also brings NCCL"]
    try:
        nvcc = _find_nvcc(major or 11)
    except _Missing as error:
        missing.append(str(error))
    try:
        nccl = None if nccl_is_coming or not major else _find_nccl(major)
    except _Missing as error:
        missing.append(str(error))
    if missing:
        listed = "".join(f"\n- {item}" for item in missing)
        raise SetupError(
            f"{VARIABLE}=NCCL asks for a Horovod with NCCL, which needs:{listed}\n"
            f"Or unset {VARIABLE}. Gradients then leave the GPUs through the host's memory."
        )
    return Toolkit(nvcc, *nccl) if nccl else None


def _find_nvcc(major: int) -> Path:
    if home := os.environ.get("HOROVOD_CUDA_HOME"):
        candidates = [Path(home).expanduser().absolute() / "bin/nvcc"]
    else:
        homes = [*filter(None, [os.environ.get("CUDA_HOME")]), *_USUAL_CUDA_HOMES.glob("cuda*")]
        folders = [*os.get_exec_path(), *(f"{home}/bin" for home in homes)]
        places = [shutil.which("nvcc", path=folder) for folder in folders]
        candidates = [Path(place).absolute() for place in places if place]
    seen = []
    for nvcc in dict.fromkeys(candidates):
        match = re.search(r"release ((\d+)\.\d+)", _run(nvcc, "--version")[1])
        if match and int(match[2]) == major:
            _try_compiling(nvcc)
            return nvcc
        seen.append(f"{nvcc} is CUDA {match[1]}" if match else f"{nvcc} does not run")
    raise _Missing(
        f"the nvcc of a CUDA {major} toolkit, which pip cannot install "
        f"({'; '.join(seen) or 'no nvcc was found'}). Set HOROVOD_CUDA_HOME to the toolkit's folder"
    )


def _try_compiling(nvcc: Path) -> None:
    compiler = cxx_compiler()
    with tempfile.TemporaryDirectory(prefix="hvdgluon-nvcc-") as scratch:
        source = Path(scratch) / "trial.cu"
        source.write_text("#include <cuda_fp16.h>\n__global__ void trial() {}\n")
        works, output = _run(nvcc, "-ccbin", compiler, "-c", source, "-o", f"{source}.o")
    if not works:
        lines = output.strip().splitlines() or ["nothing"]
        reason = next((line for line in lines if "error" in line), lines[-1]).strip()
        raise _Missing(
            f"an nvcc that compiles. With {compiler}, {nvcc} said: {reason}\n"
            "  If it rejects the compiler, choose an older one, as in CXX=g++-11"
        )


def _find_nccl(major: int) -> tuple[Path, Path]:
    """The header and the shared library."""
    home, include, lib = (
        Path(value).expanduser().absolute() if (value := os.environ.get(name)) else None
        for name in ("HOROVOD_NCCL_HOME", "HOROVOD_NCCL_INCLUDE", "HOROVOD_NCCL_LIB")
    )
    wheels = metadata.distributions(name=f"nvidia-nccl-cu{major}")
    usual = [*(Path(str(wheel.locate_file("nvidia/nccl"))) for wheel in wheels), *_SYSTEM_PREFIXES]
    for prefix in [home] if home else [*usual, *_USUAL_CUDA_HOMES.glob("cuda*")]:
        header = (include or prefix / "include") / "nccl.h"
        folders = [lib] if lib else [prefix / x for x in ("lib", "lib64", "lib/x86_64-linux-gnu")]
        for library in (folder / "libnccl.so.2" for folder in folders):
            if header.exists() and library.exists():
                return header, library
    raise _Missing("nccl.h and libnccl.so.2: add --cuda, or set HOROVOD_NCCL_HOME to their prefix")


def _run(nvcc: Path, *arguments: str | Path) -> tuple[bool, str]:
    # As in the build, its own folder comes first: Debian's nvcc takes ptxas from PATH.
    env = {**os.environ, "PATH": os.pathsep.join([str(nvcc.parent), *os.get_exec_path()])}
    try:
        done = subprocess.run(
            [nvcc, *arguments],
            env=env,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=120,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    return done.returncode == 0, done.stdout + done.stderr
