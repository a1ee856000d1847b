"""What one rank records of its timed steps."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from hvdgluon.tools.measure.traffic import read_traffic
from hvdgluon.trainers.stats import Stats

BLOCKS = 7
"""A run's speed is the median over this many equal blocks of its steps."""
_PARTS = ("wait", "communicate", "update", "data")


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
    """It runs inside the steps that it times, so it only notes numbers down until asked."""

    def __init__(self) -> None:
        self._laps = Laps()
        self._spent = [0.0] * len(_PARTS)
        self._rows: list[list[float]] = []
        self._counters: Stats | None = None
        self._has_data = False
        self._traffic = read_traffic()

    def step(self, trainer: Any, step: Callable[[], None]) -> None:
        """Run a trainer's step, and add the trainer's own times to the open lap."""
        # Not trainer.stats, whose copy would take a noticeable part of a short step.
        counters: Stats | None = getattr(trainer, "_stats", None)
        if counters is None:
            step()
            return
        before = counters.wait_seconds, counters.communicate_seconds, counters.update_seconds
        step()
        self._spent[0] += counters.wait_seconds - before[0]
        self._spent[1] += counters.communicate_seconds - before[1]
        self._spent[2] += counters.update_seconds - before[2]
        self._counters = counters

    def add_data(self, seconds: float) -> None:
        self._spent[3] += seconds
        self._has_data = True

    def end_lap(self, seconds: float, samples: float, interrupted: bool = False) -> None:
        if interrupted:
            self._laps.interrupted.append(len(self._rows))
        self._laps.seconds.append(seconds)
        self._laps.samples.append(samples)
        self._rows.append(self._spent)
        self.drop_lap()

    def drop_lap(self) -> None:
        self._spent = [0.0] * len(_PARTS)

    def prolong_last_lap(self, seconds: float) -> None:
        if self._laps.seconds:
            self._laps.seconds[-1] += seconds

    def laps(self) -> Laps:
        counters = self._counters
        parts = {name: [row[i] for row in self._rows] for i, name in enumerate(_PARTS)}
        known = [*(_PARTS[:3] if counters else ()), *(_PARTS[3:] if self._has_data else ())]
        return replace(
            self._laps,
            parts={name: parts[name] for name in known},
            path=counters.path if counters else None,
            staleness=getattr(counters, "staleness", {}),
        )

    def start_traffic(self) -> None:
        self._traffic = read_traffic()

    def stop_traffic(self) -> None:
        totals = self._laps.sent_to, self._laps.received_from
        for total, old, new in zip(totals, self._traffic, read_traffic(), strict=True):
            for peer, count in new.items():
                total[peer] = total.get(peer, 0) + count - old[peer]
