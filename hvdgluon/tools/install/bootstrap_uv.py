"""Runs uv with this script's arguments, first fetching it from the package index if need be.

The Makefile runs this on whatever `python3` the machine has, before anything is installed, so
it uses the standard library alone and stays valid on Python 3.7.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

UV_HOME = Path("build/uv")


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
    if subprocess.run([sys.executable, "-m", "pip", *install, "uv"], env=env).returncode != 0:
        raise SystemExit(
            f"Could not fetch uv with the pip of {sys.executable}. Install pip (`sudo apt install "
            "python3-pip`) and check the network, or put uv on PATH. Then run make again."
        )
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
