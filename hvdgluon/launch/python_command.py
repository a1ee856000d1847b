"""Finding the script in a command such as `python -u train.py --lr 0.1`."""

import os
import re
import shlex
from collections.abc import Sequence

from hvdgluon.errors import UsageError

_INTERPRETER = re.compile(r"python[0-9.]*")
_OPTIONS_WITH_A_VALUE = ("-W", "-X", "--check-hash-based-pycs")
_PROGRAM_OPTION = re.compile(r"(-[a-zA-Z]*?)([mc])(.*)", re.DOTALL)


def split_command(command: Sequence[str]) -> tuple[list[str], list[str]]:
    """The words up to Python's last own option, and the program with its arguments.

    The program is a script, `-m MODULE` or `-c CODE`. A command that starts with a script gets
    the `python` on the path.
    """
    words = list(command)
    if words and words[0].endswith(".py"):
        return ["python"], words
    names = (os.path.basename(word) for word in words)
    index = next((i + 1 for i, name in enumerate(names) if _INTERPRETER.fullmatch(name)), None)
    while index is not None and index < len(words):
        word = words[index]
        if not word.startswith("-"):
            return words[:index], words[index:]
        if word[:2] not in _OPTIONS_WITH_A_VALUE and (found := _PROGRAM_OPTION.fullmatch(word)):
            flags, option, attached = found.groups()
            program = [f"-{option}", *filter(None, [attached]), *words[index + 1 :]]
            return [*words[:index], *([flags] if flags != "-" else [])], program
        index += 2 if word in _OPTIONS_WITH_A_VALUE else 1
    raise UsageError(
        f"There is no Python script in the command {shlex.join(words)!r}. Give one as "
        "`python train.py ARGS` or `python -m MODULE ARGS`."
    )


def under_module(command: Sequence[str], module: str) -> list[str]:
    """The command that has `module` run the program, as `python -m cProfile train.py` does."""
    interpreter, program = split_command(command)
    return [*interpreter, "-m", module, *program]
