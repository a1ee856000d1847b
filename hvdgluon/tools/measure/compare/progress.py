"""How far a comparison has come: a bar on a terminal, and a line for each run anywhere."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from hvdgluon.tools.measure.compare.results import RunResult
from hvdgluon.tools.measure.compare.workload import ProgressListener
from hvdgluon.tools.measure.contenders import Contender


class _Shown(ProgressListener):
    def __init__(self, bar: progress.Progress, epochs: int) -> None:
        self._bar, self._epochs = bar, epochs
        self._task = bar.add_task("preparing", total=None)

    def say(self, text: str) -> None:
        self._bar.console.print(text, soft_wrap=True)

    def start(self, run: Contender, done: int, total: int) -> None:
        label = f"[{done + 1}/{total}] {run.name}"
        position = {"completed": done * self._epochs, "total": total * self._epochs}
        self._bar.update(self._task, description=label, **position)  # type: ignore[arg-type]
        if self._bar.disable:
            self.say(label)

    def end_epoch(self) -> None:
        self._bar.advance(self._task)

    def end(self, run: RunResult) -> None:
        accuracy = "" if run.accuracy is None else f", {run.accuracy:.1%}"
        figures = "failed" if run.error else f"{run.step_ms:.2f} ms a step{accuracy}"
        self.say(f"{run.name}: {figures}")


@contextmanager
def shown_progress(epochs: int) -> Iterator[ProgressListener]:
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=1,  # drawing takes time from the run that is being timed
    )
    if bar.disable:  # even then, some versions of Rich print an empty line on leaving
        yield _Shown(bar, epochs)
        return
    with bar:
        yield _Shown(bar, epochs)
