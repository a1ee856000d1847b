"""Timing contenders in alternation, so that a machine's changing speed reaches all alike."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from hvdgluon.errors import JobError
from hvdgluon.tools.measure.bench.contenders import start
from hvdgluon.tools.measure.bench.settings import Settings
from hvdgluon.tools.measure.connection import Message
from hvdgluon.tools.measure.contenders import Contender
from hvdgluon.tools.measure.live_job import LiveJob

_FEWEST_STEPS = 3
# A turn begins with nothing in flight. Its first step waits for no earlier one, its second waits
# for the rank that woke last, and its third is the first to follow an overlapped step.
STEPS_TO_FILL = 3


@dataclass(frozen=True)
class Turn:
    steps: int
    median_ms: float
    mean_ms: float
    bytes_sent: list[float] | None = None
    """A step, by rank."""
    bytes_received: list[float] | None = None


@dataclass
class Timing:
    """One contender on one workload. A contender that failed keeps no rounds."""

    rounds: list[Turn] = field(default_factory=list)
    path: str | None = None
    error: str | None = None
    overlaps: bool = False

    @property
    def figures(self) -> list[float]:
        return [self.figure_of(turn) for turn in self.rounds]

    def figure_of(self, turn: Turn) -> float:
        """Overlapping steps pass time on to each other, so only their mean is a step's time."""
        return turn.mean_ms if self.overlaps else turn.median_ms


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float


def spread(values: Sequence[float]) -> Spread | None:
    return Spread(statistics.median(values), min(values), max(values)) if values else None


def speed_up(timing: Timing, baseline: Timing) -> Spread | None:
    """Paired by round, because neighbouring turns saw the same machine."""
    return spread([base / own for own, base in zip(timing.figures, baseline.figures, strict=False)])


class Arena:
    """The contenders' jobs. Each starts when first needed, and lasts until `close`."""

    def __init__(self, contenders: Sequence[Contender], settings: Settings) -> None:
        self._contenders = contenders
        self._settings = settings
        self._jobs: dict[str, LiveJob] = {}

    def time(self, workload: Message) -> dict[str, Timing]:
        settings = self._settings
        timings = {c.name: Timing(overlaps=settings.overlaps) for c in self._contenders}
        self._prepare(workload, timings)
        latest: dict[str, Turn] = {}
        for name, job in list(self._jobs.items()):
            with self._noting_failure(name, timings):
                latest[name], _ = take_turn(job, settings, settings.warm_up, lead_in=1)
        for number in range(settings.rounds):
            # Back and forth, so that a steady drift favours nobody.
            for name, job in list(self._jobs.items())[:: -1 if number % 2 else 1]:
                with self._noting_failure(name, timings):
                    steps = self._steps_of(timings[name].figure_of(latest[name]))
                    lead_in = (STEPS_TO_FILL if settings.overlaps else 1) + steps // 10
                    latest[name], timings[name].path = take_turn(job, settings, steps, lead_in)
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
                self._jobs[contender.name] = start(contender, self._settings)
        for name, job in list(self._jobs.items()):
            with self._noting_failure(name, timings):
                job.send(workload)
        for name, job in list(self._jobs.items()):
            with self._noting_failure(name, timings):
                job.receive()

    def _steps_of(self, step_ms: float) -> int:
        fitting = round(self._settings.seconds * 1000 / step_ms)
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


def take_turn(
    job: LiveJob, settings: Settings, steps: int, lead_in: int
) -> tuple[Turn, str | None]:
    """The slowest rank's times, and the gradients' path.

    The `lead_in` steps do not count: they bring the ranks together and refill the caches.
    Where steps overlap they also fill the pipeline. The timed steps then inherit as much work as
    they leave behind, so the wait for that rest does not count either.
    """
    answers = job.ask(settings.run_order(lead_in + steps))
    if settings.load_ms and any(answer.get("load_ms") != settings.load_ms for answer in answers):
        raise JobError(
            'With --load-ms, a rank must sleep for the order\'s "load_ms" in each step, and repeat '
            '"load_ms" in its answer.'
        )
    by_rank = [_step_seconds(answer, lead_in + steps)[lead_in:] for answer in answers]
    median, mean = max(map(statistics.median, by_rank)), max(map(statistics.fmean, by_rank))
    sent, received = (_bytes_a_step(answers, key, lead_in + steps) for key in ("sent", "received"))
    return Turn(steps, median * 1000, mean * 1000, sent, received), answers[0].get("path")


def _bytes_a_step(answers: Sequence[Message], direction: str, steps: int) -> list[float] | None:
    """Over the whole turn, because only at its ends is nothing on its way."""
    key = f"bytes_{direction}"
    if not all(isinstance(a.get(name), int | float) for a in answers for name in ("rank", key)):
        return None
    return [answer[key] / steps for answer in sorted(answers, key=lambda answer: answer["rank"])]


def _step_seconds(answer: Message, steps: int) -> list[float]:
    seconds = answer.get("seconds")
    if (
        not isinstance(seconds, list)
        or len(seconds) != steps
        or not all(isinstance(value, int | float) and value > 0 for value in seconds)
    ):
        raise JobError(f'A rank must answer with "seconds": a list of {steps} positive numbers.')
    return seconds
