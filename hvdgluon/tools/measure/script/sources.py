"""The user's own source code: where a call comes from, and the loops around it."""

import ast
import hashlib
import inspect
import linecache
import os
from collections.abc import Callable, Iterator
from functools import cache
from types import FrameType, ModuleType
from typing import Any

import mxnet as mx

import hvdgluon as hg
from hvdgluon.tools.measure.connection import Message
from hvdgluon.users_code import is_users, users_files, users_frame

_HOROVOD_MODULES = ("horovod.mxnet", "hvdgluon.horovod")
_SAME_LENGTH = ("enumerate", "tqdm", "iter", "list")
_HARMLESS_CALLS = ("range", "len", "int", "min", "max", "ceil", "size", "rank")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def here() -> str:
    """The user's current line, as `train.py:12`."""
    frame = users_frame()
    return f"{shown(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "the script"


def place() -> Message:
    """That line, and what the script calls its engine there: `hvd`, `store` or `job`."""
    frame, names = users_frame(), {}
    for name, value in (frame.f_globals | frame.f_locals).items() if frame else ():
        if isinstance(value, mx.kv.KVStore) and "dist" in value.type:
            names["store"] = name
        elif isinstance(value, hg.Job):
            names["job"] = name
        elif isinstance(value, ModuleType) and value.__name__ in _HOROVOD_MODULES:
            names["hvd"] = name
        elif value is hg:
            names["hg"] = name
    return {"at": here(), "names": names}


def shown(path: str) -> str:
    return os.path.abspath(path).removeprefix(os.getcwd() + os.sep)


def digest_of_files(paths: list[str]) -> str:
    text = "".join(line for path in paths for line in linecache.getlines(path))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def calls_of(methods: tuple[str, ...]) -> Iterator[list[str]]:
    """For each call of such a method in the user's files, the lines that it spans."""
    for path in users_files():
        for call in ast.walk(_tree(path)):
            if isinstance(call, ast.Call) and getattr(call.func, "attr", None) in methods:
                lines = range(call.lineno, (call.end_lineno or call.lineno) + 1)
                yield [f"{shown(path)}:{line}" for line in lines]


def loops_around(length_of: Callable[[Any], int | None]) -> list[Message]:
    """The loops in which the script is now, from the innermost out.

    Each has its `length` in rounds, where that can be read off, and tells whether every round
    `reaches` the current line. `length_of` knows iterators that have no `len`.
    """
    loops: list[Message] = []
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code is mx.mod.BaseModule.fit.__code__:
            given = frame.f_locals
            for length in length_of(given["train_data"]), given["num_epoch"] - given["begin_epoch"]:
                loops.append({"at": here(), "length": length, "reaches": True})
        elif is_users(frame):
            loops += _loops_in(frame, length_of)
    return loops


def _loops_in(frame: FrameType, length_of: Callable[[Any], int | None]) -> Iterator[Message]:
    path, line = frame.f_code.co_filename, frame.f_lineno
    around: list[Any] = [
        node
        for node in ast.walk(_tree(path))
        if isinstance(node, (ast.For, ast.While, ast.If, *_FUNCTIONS))
        and node.lineno <= line <= (node.end_lineno or line)
    ]
    is_conditional = False
    for node in reversed(around):
        if isinstance(node, _FUNCTIONS):
            return
        if isinstance(node, ast.If):
            is_conditional = True
            continue
        is_for = isinstance(node, ast.For)
        yield {
            "at": f"{shown(path)}:{node.lineno}",
            "length": _length(node.iter, frame, length_of) if is_for else None,
            "reaches": is_for and not is_conditional and not _can_leave(node),
        }
        is_conditional = False


def _can_leave(node: ast.AST, is_own: bool = True) -> bool:
    """Whether a round of the loop can end early. A `break` belongs to the innermost loop."""
    for child in ast.iter_child_nodes(node):
        is_exit = isinstance(child, ast.Call) and ast.unparse(child.func).endswith("exit")
        if is_exit or isinstance(child, ast.Return):
            return True
        if is_own and isinstance(child, ast.Break | ast.Continue):
            return True
        if _can_leave(child, is_own and not isinstance(child, ast.For | ast.While)):
            return True
    return False


def _length(node: ast.expr, frame: FrameType, length_of: Callable[[Any], int | None]) -> int | None:
    name = _called(node)
    if isinstance(node, ast.Call) and node.args:
        if name in _SAME_LENGTH:
            return _length(node.args[0], frame, length_of)
        if name == "zip" or (name == "islice" and len(node.args) == 2):
            lengths = [_length(part, frame, length_of) for part in node.args]
            lengths = [lengths[0], _value(node.args[1], frame)] if name == "islice" else lengths
            known = [length for length in lengths if isinstance(length, int)]
            return min(known) if len(known) == len(lengths) else None
    value = _value(node, frame)
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None if value is None else length_of(value)


def _value(node: ast.expr, frame: FrameType) -> Any:
    """None unless the expression can be evaluated again without any effect."""
    if any(_called(part) not in (None, *_HARMLESS_CALLS) for part in ast.walk(node)):
        return None
    try:
        return eval(ast.unparse(node), frame.f_globals | frame.f_locals)
    except Exception:  # its names may have other values by now
        return None


def _called(node: ast.AST) -> str | None:
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else None


@cache
def _tree(path: str) -> ast.AST:
    try:
        return ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):  # it has been edited since it was loaded
        return ast.Module([], [])
