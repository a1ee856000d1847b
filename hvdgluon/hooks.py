"""The one way to hook into MXNet, Horovod or Python. docs/architecture.md lists every use.

`Hook` changes one object, `replace` a class or a module, and `when_imported` waits for a package.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class Hook:
    """Stands in for one method of one object. An object has at most one hook of each class.

    It is a class and not a closure, so that in a deep copy of the object it acts on the copy.
    """

    method: str

    def __init__(self, owner: Any) -> None:
        if earlier := self.of(owner):
            earlier.remove()
        self.owner = owner
        self._inner = vars(owner).get(self.method)
        vars(owner)[self.method] = self

    @classmethod
    def of(cls, owner: Any) -> Any:
        """The hook of this class that `owner` has, or None."""
        hook = vars(owner).get(cls.method)
        while hook is not None and type(hook) is not cls:
            hook = getattr(hook, "_inner", None)
        return hook

    def remove(self) -> None:
        holder, name = vars(self.owner), self.method
        while holder.get(name) not in (self, None):
            holder, name = getattr(holder[name], "__dict__", {}), "_inner"
        if holder.get(name) is self:
            holder[name] = self._inner
        if vars(self.owner).get(self.method) is None:
            vars(self.owner).pop(self.method, None)

    def call_original(self, *args: Any, **options: Any) -> Any:
        if self._inner is not None:
            return self._inner(*args, **options)
        return getattr(type(self.owner), self.method)(self.owner, *args, **options)


class Listener(Hook):
    """Calls back after the method has returned. A copy of the object calls nobody."""

    def __init__(self, owner: Any, callback: Callable[[], None]) -> None:
        super().__init__(owner)
        self.callback: Callable[[], None] | None = callback

    def __call__(self, *args: Any, **options: Any) -> Any:
        result = self.call_original(*args, **options)
        if self.callback:
            self.callback()
        return result

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"callback": None}


def replace(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on, a call of `owner.name` runs `wrapper(original, *arguments)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def stand_in(*args: Any, **options: Any) -> Any:
        return wrapper(original, *args, **options)

    setattr(owner, name, stand_in)


@contextmanager
def replaced(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """`replace` for a while."""
    own = vars(owner).get(name)
    replace(owner, name, wrapper)
    try:
        yield
    finally:
        setattr(owner, name, own) if own else delattr(owner, name)


def when_imported(name: str, action: Callable[[], None]) -> None:
    """Run `action` right after the program has imported the package `name`.

    Importing it earlier would ignore the environment variables that a script sets first. A package
    that is not installed becomes an empty one.
    """
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))


class _AfterImport(MetaPathFinder, Loader):
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name = name
        self._action = action
        self._loader: Loader | None = None
        self._is_searching = False

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if fullname != self._name or self._is_searching:  # another hook may ask all finders too
            return None
        self._is_searching = True
        try:
            later = sys.meta_path[sys.meta_path.index(self) + 1 :]
            found = (f.find_spec(fullname, path, target) for f in later if hasattr(f, "find_spec"))
            spec = next(filter(None, found), None) or ModuleSpec(fullname, None, is_package=True)
        finally:
            self._is_searching = False
        self._loader, spec.loader = spec.loader, self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        if self._loader is not None:
            module.__loader__ = module.__spec__.loader = self._loader
            self._loader.exec_module(module)
        self._action()
