"""Builds the Horovod wheel from its source."""

import os
import re
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from hvdgluon.cores import usable_cores
from hvdgluon.storage.atomic import replacing
from hvdgluon.tools.install import recipe
from hvdgluon.tools.install.commands import (
    INDEX_CURE,
    Report,
    SetupError,
    cxx_compiler,
    run_logged,
    run_pip,
)
from hvdgluon.tools.install.nccl import Toolkit

MAX_COMPILERS = 8  # Each takes up to a gigabyte.
MAKE_PERCENTAGE = re.compile(r"\[ *(\d+)%\]")


def check_build_tools() -> None:
    missing = [program for program in (cxx_compiler(), "make") if not shutil.which(program)]
    if missing:
        raise SetupError(
            f"Building Horovod needs {' and '.join(missing)}, which is not on PATH. "
            "On Debian or Ubuntu run `sudo apt install g++ make`, on Fedora "
            "`sudo dnf install gcc-c++ make`. CXX chooses another compiler."
        )


def cached_wheel(folder: Path) -> Path | None:
    return next(folder.glob("horovod-*.whl"), None)


def build_wheel(folder: Path, log: Path, report: Report, toolkit: Toolkit | None = None) -> Path:
    """Leaves the wheel in `folder`, whole or not at all. With a toolkit, it has NCCL."""
    with tempfile.TemporaryDirectory(prefix="hvdgluon-build-") as scratch:
        work = Path(scratch)
        report("Fetching CMake and setuptools", None)
        env = _install_build_tools(work / "tools", log)
        report(f"Fetching the source of Horovod {recipe.VERSION}", None)
        source = _fetch_source(work, env, log)
        for patch in recipe.PATCHES:
            patch.apply(source)
        if toolkit:
            env |= toolkit.build_settings(work)
            # Horovod asks the nvcc on PATH which GPUs to compile for.
            env["PATH"] = os.pathsep.join([str(toolkit.nvcc.parent), env["PATH"]])
        built = _compile(source, env, log, report)
        with replacing(folder / built.name) as temporary:
            shutil.copyfile(built, temporary)
        return folder / built.name


def _install_build_tools(tools: Path, log: Path) -> dict[str, str]:
    """Keeps the tools out of the user's environment. Returns the variables that select them."""
    run_pip(
        ["install", "--no-user", "--only-binary=:all:", "--target", tools, *recipe.BUILD_TOOLS],
        log=log,
        failure=f"Could not fetch the tools that build Horovod. {INDEX_CURE}",
    )
    return {
        "HOROVOD_CMAKE": str(tools / "cmake/data/bin/cmake"),
        "PYTHONPATH": _prepended("PYTHONPATH", tools),
        "PATH": _prepended("PATH", Path(sys.executable).parent),
    }


def _prepended(variable: str, folder: Path) -> str:
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def _fetch_source(work: Path, env: dict[str, str], log: Path) -> Path:
    wanted = work / "source.txt"
    wanted.write_text(f"horovod=={recipe.VERSION} --hash=sha256:{recipe.SOURCE_SHA256}\n")
    source_only = ["--no-deps", "--no-binary=horovod", "--no-build-isolation"]
    run_pip(
        ["download", *source_only, "--dest", work, "--requirement", wanted],
        log=log,
        failure=f"Could not fetch the source of Horovod {recipe.VERSION}. {INDEX_CURE}",
        env=env,
    )
    name = f"horovod-{recipe.VERSION}"
    with tarfile.open(work / f"{name}.tar.gz") as archive:
        # Early 3.10 and 3.11 releases have no filters; pip has checked the archive's hash.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(work)
    return work / name


def _compile(source: Path, env: dict[str, str], log: Path, report: Report) -> Path:
    stage = "Compiling Horovod (a few minutes, once)"
    report(stage, 0)

    def follow(line: str) -> None:
        if match := MAKE_PERCENTAGE.match(line):
            report(stage, int(match[1]))

    compilers = min(usable_cores(), MAX_COMPILERS)
    run_logged(
        [sys.executable, "-c", "from setuptools import build_meta; build_meta.build_wheel('dist')"],
        log=log,
        failure="Horovod did not compile. Search the log for its first `error`.",
        cwd=source,
        env={
            # What the user has exported for another build must not change this one.
            **{name: None for name in os.environ if name.startswith(("HOROVOD_", "CCL_"))},
            **env,
            **recipe.BUILD_SETTINGS,
            # CMake would take `c++`, which need not be the compiler that was checked.
            "CXX": os.environ.get("CXX") or cxx_compiler(),
            "CXXFLAGS": f"{recipe.COMPILER_FLAGS} {os.environ.get('CXXFLAGS', '')}",
            # Replaces what an outer `make setup` passes down, which would mean one compiler.
            "MAKEFLAGS": f"-j{compilers}",
        },
        on_line=follow,
    )
    return next((source / "dist").glob("horovod-*.whl"))
