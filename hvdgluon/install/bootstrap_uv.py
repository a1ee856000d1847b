"""Runs uv with this script's arguments, first fetching it from the package index if need be.

The Makefile runs this on whatever `python3` the machine has, before anything is installed, so
it uses the standard library alone and stays valid on Python 3.7.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

UV_HOME = Path("build/uv")
DEBIAN_WHEELS = "usr/share/python-wheels"


def find_pip(scratch: Path) -> list[str]:
    """A command that runs pip. Debian's python3 comes with neither pip nor ensurepip."""
    installed = [sys.executable, "-m", "pip"]
    if subprocess.run([*installed, "--version"], capture_output=True).returncode == 0:
        return installed
    folders = [Path(sysconfig.get_path("stdlib"), "ensurepip/_bundled"), Path("/", DEBIAN_WHEELS)]
    wheels = [wheel for folder in folders for wheel in folder.glob("pip-*.whl")]
    wheels = wheels or unpack_debian_pip(scratch)
    if not wheels:
        raise SystemExit(
            f"Cannot fetch uv, because {sys.executable} has no pip. Install pip "
            "(`sudo apt install python3-pip`) or put uv on PATH, and run make again."
        )
    return [sys.executable, str(wheels[0] / "pip")]  # pip can run from inside its wheel.


def unpack_debian_pip(scratch: Path) -> list[Path]:
    """Downloading and unpacking a package needs no root, and installs nothing."""
    if not shutil.which("apt-get"):
        return []
    subprocess.run(["apt-get", "download", "python3-pip-whl"], cwd=scratch, capture_output=True)
    for package in scratch.glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, scratch])
    return list((scratch / DEBIAN_WHEELS).glob("pip-*.whl"))


def find_uv() -> str:
    fetched = UV_HOME / "bin/uv"
    found = shutil.which("uv") or shutil.which(str(fetched))
    if found:
        return found
    print(f"Fetching uv into {UV_HOME}", file=sys.stderr)
    env = dict(os.environ, PIP_ROOT_USER_ACTION="ignore", PIP_REQUIRE_VIRTUALENV="0", PIP_USER="0")
    if uv_index():
        env.setdefault("PIP_INDEX_URL", uv_index())
    install = ["install", "--quiet", "--upgrade", "--only-binary=:all:", "--target", str(UV_HOME)]
    with tempfile.TemporaryDirectory() as scratch:
        if subprocess.run([*find_pip(Path(scratch)), *install, "uv"], env=env).returncode != 0:
            raise SystemExit("Could not fetch uv. Check the network, or put uv on PATH.")
    return str(fetched)


def uv_index() -> str:
    return os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL") or ""


def pip_index() -> str:
    ask = [sys.executable, "-m", "pip", "config", "get", "global.index-url"]
    return (
        os.environ.get("PIP_INDEX_URL")
        or subprocess.run(ask, capture_output=True, text=True).stdout.strip()
    )


def main() -> None:
    uv = find_uv()
    # uv does not read pip's settings, and behind a mirror those may be the only ones.
    index = "" if uv_index() else pip_index()
    if index:
        os.environ["UV_INDEX_URL"] = index
    os.execv(uv, [uv, *sys.argv[1:]])


if __name__ == "__main__":
    main()
