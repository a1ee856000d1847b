"""Comparing on a user's script."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvdgluon.launch.trace.timeline import Trace
from hvdgluon.tools.measure.check.runs import Check
from hvdgluon.tools.measure.compare.figures import FEWEST_TURNS
from hvdgluon.tools.measure.compare.results import Results
from hvdgluon.tools.measure.compare.settings import Script
from hvdgluon.tools.measure.compare.workload import ProgressListener, ScriptEndedError, Workload
from hvdgluon.tools.measure.connection import Message
from hvdgluon.tools.measure.contenders import Contender
from hvdgluon.tools.measure.live_job import LiveJob
from hvdgluon.tools.measure.script.job import NEVER_TRAINS, ScriptJob, check_command
from hvdgluon.tools.measure.script.protocol import About, Orders

_USUAL_TIMEOUT_SECONDS = 600  # a script whose ranks make different calls waits for ever


class ScriptWorkload(Workload):
    def __init__(self, script: Script, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        check_command(script.command, self.cluster)
        self._script = script
        self._about = About()
        self.fewest_steps, self.lead_in = math.ceil(script.steps / FEWEST_TURNS), 1

    def validate(self, scratch: Path) -> None:
        self._scratch = scratch

    def plan(self, observer: ProgressListener) -> Results:
        observer.say("Checking the script, at one rank and at two.")
        script = self._script
        timeout = self.timeout or _USUAL_TIMEOUT_SECONDS
        check = Check(script.command, self._scratch, self.most_workers, None, self.cluster, timeout)
        outcome, about = check.run(tries_mends=False)
        if outcome.findings:
            observer.say(outcome.paragraphs()[0])
        self._about, asked = about, self.runs
        self.runs = _suitable(asked, about)
        notes = self.notes()
        if about.written_for == "one process":
            notes.append(
                "The script is written for one process, so it ran as under `hvdgluon run "
                "--drop-in`. That takes the script's own steps, and has no other modes."
            )
        if about.mode != "sync":
            notes.append("The script trains asynchronously, so it ran only so, on the kvstore.")
        counting = about.counting
        if script.samples or script.batch_size:
            whose = "each worker" if script.samples else "all workers together"
            counting = f"{script.samples or script.batch_size} an update for {whose}, as given"
        elif counting:
            counting += ". --samples or --batch-size gives another count"
        script = replace(
            script, written_for=about.written_for, device=about.device, mode=about.mode
        )
        return Results(
            None,
            about.parameters,
            checked_steps=0,
            fingerprint=about.sources,
            notes=notes,
            script=replace(script, counting=counting),
            check=outcome,
            **self.machine(),
        )

    def launch(self, run: Contender, trace: Trace | None) -> LiveJob:
        script = self._script
        as_written = run.stock and (run.backend != "local" or self._is_plain)
        orders = Orders(
            "time",
            run,
            script.warm_up,
            replaces="nothing" if as_written else "all" if self._is_plain else "stock",
            straggler=script.straggler,
            keeps_trainer=self._about.mode != "sync",
        )
        env, timeout = self.env_of(run), self.timeout or _USUAL_TIMEOUT_SECONDS
        return ScriptJob(script.command, orders, self._scratch, env, self.cluster, timeout, trace)

    def warm_up(
        self, job: LiveJob, observer: ProgressListener, learns: bool
    ) -> tuple[list[Message], dict[str, Any]]:
        assert isinstance(job, ScriptJob)
        answers = job.ask(job.first_order, ScriptEndedError.listen)
        observer.end_epoch()
        return answers, {}

    def length_of(self, run: Contender) -> int | None:
        steps = self._about.steps
        return steps and max(1, steps // (1 if self._is_plain else run.workers))

    def steps_after_warm_up(self, end: ScriptEndedError) -> int:
        if (steps := end.updates - self._script.warm_up) < self._script.steps:
            raise end
        return steps

    def explain(self, end: ScriptEndedError) -> str:
        if not end.updates:
            return NEVER_TRAINS
        return (
            f"The script ended early, after {end.updates} of {self._script.warm_up} + "
            f"{self._script.steps} updates. Give it more epochs, or lower --steps or --warm-up."
        )

    def counted(self, run: Contender, answers: list[Message]) -> list[Message]:
        each = self._script.samples or (self._script.batch_size or 0) / run.workers
        parts = run.workers if self._is_plain else 1  # every rank has seen the whole batch
        return [own | {"samples": [each or n / parts for n in own["samples"]]} for own in answers]

    def only_updates(self, run: Contender) -> bool:
        return self._is_plain or super().only_updates(run)

    @property
    def _is_plain(self) -> bool:
        return self._about.written_for == "one process"


def _suitable(runs: list[Contender], about: About) -> list[Contender]:
    """A script has one stock engine at most, and an asynchronous one needs servers."""
    own = [run for run in runs if not run.stock or run.backend == about.written_for]
    if about.written_for == "one process" or (about.has_module and about.mode == "sync"):
        return [run for run in own if run.mode == "sync" and not run.sync_batch_norm]
    if about.mode == "sync":
        return own
    changed = []
    for run in own:
        if run.backend == "kvstore" and not run.sync_batch_norm:
            family = run.family if run.stock else f"hvdgluon-{about.mode}"
            name = run.name.replace(run.family, family, 1)
            changed.append(replace(run, name=name, mode=about.mode))
    return list(dict.fromkeys(changed))
