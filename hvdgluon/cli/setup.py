"""`hvdgluon setup`."""

from typing import Annotated

import typer

PLAIN_PERCENT_STEP = 20


def setup(
    force: Annotated[
        bool, typer.Option("--force", help="Build again, even if Horovod works or is cached.")
    ] = False,
    cuda: Annotated[
        bool, typer.Option("--cuda", help="Install MXNet's CUDA build and NVIDIA's libraries.")
    ] = False,
) -> None:
    """Build Horovod against the installed MXNet, and prove it with a real allreduce."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

    from hvdgluon.tools.install.environment import set_up
    from hvdgluon.tools.install.mxnet_wheel import gpu_note

    console = Console(markup=False, highlight=False, soft_wrap=True)
    columns = (BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    shown: set[str] = set()

    def report(stage: str, percent: int | None) -> None:
        if stage not in shown:
            shown.add(stage)
            console.print(stage)
            for task in progress.task_ids:
                progress.remove_task(task)
            progress.add_task(stage, total=None if percent is None else 100)
        if percent is None:
            return
        progress.update(progress.task_ids[0], completed=percent)
        # A log file cannot show a moving bar.
        if not console.is_terminal and percent >= PLAIN_PERCENT_STEP:
            line = f"  {percent - percent % PLAIN_PERCENT_STEP}%"
            if line not in shown:
                shown.add(line)
                console.print(line)

    with progress:
        outcome = set_up(report, force=force, cuda=cuda)
    console.print(outcome, style="green")
    if note := gpu_note():
        console.print(note, style="yellow")
