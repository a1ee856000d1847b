"""What some tests need of the machine. They skip without it, except in CI."""

import os
import shutil
import subprocess

import pytest

from hvdgluon.launch.lab import network


def missing(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def need_lab():
    try:
        network.check_available()
    except ValueError as error:
        missing(str(error))


def small_tmpfs(folder, kib=256):
    """A command prefix under which `folder` holds only so much."""
    mount = f'mount -t tmpfs -o size={kib}k small "$0" && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", mount, str(folder)]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], check=False).returncode:
        missing("Mounting a small file system needs root.")
    return prefix
