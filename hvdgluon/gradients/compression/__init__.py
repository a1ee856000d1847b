"""Lossy transfers. Each can be summed as it is, so both engines and stock servers carry it."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from hvdgluon.errors import UsageError
from hvdgluon.gradients.compression.half import Half
from hvdgluon.gradients.compression.powersgd import PowerSGD
from hvdgluon.gradients.compression.two_bit import TwoBit
from hvdgluon.gradients.layout import Layout
from hvdgluon.gradients.transfers import Link, Transfer, Uncompressed

_KINDS: dict[str, tuple[Any, dict[str, Any]]] = {
    "fp16": (Half, {}),
    "powersgd": (PowerSGD, {"rank": 4}),
    "2bit": (TwoBit, {"threshold": 0.5}),
}


def parse_compression(given: Any) -> dict[str, Any] | None:
    """From a name, or a dict with a "type", to a dict with every setting."""
    asked = dict(given) if isinstance(given, Mapping) else {"type": given}
    kind = asked.pop("type", "")
    if kind in (None, "none"):
        return None
    if not isinstance(kind, str) or kind not in _KINDS:
        raise UsageError(f"There is no compression {given!r}. Use one of: {', '.join(_KINDS)}.")
    defaults = _KINDS[kind][1]
    for name, value in asked.items():
        if name not in defaults:
            known = ", ".join(defaults) or "nothing"
            raise UsageError(f"{kind} compression has no setting {name!r}. It takes {known}.")
        whole = isinstance(defaults[name], int)
        if not isinstance(value, Integral if whole else Real) or not 0 < float(value) < math.inf:
            number = "whole number" if whole else "number"
            raise UsageError(f"The {name} of {kind} must be a positive {number}, not {value!r}.")
    return {"type": kind, **defaults, **asked}


def open_transfer(
    compression: Mapping[str, Any] | None, link: Link, layout: Layout, flat: np.ndarray
) -> Transfer:
    if compression is None:
        return Uncompressed(link, layout, flat)
    settings = dict(compression)
    return _KINDS[settings.pop("type")][0](link, layout, flat, **settings)
