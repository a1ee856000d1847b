"""Timing the runs in turns, so that a machine's changing speed reaches all alike.

The runs that fit into memory together form a heat. The reference and the leaders so far take part
in every heat, so the winner has met each run, or one that beat it.
"""

import itertools
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack
from dataclasses import dataclass

from hvdgluon.errors import UsageError
from hvdgluon.tools.measure.compare.entrant import Entrant
from hvdgluon.tools.measure.compare.figures import FEWEST_TURNS, is_settled, speed
from hvdgluon.tools.measure.compare.results import Results
from hvdgluon.tools.measure.compare.verdict import choices

_ROOM_ON_A_GPU = 0.9


@dataclass(frozen=True)
class Limits:
    """`memory` is the gigabytes for all live jobs, by default half of those that are free.

    After its first rounds, a heat goes on for at most `budget` seconds.
    """

    budget: float = 30
    memory: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.budget < float("inf"):
            raise UsageError(f"--budget must be 0 or more seconds, not {self.budget:g}.")
        if self.memory is not None and not self.memory > 0:
            raise UsageError(
                f"--memory must be a positive number of gigabytes, not {self.memory:g}."
            )


class Heats:
    """`results` must follow the entrants: `record` is called after each start and each round."""

    def __init__(
        self,
        results: Results,
        limits: Limits,
        start: Callable[[Entrant], None],
        record: Callable[[], None],
    ) -> None:
        self._results, self._limits, self._start, self._record = results, limits, start, record
        self._room = limits.memory and limits.memory * 1e9

    def run(
        self, entrants: list[Entrant], waiting: list[Entrant]
    ) -> Generator[Entrant, None, None]:
        """Yields each of the `waiting` once it has been timed."""
        while waiting:
            with ExitStack() as live:
                heat = self._start_heat(
                    [waiting[0], *self._yardsticks(entrants, waiting), *waiting[1:]], live
                )
                self._take_turns(heat)
            yield from (entrant for entrant in heat if entrant in waiting)
            waiting = [entrant for entrant in waiting if entrant not in heat]

    def _yardsticks(self, entrants: list[Entrant], waiting: list[Entrant]) -> list[Entrant]:
        done = [e for e in entrants if e not in waiting and not e.result.error]
        names = {entrants[0].run.name}
        for link in dict.fromkeys(
            entrant.run.link for entrant in waiting[waiting[0] is entrants[0] :]
        ):
            timed = {e.run.name for e in done}
            rivals = [run for run in choices(self._results, link) if run.name in timed]
            names |= {max(rivals, key=speed).name} if rivals else set()
        return [entrant for entrant in done if entrant.run.name in names]

    def _start_heat(self, queue: list[Entrant], live: ExitStack) -> list[Entrant]:
        heat: list[Entrant] = []
        for entrant in queue:
            if not self._fits(entrant, [other for other in heat if not other.result.error]):
                break
            live.callback(entrant.close)
            heat.append(entrant)
            self._start(entrant)
            self._record()
        return heat

    def _fits(self, entrant: Entrant, live: list[Entrant]) -> bool:
        """Each of a job's processes is taken to need as much as the largest rank so far."""
        if not (ranks := [own for other in live for own in other.memory]):
            return True
        self._room = self._room or min(own["free"] for own in ranks) / 2
        hosts = len(self._results.hosts) or 1
        counts = (-(-(e.run.workers + 2 * e.run.servers) // hosts) for e in (*live, entrant))
        gpu = max(own["gpu_share"] for own in ranks) * (len(live) + 1) / len(live)
        return (
            sum(counts) * max(own["used"] for own in ranks) <= self._room and gpu < _ROOM_ON_A_GPU
        )

    def _take_turns(self, heat: list[Entrant]) -> None:
        counts = {entrant: entrant.turn_count + FEWEST_TURNS for entrant in heat}
        deadline = None
        for number in itertools.count():
            running = [entrant for entrant in heat if not entrant.result.error]
            due = [entrant for entrant in running if entrant.turn_count < counts[entrant]]
            if not due:
                deadline = deadline or time.monotonic() + self._limits.budget
                due = self._unsettled(running) if time.monotonic() < deadline else []
            if not due:
                return
            for entrant in due[:: -1 if number % 2 else 1]:  # so that a drift favours nobody
                entrant.take_turn()
            self._record()

    def _unsettled(self, running: list[Entrant]) -> list[Entrant]:
        """Those that lack quiet turns, and for each link those that may be the fastest."""
        names = {e.run.name for e in running if not e.result.samples_per_second_range}
        here = {entrant.run.name for entrant in running}
        for link in dict.fromkeys(entrant.run.link for entrant in running):
            rivals = [run for run in choices(self._results, link) if run.name in here]
            leader = max(rivals, key=speed, default=None)
            for run in rivals:
                if leader and run is not leader and not is_settled(leader, run):
                    names |= {leader.name, run.name}
        return [entrant for entrant in running if entrant.run.name in names]
