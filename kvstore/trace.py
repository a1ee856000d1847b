"""Spans of time in this process, for `--trace`. Without it, nothing is kept."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

ENABLED = "HVDGLUON_TRACE" in os.environ

_spans: list[tuple[str, str, float, float, dict[str, Any]]] = []


def add(track: str, name: str, start: float, stop: float, **details: Any) -> None:
    """The times are of `time.perf_counter`. Any thread may call it, and spans may overlap."""
    if ENABLED:
        _spans.append((track, name, start, stop, details))


@contextmanager
def span(track: str, name: str, **details: Any) -> Iterator[None]:
    start = time.perf_counter()
    try:
        yield
    finally:
        add(track, name, start, time.perf_counter(), **details)
