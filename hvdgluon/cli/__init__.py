"""The `hvdgluon` command: one file a subcommand. Starting it does not import MXNet."""

import sys


def main() -> None:
    _start("hvdgluon")


def launch_main() -> None:
    """The top-level `launch.py`."""
    _start("launch.py")


def _start(name: str) -> None:
    try:
        from hvdgluon.cli.application import execute  # here, so that an early Ctrl-C is caught

        execute(name)
    except KeyboardInterrupt:
        sys.exit(130)
