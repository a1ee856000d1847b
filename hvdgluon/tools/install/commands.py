"""Runs the programs of a set-up, with their output in one log."""

import os
import shlex
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from hvdgluon.errors import HvdgluonError

TAIL_LINES = 25
TAIL_WIDTH = 300  # A compiler's command line runs to thousands of characters.
INDEX_CURE = "Check the network and pip's index (`pip config list`, or PIP_INDEX_URL)."

# Called with the current stage and, where it is known, the percentage done.
Report = Callable[[str, int | None], None]


class SetupError(HvdgluonError, RuntimeError):
    """The environment cannot be made ready."""


def run_logged(
    command: Sequence[str | Path],
    *,
    log: Path,
    failure: str,
    env: Mapping[str, str | None] | None = None,
    cwd: Path | None = None,
    on_line: Callable[[str], None] | None = None,
) -> None:
    """Appends the command's output to `log`. If it fails, raises `failure` with the last lines.

    `env` is added to this process's variables, and None removes one.
    """
    variables = {**os.environ, **(env or {})}
    arguments = [str(part) for part in command]
    tail: deque[str] = deque(maxlen=TAIL_LINES)
    with log.open("a", buffering=1, encoding="utf-8") as record:
        record.write(f"$ {shlex.join(arguments)}\n")
        with subprocess.Popen(
            arguments,
            env={name: value for name, value in variables.items() if value is not None},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # So that an interruption can end make's compilers too.
        ) as process:
            try:
                for line in process.stdout or ():
                    record.write(line)
                    tail.append(line.rstrip()[:TAIL_WIDTH])
                    if on_line:
                        on_line(line)
            except BaseException:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise
    if process.returncode != 0:
        last_lines = "\n".join(f"  {line}" for line in tail)
        raise SetupError(f"{failure}\nThe last lines:\n{last_lines}\nThe whole log: {log}")


def run_pip(
    arguments: Sequence[str | Path],
    *,
    log: Path,
    failure: str,
    env: Mapping[str, str] | None = None,
) -> None:
    """Runs this environment's pip, against the index that the user has configured."""
    run_logged(
        [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-input", *arguments],
        log=log,
        failure=failure,
        env={**index_settings(os.environ), **(env or {})},
    )


def index_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """Hands pip the index of someone who has only configured uv."""
    uv_index = environment.get("UV_DEFAULT_INDEX") or environment.get("UV_INDEX_URL")
    if uv_index and not environment.get("PIP_INDEX_URL"):
        return {"PIP_INDEX_URL": uv_index}
    return {}


def cxx_compiler() -> str:
    return (shlex.split(os.environ.get("CXX", "")) or ["g++"])[0]


def without_role() -> dict[str, str]:
    """With a role set, importing MXNet would start a kvstore server and never return."""
    return {name: value for name, value in os.environ.items() if name != "DMLC_ROLE"}


def import_failure(module: str) -> str | None:
    """Why a fresh interpreter cannot import `module`, or None if it can."""
    return python_failure(f"import {module}")


def python_failure(code: str) -> str | None:
    """Why a fresh interpreter fails on `code`, or None if it does not."""
    result = subprocess.run(
        [sys.executable, "-c", code], env=without_role(), capture_output=True, text=True
    )
    if result.returncode == 0:
        return None
    lines = result.stderr.strip().splitlines()
    return lines[-1] if lines else f"exit status {result.returncode}"
