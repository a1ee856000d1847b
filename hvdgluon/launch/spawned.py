"""What each worker of `spawn` runs."""

import os
import pickle
import sys
import traceback
from pathlib import Path

import cloudpickle

from hvdgluon.launch.exits import exit_now


def call_file(folder: Path) -> Path:
    return folder / "call"


def result_file(folder: Path, rank: int) -> Path:
    return folder / f"result-{rank}"


def main() -> None:
    folder, rank = Path(sys.argv.pop()), int(os.environ["HVDGLUON_RANK"])
    try:
        sys.path[:], call = pickle.loads(call_file(folder).read_bytes())
        fn, args = pickle.loads(call)
        result = fn(*args)
        try:
            data = cloudpickle.dumps(result)
        except Exception as error:
            sys.exit(f"spawn() cannot send the result back: {error}. Return plain values.")
        result_file(folder, rank).write_bytes(data)
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            exit_now(request.code or 0)
        print(request.code, file=sys.stderr)
        exit_now(1)
    except BaseException:
        traceback.print_exc()
        exit_now(1)
