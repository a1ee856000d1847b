"""Starting this process again with the library of `overlay.c` preloaded."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from hvdgluon.errors import UsageError
from hvdgluon.launch.keeper import SCRATCH_VARIABLE, scratch_name
from hvdgluon.storage.cache import cache_dir
from hvdgluon.tensors.kernel_build import build

ROOT_VARIABLE = "HVDGLUON_PRIVATE"
_FLAGS = ("-x", "c", "-O2", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE")


def new_scratch() -> dict[str, str]:
    """For a job's environment. Its keepers make the folder, and delete it however the job ends."""
    return {SCRATCH_VARIABLE: scratch_name()}


def build_overlay() -> Path:
    return build(Path(__file__).with_name("overlay.c"), _FLAGS, ["-ldl", "-lpthread"])


def private_root() -> str | None:
    """The folder that takes this process's writes."""
    return os.environ.get(ROOT_VARIABLE) or None


def enter(name: str) -> None:
    """Returns once the writes go to the folder `name` in the scratch folder. Ranks may share it."""
    root = os.path.join(os.environ[SCRATCH_VARIABLE], name)
    if private_root() == root:
        if "/overlay-" not in Path("/proc/self/maps").read_text():
            raise UsageError(
                "Private writes need a library that this Python has not preloaded. Set "
                "HVDGLUON_CACHE to a folder that you can run programs from, with no space or colon."
            )
        return
    libraries = filter(None, [str(build_overlay()), os.environ.get("LD_PRELOAD")])
    os.makedirs(root, exist_ok=True)
    shared = {"HVDGLUON_SHARED_CACHE": os.path.realpath(cache_dir())}
    start_again({**os.environ, **shared, ROOT_VARIABLE: root, "LD_PRELOAD": ":".join(libraries)})


def without_overlay(env: Mapping[str, str]) -> dict[str, str]:
    """For `start_again`. The library puts itself back into an environment that just lacks it."""
    return {**env, ROOT_VARIABLE: "", "LD_PRELOAD": env.get("LD_PRELOAD", "").partition(":")[2]}


def remove(scratch: str) -> None:
    """Where no keeper will. From inside, the library would only hide the folder's entries."""
    subprocess.run(["rm", "-rf", scratch], env=without_overlay(os.environ), check=False)


def start_again(env: Mapping[str, str]) -> NoReturn:
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], env)
