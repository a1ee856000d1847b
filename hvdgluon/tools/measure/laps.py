"""What one rank records of its timed steps."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from hvdgluon.tools.measure.traffic import read_traffic

BLOCKS = 7
"""A run's speed is the median over this many equal blocks of its steps."""
_TRAINER_PARTS = ("wait", "communicate", "update")


@dataclass
class Laps:
    """Each list has one value a step."""

    seconds: list[float] = field(default_factory=list)
    samples: list[float] = field(default_factory=list)
    parts: dict[str, list[float]] = field(default_factory=dict)
    """Seconds for "data", and those that hvdgluon's trainers count."""
    interrupted: list[int] = field(default_factory=list)
    """The steps whose time includes an evaluation."""
    compute_seconds: float | None = None
    """Forward and backward, if they were timed alone."""
    sent_to: dict[str, float] = field(default_factory=dict)
    received_from: dict[str, float] = field(default_factory=dict)
    path: str | None = None
    staleness: dict[str, int] = field(default_factory=dict)


class Recorder:
    def __init__(self) -> None:
        self.laps = Laps()
        self._spent: defaultdict[str, float] = defaultdict(float)
        self._traffic = read_traffic()

    @contextmanager
    def counting(self, trainer: Any) -> Iterator[None]:
        """Put it around a trainer's step, to add the trainer's own times to the open lap."""
        # Not trainer.stats, whose copy would take a noticeable part of a short step.
        counters = getattr(trainer, "_stats", None)
        names = [f"{part}_seconds" for part in _TRAINER_PARTS] if counters else []
        before = [getattr(counters, name) for name in names]
        yield
        for part, name, old in zip(_TRAINER_PARTS, names, before, strict=False):
            self._spent[part] += getattr(counters, name) - old
        if counters:
            self.laps.path = counters.path
            self.laps.staleness = getattr(counters, "staleness", {})

    def add(self, part: str, seconds: float) -> None:
        self._spent[part] += seconds

    def end_lap(self, seconds: float, samples: float) -> None:
        laps = self.laps
        for part in self._spent.keys() | laps.parts.keys():
            laps.parts.setdefault(part, [0.0] * len(laps.seconds)).append(self._spent[part])
        laps.seconds.append(seconds)
        laps.samples.append(samples)
        self.drop_lap()

    def drop_lap(self) -> None:
        self._spent.clear()

    def start_traffic(self) -> None:
        self._traffic = read_traffic()

    def stop_traffic(self) -> None:
        totals = self.laps.sent_to, self.laps.received_from
        for total, old, new in zip(totals, self._traffic, read_traffic(), strict=True):
            for peer, count in new.items():
                total[peer] = total.get(peer, 0) + count - old[peer]
