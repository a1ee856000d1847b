"""Noticing that the user's code keeps state: a counter, a generator or a cursor of its own.

Such code gives other results if it runs more often, or for fewer samples, than the script asks.
"""

import dis
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np
from mxnet.gluon import Block

from hvdgluon.users_code import is_users

_DEPTH = 3
_MOST_ITEMS = 16
_WITHOUT_STATE = ("__init__", "<module>", "<listcomp>", "<genexpr>", "<dictcomp>", "<setcomp>")
_SIMPLE = (int, float, str, np.number)


class VariableWatch:
    """Inside, it notes what each of the user's functions can reach by the names in its code."""

    def __init__(self) -> None:
        self._codes: set[CodeType] = set()
        self._before: list[tuple[Callable[[], Any], str]] = []
        self._is_certain = False

    def __enter__(self) -> "VariableWatch":
        self._profiler = sys.getprofile()
        sys.setprofile(self._on_event)
        return self

    def __exit__(self, *_: object) -> None:
        sys.setprofile(self._profiler)

    @property
    def has_changed(self) -> bool:
        return self._is_certain or any(_state(read()) != state for read, state in self._before)

    def _on_event(self, frame: FrameType, event: str, _: Any) -> None:
        code = frame.f_code
        if event != "call" or code in self._codes:
            return
        self._codes.add(code)
        if is_users(frame) and code.co_name not in _WITHOUT_STATE:
            for name in code.co_names:
                self._note(partial(frame.f_globals.get, name), code.co_names, _DEPTH)
            for name, value in frame.f_locals.items():
                if name in code.co_freevars and isinstance(value, _SIMPLE):
                    self._is_certain |= _assigns(code, name)
                elif name in code.co_freevars:
                    self._note(partial(_item, [value], 0), code.co_names, _DEPTH)
                elif name == code.co_varnames[0]:  # self
                    self._note_parts(value, code.co_names, _DEPTH)

    def _note(self, read: Callable[[], Any], names: tuple[str, ...], depth: int) -> None:
        if state := _state(value := read()):
            self._before.append((read, state))
        elif isinstance(value, Iterator):
            self._is_certain |= "next" in names or "readline" in names
        elif depth:
            self._note_parts(value, names, depth - 1)

    def _note_parts(self, value: Any, names: tuple[str, ...], depth: int) -> None:
        if isinstance(value, dict | list) and len(value) <= _MOST_ITEMS:
            for key in list(value if isinstance(value, dict) else range(len(value))):
                self._note(partial(_item, value, key), names, depth)
        elif not isinstance(value, ModuleType):
            own = getattr(value, "__dict__", {})
            for name in own.keys() & names:
                # The trial puts a block's own numbers back, and tells if they have changed.
                if not (isinstance(value, Block) and isinstance(own[name], _SIMPLE)):
                    self._note(partial(own.get, name), names, depth)


def _assigns(code: CodeType, name: str) -> bool:
    return any((i.opname, i.argval) == ("STORE_DEREF", name) for i in dis.get_instructions(code))


def _item(container: Any, key: Any) -> Any:
    try:
        return container[key]
    except LookupError:
        return None


def _state(value: Any) -> str:
    """Empty for a value that is neither a plain one nor a generator."""
    if isinstance(value, np.random.RandomState):
        return repr(value.get_state(legacy=False)["state"])
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if type(value) is random.Random:
        return repr(value.getstate())
    return repr(value) if isinstance(value, _SIMPLE) else ""
