"""How fast the engine sums between hosts, as one figure for all ranks."""

import math
import time
import weakref
from typing import NamedTuple

import numpy as np

from hvdgluon.comm.group import Group

_SMALL, _LARGE, _HUGE, _ATTEMPTS = 1 << 7, 1 << 16, 1 << 20, 3
_LONG_SECONDS = 0.005
_SLOW_SECONDS = 0.05  # one such measurement is precise enough


class Link(NamedTuple):
    latency: float
    """The seconds of a sum of next to nothing."""
    seconds_per_value: float


_MEASURED: weakref.WeakKeyDictionary[Group, Link] = weakref.WeakKeyDictionary()


def link_of(group: Group) -> Link | None:
    """None on one host. All ranks call it together, since the first call measures."""
    if len(group.hosts.leaders) == 1:
        return None
    if group not in _MEASURED:
        small, large = (_quickest_sum(group, length, "Trainer") for length in (_SMALL, _LARGE))
        length = _LARGE
        if small > _LONG_SECONDS and large < 2 * small:  # the latency hides its bytes
            large = _quickest_sum(group, length := _HUGE, "Trainer")
        group.backend.note_latency(small)
        _MEASURED[group] = Link(small, max(large - small, large / 4) / length)
    return _MEASURED[group]


def _quickest_sum(group: Group, length: int, call: str) -> float:
    """The mean over the ranks."""
    probe, own = np.zeros(length, np.float32), math.inf
    group.sum_in_place(probe, call)  # opens the channel, and brings the ranks together
    for _ in range(_ATTEMPTS):
        started = time.perf_counter()
        group.sum_in_place(probe, call)
        own = min(own, time.perf_counter() - started)
        total = np.array([own], np.float32)
        group.sum_in_place(total, call)
        if (mean := float(total[0]) / group.size) > _SLOW_SECONDS:
            break
    return mean
