"""What one rank records of its timed steps."""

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
        self._rows: list[list[float]] = []
        self._watched: dict[int, Stats] = {}
        self._totals = [0.0, 0.0, 0.0]  # of the watched trainers, when the open lap began
        self._data_seconds = 0.0
        self._counters: Stats | None = None
        self._has_data = False
        self._traffic = read_traffic()

    def watch(self, trainer: Any) -> None:
        """Call it before a trainer's step. The trainer's own times count from the first call.

        They may advance after `step()` has returned, so a lap gets whatever they gain during it.
        """
        # Not trainer.stats, which copies them and waits for the step.
        counters: Stats | None = getattr(trainer, "_stats", None)
        if counters is None:
            return
        self._counters = counters
        if id(counters) not in self._watched:
            self._watched[id(counters)] = counters
            self._totals = _added(self._totals, _seconds_of(counters))

    def add_data(self, seconds: float) -> None:
        self._data_seconds += seconds
        self._has_data = True

    def end_lap(self, seconds: float, samples: float, interrupted: bool = False) -> None:
        if interrupted:
            self._laps.interrupted.append(len(self._rows))
        self._laps.seconds.append(seconds)
        self._laps.samples.append(samples)
        self._rows.append([*self._take_gains(), self._data_seconds])
        self._data_seconds = 0.0

    def drop_lap(self) -> None:
        self._take_gains()
        self._data_seconds = 0.0

    def prolong_last_lap(self, seconds: float) -> None:
        """Charge it a wait for queued work, and what the trainers have counted since it ended."""
        if self._rows:
            self._laps.seconds[-1] += seconds
            self._rows[-1] = _added(self._rows[-1], [*self._take_gains(), 0.0])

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

    def _take_gains(self) -> list[float]:
        before, self._totals = self._totals, [0.0, 0.0, 0.0]
        for counters in self._watched.values():
            self._totals = _added(self._totals, _seconds_of(counters))
        return [max(0.0, new - old) for new, old in zip(self._totals, before, strict=True)]


def _seconds_of(counters: Stats) -> list[float]:
    return [counters.wait_seconds, counters.communicate_seconds, counters.update_seconds]


def _added(first: list[float], second: list[float]) -> list[float]:
    return [one + other for one, other in zip(first, second, strict=True)]
