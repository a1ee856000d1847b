"""Lossy transfers. Each can be summed as it is, so both engines and stock servers carry it."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from hvdgluon.errors import UsageError
from hvdgluon.tensors.layout import Layout
from hvdgluon.trainers.synchronous.compression.half import Half
from hvdgluon.trainers.synchronous.compression.powersgd import PowerSGD
from hvdgluon.trainers.synchronous.compression.two_bit import TwoBit
from hvdgluon.trainers.synchronous.transfers import Peers, Transfer, Uncompressed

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
    compression: Mapping[str, Any] | None, peers: Peers, layout: Layout, flat: np.ndarray
) -> Transfer:
    if compression is None:
        return Uncompressed(peers, layout, flat)
    settings = dict(compression)
    return _KINDS[settings.pop("type")][0](peers, layout, flat, **settings)
