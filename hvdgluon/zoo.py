"""Loading GluonCV's model zoo where a plain import would fail."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.abc import MetaPathFinder
from types import ModuleType
from typing import Any

from hvdgluon.errors import HvdgluonError


def load_zoo() -> ModuleType:
    """It takes seconds, so call it only when a model is needed."""
    try:
        with _pytorch_hidden():
            return import_module("gluoncv.model_zoo")
    except (ImportError, RuntimeError) as error:
        raise HvdgluonError(
            f"GluonCV's zoo did not load: {_first_cause(error)}. Run `hvdgluon setup`, which swaps "
            "in an OpenCV that needs no libGL, and then `hvdgluon doctor`."
        ) from error


class _NoPyTorch(MetaPathFinder):
    def find_spec(self, fullname: str, path: Any, target: Any = None) -> None:
        if fullname == "torch":
            raise ModuleNotFoundError("GluonCV is loaded without PyTorch.", name=fullname)


@contextmanager
def _pytorch_hidden() -> Iterator[None]:
    """GluonCV refuses to load beside PyTorch 2, which its MXNet half never uses."""
    finder, loaded = _NoPyTorch(), sys.modules.pop("torch", None)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        if loaded:
            sys.modules["torch"] = loaded


def _first_cause(error: BaseException) -> str:
    return _first_cause(error.__context__) if error.__context__ else str(error).strip()
