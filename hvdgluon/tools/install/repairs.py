"""Mends what keeps MXNet and GluonCV from importing on a current Python or a bare server."""

import shutil
from importlib import metadata
from pathlib import Path

from packaging.version import Version

from hvdgluon.tools.install import numpy_aliases
from hvdgluon.tools.install.commands import import_failure, run_pip

HOOK_NAME = "hvdgluon_numpy_aliases"


def numpy_lacks_aliases() -> bool:
    return Version(metadata.version("numpy")) >= Version("1.24")


def install_numpy_hook(site_packages: Path) -> None:
    """A `.pth` file reaches every process, even those that never import hvdgluon."""
    # A copy, because importing the original would load the whole `hvdgluon` package at each start.
    shutil.copyfile(numpy_aliases.__file__, site_packages / f"{HOOK_NAME}.py")
    (site_packages / f"{HOOK_NAME}.pth").write_text(f"import {HOOK_NAME}; {HOOK_NAME}.register()\n")


def opencv_lacks_desktop_libraries() -> bool:
    """GluonCV requires `opencv-python`, which links to libraries that servers often lack."""
    try:
        metadata.version("opencv-python")
    except metadata.PackageNotFoundError:
        return False
    return "cannot open shared object file" in (import_failure("cv2") or "")


def install_headless_opencv(log: Path) -> None:
    headless = f"opencv-python-headless=={metadata.version('opencv-python')}"
    failure = f"Could not replace opencv-python. Install libGL, or run: pip install {headless}"
    # Fetch first, so that a dead network leaves things as they were. The two packages share
    # their files, so removing the old one damages the new one, which is then installed again.
    install = ["install", "--no-deps", "--force-reinstall", headless]
    for arguments in (install, ["uninstall", "--yes", "opencv-python"], install):
        run_pip(arguments, log=log, failure=failure)
