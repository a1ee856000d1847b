"""Timing contenders in alternation, so that a machine's changing speed reaches all alike."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from hvdgluon.errors import JobError
from hvdgluon.tools.measure.bench.live_job import LiveJob, Message
from hvdgluon.tools.measure.bench.settings import Settings
from hvdgluon.tools.measure.contenders import Contender

_FEWEST_STEPS = 3


@dataclass(frozen=True)
class Turn:
    steps: int
    median_ms: float
    mean_ms: float


@dataclass
class Timing:
    """One contender on one workload. A contender that failed keeps no rounds."""

    rounds: list[Turn] = field(default_factory=list)
    path: str | None = None
    error: str | None = None

    @property
    def medians(self) -> list[float]:
        return [turn.median_ms for turn in self.rounds]


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float


def spread(values: Sequence[float]) -> Spread | None:
    return Spread(statistics.median(values), min(values), max(values)) if values else None


def speed_up(timing: Timing, baseline: Timing) -> Spread | None:
    """Paired by round, because neighbouring turns saw the same machine."""
    return spread([base / own for own, base in zip(timing.medians, baseline.medians, strict=False)])


class Arena:
    """The contenders' jobs. Each starts when first needed, and lasts until `close`."""

    def __init__(self, contenders: Sequence[Contender], settings: Settings) -> None:
        self._contenders = contenders
        self._settings = settings
        self._jobs: dict[str, LiveJob] = {}

    def time(self, workload: Message) -> dict[str, Timing]:
        timings = {contender.name: Timing() for contender in self._contenders}
        self._prepare(workload, timings)
        latest: dict[str, Turn] = {}
        for name, job in list(self._jobs.items()):
            with self._noting_failure(name, timings):
                latest[name], _ = take_turn(job, self._settings.warm_up, lead_in=1)
        for number in range(self._settings.rounds):
            # Back and forth, so that a steady drift favours nobody.
            for name, job in list(self._jobs.items())[:: -1 if number % 2 else 1]:
                with self._noting_failure(name, timings):
                    steps = self._steps_after(latest[name])
                    latest[name], timings[name].path = take_turn(job, steps, 1 + steps // 10)
                    timings[name].rounds.append(latest[name])
        if workload["do"] == "train":
            # A stock store keeps its keys' sizes and its optimizer for life.
            self._end([name for name, job in self._jobs.items() if job.contender.has_stock_servers])
        return timings

    def close(self) -> None:
        self._end(list(self._jobs))

    def _prepare(self, workload: Message, timings: dict[str, Timing]) -> None:
        for contender in self._contenders:
            if contender.name not in self._jobs:
                self._jobs[contender.name] = LiveJob(contender, self._settings)
        for name, job in list(self._jobs.items()):
            with self._noting_failure(name, timings):
                job.send(workload)
        for name, job in list(self._jobs.items()):
            with self._noting_failure(name, timings):
                job.receive()

    def _steps_after(self, turn: Turn) -> int:
        fitting = round(self._settings.seconds * 1000 / turn.median_ms)
        return self._settings.steps or max(_FEWEST_STEPS, fitting)

    @contextmanager
    def _noting_failure(self, name: str, timings: dict[str, Timing]) -> Iterator[None]:
        try:
            yield
        except JobError as error:
            timings[name] = Timing(error=str(error))
            self._end([name])

    def _end(self, names: Sequence[str]) -> None:
        with ExitStack() as closing:  # closes the rest even after a second Ctrl-C
            for name in names:
                closing.callback(self._jobs.pop(name).close)


def take_turn(job: LiveJob, steps: int, lead_in: int) -> tuple[Turn, str | None]:
    """The slowest rank's times, and the gradients' path.

    The `lead_in` steps do not count: they bring the ranks together and refill the caches.
    """
    answers = job.ask({"do": "run", "steps": lead_in + steps})
    by_rank = [_step_seconds(answer, lead_in + steps)[lead_in:] for answer in answers]
    median, mean = max(map(statistics.median, by_rank)), max(map(statistics.fmean, by_rank))
    return Turn(steps, median * 1000, mean * 1000), answers[0].get("path")


def _step_seconds(answer: Message, steps: int) -> list[float]:
    seconds = answer.get("seconds")
    if (
        not isinstance(seconds, list)
        or len(seconds) != steps
        or not all(isinstance(value, int | float) and value > 0 for value in seconds)
    ):
        raise JobError(f'A rank must answer with "seconds": a list of {steps} positive numbers.')
    return seconds
