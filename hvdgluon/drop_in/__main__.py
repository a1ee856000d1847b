"""`python -m hvdgluon.drop_in SCRIPT|-m MODULE [ARGS]`."""

import sys
import traceback

from hvdgluon.drop_in.replacements import DropIn
from hvdgluon.drop_in.runner import Program
from hvdgluon.drop_in.single.start import start
from hvdgluon.errors import UsageError
from hvdgluon.users_code import is_users


def main() -> None:
    if sys.argv[1:2] in (["-h"], ["--help"]):
        print("Usage: python -m hvdgluon.drop_in SCRIPT|-m MODULE [ARGS]")
        print("Runs an unchanged script: one for a single process, Horovod or the kvstore.")
        return
    try:
        _run(Program(sys.argv[1:]))
    except UsageError as error:
        frames = traceback.walk_tb(error.__traceback__)
        places = [f"{f.f_code.co_filename}:{line}: " for f, line in frames if is_users(f)]
        print(f"hvdgluon: {''.join(places[-1:])}{error}", file=sys.stderr)
        sys.exit(2)


def _run(program: Program) -> None:
    single = start(program.text())
    DropIn(single).install()
    has_failed = True
    try:
        program.run()
        has_failed = False
    finally:
        if single:
            single.finish(has_failed)


if __name__ == "__main__":
    main()
