"""Running a user's program in this process, as `python` would."""

import importlib.util
import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from hvdgluon.errors import UsageError


class Program:
    """`words` are a script, `-m MODULE` or `-c CODE`, and then its arguments."""

    def __init__(self, words: Sequence[str]) -> None:
        self._option = words[0] if words and words[0] in ("-m", "-c") else None
        if len(words) <= bool(self._option):
            raise UsageError("There is nothing to run. Give a script, or -m MODULE.")
        self._target, *self._arguments = words[bool(self._option) :]
        if self._option is None:
            if not os.path.exists(self._target):
                raise UsageError(f"There is no script {self._target}. Check the path.")
            sys.path[0] = os.path.dirname(os.path.realpath(self._target))
        elif self._option == "-m":
            package = self._target.partition(".")[0]  # finding a submodule would run its parent
            if not package or not importlib.util.find_spec(package):
                raise UsageError(f"There is no module {self._target}. Check the name.")

    def text(self) -> str:
        """The command's words, and the source of a script."""
        is_file = self._option is None and os.path.isfile(self._target)
        source = Path(self._target).read_text(errors="replace") if is_file else ""
        return " ".join([self._target, *self._arguments, source])

    def run(self) -> None:
        """Returns if the program ends well, with or without `sys.exit()`."""
        sys.argv = ["-c" if self._option == "-c" else self._target, *self._arguments]
        try:
            if self._option == "-m":
                runpy.run_module(self._target, run_name="__main__", alter_sys=True)
            elif self._option == "-c":
                main = sys.modules["__main__"] = ModuleType("__main__")
                exec(self._target, vars(main))
            else:
                runpy.run_path(self._target, run_name="__main__")
        except SystemExit as request:
            if request.code not in (None, 0):
                sys.exit(request.code)  # the job learns of a status only through sys.exit
