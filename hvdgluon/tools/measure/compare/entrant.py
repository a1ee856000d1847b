"""One run while it takes turns: its job, and what has been measured of it."""

import statistics
from dataclasses import asdict, replace

from hvdgluon.errors import JobError
from hvdgluon.launch.trace.timeline import Trace
from hvdgluon.tools.measure.compare import figures
from hvdgluon.tools.measure.compare.disturbance import Disturbance
from hvdgluon.tools.measure.compare.figures import Turn
from hvdgluon.tools.measure.compare.results import RunResult
from hvdgluon.tools.measure.compare.workload import ProgressListener, ScriptEndedError, Workload
from hvdgluon.tools.measure.connection import Message
from hvdgluon.tools.measure.contenders import ELASTIC_PERIOD, Contender
from hvdgluon.tools.measure.live_job import LiveJob

_TURN_SECONDS = 0.25
_TURNS_IN_A_SCRIPT = 16
_SPLIT_STEPS, _SPLIT_ATTEMPTS = range(3, 17), 3
_MOST_EMPTY_TURNS = 10


class Entrant:
    """`earlier` is what the run has learned before, so that it need not train again."""

    def __init__(self, run: Contender, workload: Workload, earlier: RunResult | None) -> None:
        self.run, self._workload = run, workload
        self.result = earlier or RunResult(**asdict(run))
        self.memory: list[Message] = []
        self._has_learned = earlier is not None
        self._job: LiveJob | None = None
        self._trace: Trace | None = None
        self._turns: list[Turn] = []
        self._quiet: list[float] = []
        self._disturbed: list[float] = []
        self._steps = workload.fewest_steps
        self._length = workload.length_of(run)
        self._splits_left, self._empty_turns = _SPLIT_ATTEMPTS, 0

    @property
    def turn_count(self) -> int:
        return len(self._quiet) + len(self._disturbed)

    def start(self, observer: ProgressListener, trace: Trace | None) -> None:
        """Never raises for the run's own failure, nor does `take_turn`. The result has it."""
        self._trace = trace
        try:
            self._launch(observer)
        except (JobError, ScriptEndedError) as error:
            self._fail(error)

    def take_turn(self) -> None:
        try:
            if self._splits_left and self.turn_count:
                self._split_steps()
            self._time_steps()
        except (JobError, ScriptEndedError) as error:
            self._fail(error)

    def close(self) -> None:
        job, self._job = self._job, None
        if job:
            job.close()

    def _launch(self, observer: ProgressListener) -> None:
        self._job = job = self._workload.launch(self.run, self._trace)
        answers, learned = self._workload.warm_up(job, observer, not self._has_learned)
        self.memory, self._has_learned = [answer["memory"] for answer in answers], True
        self.result = replace(self.result, threads=self._workload.threads_of(self.run), **learned)
        if self.result.error:
            self.close()

    def _time_steps(self) -> None:
        seconds = 0 if self.run.is_synchronous or self._length else _TURN_SECONDS
        whole_periods = -self._steps % ELASTIC_PERIOD if self.run.mode == "easgd" else 0
        turn, is_quiet = self._ask({"steps": self._steps + whole_periods, "seconds": seconds})
        if (rate := figures.rate_of(self.run, turn)) is None:
            self._steps, self._empty_turns = self._steps + 2, self._empty_turns + 1
            if self._empty_turns > _MOST_EMPTY_TURNS + self.turn_count:
                raise JobError("The script evaluates too often to be timed. Give it longer epochs.")
            return
        self._turns.append(turn)
        (self._quiet if is_quiet else self._disturbed).append(rate)
        batch = sum(statistics.fmean(own["samples"]) for own in turn if own["samples"])
        if self.run.is_synchronous or self._length:
            fitting = round(_TURN_SECONDS * rate / batch)
            most = self._length // _TURNS_IN_A_SCRIPT if self._length else fitting
            self._steps = max(self._workload.fewest_steps, min(fitting, most))
        batches = (sum(statistics.fmean(o["samples"] or [0]) for o in t) for t in self._turns)
        self.result = replace(
            self.result,
            **figures.speed_figures(self._quiet, self._disturbed, statistics.median(batches)),
            **figures.traffic(self.run, self._turns),
            path=turn[0]["path"],
            timing="turns",
            staleness=self.result.staleness if self.result.history else figures.staleness_of(turn),
        )

    def _split_steps(self) -> None:
        steps = min(max(self._steps, _SPLIT_STEPS[0]), _SPLIT_STEPS[-1])
        steps = steps if self.run.is_synchronous else 2 * ELASTIC_PERIOD
        turn, is_quiet = self._ask({"steps": steps, "split": True, "lead_in": 1})
        self._splits_left = 0 if is_quiet and turn[0]["parts"] else self._splits_left - 1
        if parts := figures.time_spent(self.run, turn, self._workload.only_updates(self.run)):
            self.result = replace(self.result, time_ms=parts, compute_ms=parts["compute"])

    def _ask(self, order: Message) -> tuple[Turn, bool]:
        """The answers, and whether the machine was quiet. A script that ends starts again."""
        order = {"do": "run", "wait": "loss", "lead_in": self._workload.lead_in, **order}
        try:
            return self._ask_job(order)
        except ScriptEndedError as end:
            self._length = self._workload.steps_after_warm_up(end)
            self.close()
            self._trace = None
            self._launch(ProgressListener())
            return self._ask_job(order | {"steps": max(1, min(order["steps"], self._length - 1))})

    def _ask_job(self, order: Message) -> tuple[Turn, bool]:
        assert self._job is not None
        disturbance = None if self._workload.cluster else Disturbance()
        answers = self._job.ask(order, ScriptEndedError.listen)
        is_quiet = not (disturbance and disturbance.has_occurred())
        return self._workload.counted(self.run, answers), is_quiet

    def _fail(self, error: JobError | ScriptEndedError) -> None:
        self.close()
        reason = self._workload.explain(error) if isinstance(error, ScriptEndedError) else error
        self.result = RunResult(**asdict(self.run), error=str(reason))
