"""Comparing on a user's script."""

import statistics
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hvdgluon.launch.trace.timeline import Trace
from hvdgluon.tools.measure.check.runs import check_script
from hvdgluon.tools.measure.compare.figures import figures_of
from hvdgluon.tools.measure.compare.results import Results, RunResult
from hvdgluon.tools.measure.compare.settings import Script
from hvdgluon.tools.measure.compare.workload import ProgressListener, Workload
from hvdgluon.tools.measure.contenders import Contender
from hvdgluon.tools.measure.laps import Laps
from hvdgluon.tools.measure.script.job import check_command, watch
from hvdgluon.tools.measure.script.protocol import About, Orders


class ScriptWorkload(Workload):
    def __init__(self, script: Script, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        check_command(script.command, self.cluster)
        self._script = script
        self._about = About()

    def validate(self, folder: Path) -> None:
        self._scratch = folder

    def plan(self, observer: ProgressListener) -> Results:
        observer.say("Checking the script, at one rank and at two.")
        script = self._script
        outcome, about = check_script(
            script.command,
            self._scratch,
            workers=self.most_workers,
            cluster=self.cluster,
            timeout=self.timeout,
        )
        if outcome.findings:
            observer.say(outcome.paragraphs()[0])
        self._about, asked = about, self.runs
        self.runs = _suitable(asked, about)
        notes = self.notes(script.steps, "Raise --steps.")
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
        # Format 1 has such a script's times with every worker running all of it.
        way = "-split" if about.written_for == "one process" else ""
        script = replace(script, written_for=about.written_for, device=about.device)
        return Results(
            None,
            about.parameters,
            checked_steps=0,
            fingerprint=about.sources and about.sources + way,
            notes=notes,
            script=replace(script, counting=counting),
            check=outcome,
            **self.machine(),
        )

    def measure(
        self, run: Contender, folder: Path, observer: ProgressListener, trace: Trace | None = None
    ) -> RunResult:
        script, about = self._script, self._about
        is_plain = about.written_for == "one process"
        as_written = run.stock and (run.backend != "local" or is_plain)
        orders = Orders(
            "time",
            run,
            script.steps,
            script.warm_up,
            replaces="nothing" if as_written else "all" if is_plain else "stock",
            straggler=script.straggler,
            keeps_trainer=about.mode != "sync",
        )
        watched = watch(
            script.command,
            orders,
            self._scratch,
            self.env_of(run),
            self.cluster,
            self.timeout,
            trace,
        )
        observer.end_epoch()
        if watched.error:
            return RunResult(**asdict(run), error=watched.error)
        ranks = [Laps(**messages[-1]["laps"]) for messages in watched.of_kind("laps")]
        if is_plain and not as_written:  # every rank has seen the whole batch
            ranks = [replace(one, samples=[n / run.workers for n in one.samples]) for one in ranks]
        if each := script.samples or (script.batch_size or 0) / run.workers:
            ranks = [replace(laps, samples=[each] * len(laps.samples)) for laps in ranks]
        global_batch = sum(statistics.fmean(laps.samples) for laps in ranks)
        figures = figures_of(run, ranks, global_batch)
        return RunResult(**asdict(run), **figures, threads=self.threads_of(run))


def _suitable(runs: list[Contender], about: About) -> list[Contender]:
    """A script has one stock engine at most, and an asynchronous one needs servers."""
    own = [run for run in runs if not run.stock or run.backend == about.written_for]
    if about.written_for == "one process":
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
