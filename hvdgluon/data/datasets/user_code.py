"""Calling the user's `module:function` or `path/to/file.py:function`."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from hvdgluon.errors import UsageError


def names_a_function(text: str) -> bool:
    module, _, function = text.rpartition(":")
    return bool(module) and function.isidentifier()


def call_user_function(target: str, **offered: Any) -> Any:
    """Call `target` with those of the offered keywords that it names."""
    module_name, _, function_name = target.rpartition(":")
    try:
        function = getattr(_import(module_name), function_name, None)
        if not callable(function):
            raise UsageError(f"{module_name} has no function {function_name!r}. Check the name.")
        signature = inspect.signature(function)
        arguments = {key: value for key, value in offered.items() if key in signature.parameters}
        try:
            signature.bind(**arguments)
        except TypeError as error:
            allowed = f"only arguments named {' or '.join(offered)}" if offered else "no arguments"
            raise UsageError(f"Cannot call {target}: {error}. It may require {allowed}.") from error
        return function(**arguments)
    except UsageError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(
            f"{error.name}."
        ):
            raise UsageError(
                f"There is no module {module_name!r} in {Path.cwd()} or on the Python path. "
                f"Run from its folder, or write path/to/file.py:{function_name}."
            ) from error
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = "" if isinstance(error, SyntaxError) else f" ({frame.filename}:{frame.lineno})"
        raise UsageError(f"{target} raised {type(error).__name__}: {error}{place}") from error


def _import(name: str) -> ModuleType:
    if not name.endswith(".py"):
        _search_in(Path.cwd())
        return importlib.import_module(name)
    path = Path(name).expanduser().resolve()
    if not path.is_file():
        raise UsageError(f"There is no file {path}. Check the path.")
    _search_in(path.parent)  # as `python file.py` does, so that it can import its neighbours
    module_name = path.stem
    if module_name in sys.modules:
        if getattr(sys.modules[module_name], "__file__", None) == str(path):
            return sys.modules[module_name]
        module_name = f"hvdgluon_user_{path.stem}"
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec is not None and spec.loader is not None  # true of any .py file
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[module_name]
        raise
    return module


def _search_in(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
