"""The user's own source code: where a call came from, and what it says there."""

import ast
import hashlib
import linecache
import os
from collections.abc import Iterator
from functools import cache
from typing import Any

from hvdgluon.users_code import users_frame


def place_of_call(*endings: str) -> dict[str, Any]:
    """The user's current line, with the call there of a function whose name has such an ending."""
    if not (frame := users_frame()):
        return {"at": "the script"}
    path, line = frame.f_code.co_filename, frame.f_lineno
    place: dict[str, Any] = {"at": f"{_shown(path)}:{line}"}
    for call in _calls(path) if endings else ():
        name = ast.unparse(call.func)
        if call.lineno <= line <= (call.end_lineno or line) and name.endswith(endings):
            arguments = [ast.unparse(part) for part in (*call.args, *call.keywords)]
            return place | {"function": name, "arguments": arguments}
    return place


def digest_of_files(paths: list[str]) -> str:
    text = "".join(line for path in paths for line in linecache.getlines(path))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def calls_of(method: str, paths: list[str]) -> Iterator[str]:
    for path in paths:
        for call in _calls(path):
            if isinstance(call.func, ast.Attribute) and call.func.attr == method:
                yield f"{_shown(path)}:{call.lineno}"


@cache
def _calls(path: str) -> list[ast.Call]:
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):  # it has been edited since it was loaded
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call)]


def _shown(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)
