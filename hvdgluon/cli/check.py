"""`hvdgluon check`."""

import json as json_text
from pathlib import Path
from typing import Annotated

import typer

from hvdgluon.cli import hosts as on
from hvdgluon.errors import UsageError, require_at_least
from hvdgluon.launch.keeper import scratch_folder
from hvdgluon.tools.outputs import check_writable, write_whole


def check(
    command: Annotated[
        list[str], typer.Argument(metavar="COMMAND...", help="Such as: python train.py --lr 0.1")
    ],
    workers: Annotated[
        int | None,
        typer.Option("--workers", "-n", help="Your real job's size, for which to give factors."),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(help="Watch at least this many updates. [default: 6 to 512, as needed]"),
    ] = None,
    patch: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the mends that held, for `patch -p1`."),
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="For each stretch of a run.")
    ] = 600,
    json: Annotated[bool, typer.Option("--json", help="Print JSON instead.")] = False,
    launcher: on.LauncherName = None,
    hosts: on.Hosts = None,
    ssh_options: on.SshOptions = None,
    remote_python: on.RemotePython = None,
    interface: on.Interface = None,
    sync_dst_dir: on.SyncFolder = None,
) -> None:
    """Tell whether a script is distributed correctly, by watching it at one rank and at two.

    Example: hvdgluon check -- python train.py
    """
    from hvdgluon.tools.measure.check.runs import Check
    from hvdgluon.tools.measure.script.job import check_command
    from hvdgluon.tools.measure.script.protocol import MOST_STEPS

    if workers is not None:
        require_at_least("--workers", workers, 1)
    if steps is not None and not 1 <= steps <= MOST_STEPS:
        raise UsageError(f"--steps must be from 1 to {MOST_STEPS:,}, not {steps}.")
    cluster = on.cluster_of(launcher, hosts, ssh_options, remote_python, interface, sync_dst_dir)
    check_command(command, cluster)
    if not timeout > 0:
        raise UsageError(f"--timeout must be a positive number of seconds, not {timeout}.")
    if patch:
        check_writable(patch, option="--patch")
    with scratch_folder() as scratch:
        outcome, _ = Check(command, Path(scratch), workers, steps, cluster, timeout).run()
    if patch:
        write_whole((outcome.patch or "").encode("latin-1"), patch, option="--patch")
    if json:
        print(json_text.dumps(outcome.as_json(), indent=2))
    else:
        print("\n\n".join(outcome.paragraphs()))
    if outcome.findings or outcome.error:
        raise typer.Exit(1)
