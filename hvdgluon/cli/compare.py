"""`hvdgluon compare`."""

import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from hvdgluon.cli import hosts as on
from hvdgluon.cli import lab
from hvdgluon.cli.run import TracePath
from hvdgluon.errors import UsageError
from hvdgluon.tools.lists import parse_counts, split_names

_HOST_OPTIONS = (
    "--launcher",
    "-H",
    "--ssh-options",
    "--remote-python",
    "--interface",
    "--sync-dst-dir",
)
_MODEL_DEFAULTS: dict[str, Any] = {
    "model": "mlp",
    "data": "digits",
    "epochs": 10,
    "batch_size": 64,
    "learning_rate": 0.03,
    "seed": 0,
}


def _unwind_on_hangup() -> None:
    """A closed terminal then leaves a report, and no temporary files. `nohup` is respected."""

    def leave(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # the shell sends a second one
        sys.exit(128 + number)

    if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
        signal.signal(signal.SIGHUP, leave)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def compare(
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="[COMMAND...]", help="Your script, such as: python train.py"),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            help="mlp, cnn, deep, wide, lstm, recommender, a GluonCV classifier, or "
            "module:function. [default: mlp]"
        ),
    ] = None,
    data: Annotated[
        str | None,
        typer.Option(
            help="digits, fashion-mnist, mnist, cifar10, a .npz or .rec file, an image folder, "
            "or module:function. [default: digits]"
        ),
    ] = None,
    workers: Annotated[str, typer.Option(help="Comma list of worker counts, such as 1,2,4.")] = "2",
    servers: Annotated[str, typer.Option(help="Comma list of server counts.")] = "1",
    bandwidth: lab.Bandwidth = None,
    latency: lab.Latency = None,
    jitter: lab.Jitter = None,
    loss: lab.Loss = None,
    modes: Annotated[
        str,
        typer.Option(
            help="Comma list of sync, server-update, compression (or fp16, powersgd, 2bit), "
            "async, easgd and redis; or all."
        ),
    ] = "sync",
    straggler: Annotated[
        float, typer.Option(metavar="TIMES", help="Make one worker compute this much slower.")
    ] = 1,
    stock: Annotated[bool, typer.Option(help="Whether sync includes the stock trainers.")] = True,
    sync_batch_norm: Annotated[
        bool,
        typer.Option(
            "--sync-batch-norm", help="Also run with batch norm across ranks, and show its cost."
        ),
    ] = False,
    epochs: Annotated[
        int | None, typer.Option(help="Passes over the training data. [default: 10]")
    ] = None,
    batch_size: Annotated[
        int | None,
        typer.Option(help="The global batch, over all workers. [default: 64, or a script's own]"),
    ] = None,
    lr: Annotated[
        float | None, typer.Option(help="Learning rate of SGD with momentum. [default: 0.03]")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(help="Fixes the initial weights and the batches. [default: 0]")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(help="The fewest of a script's updates to time. [default: 30]")
    ] = None,
    warm_up: Annotated[
        int | None, typer.Option(help="A script's updates before those. [default: 5]")
    ] = None,
    samples: Annotated[
        int | None,
        typer.Option(help="One worker's samples in an update of a script. [default: counted]"),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(
            help="Seconds that a run's start or turn may take. [default: 600 for a script]"
        ),
    ] = None,
    budget: Annotated[
        float, typer.Option(metavar="SECONDS", help="For more turns, while the leader is unclear.")
    ] = 30,
    memory: Annotated[
        float | None,
        typer.Option(
            metavar="GB", help="For the runs that are alive together. [default: half the free]"
        ),
    ] = None,
    out: Annotated[Path, typer.Option(help="Folder for results.json and report.html.")] = Path(
        "results"
    ),
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Measure again the runs that --out already holds.")
    ] = False,
    trace: TracePath = None,
    launcher: on.LauncherName = None,
    hosts: on.Hosts = None,
    ssh_options: on.SshOptions = None,
    remote_python: on.RemotePython = None,
    interface: on.Interface = None,
    sync_dst_dir: on.SyncFolder = None,
) -> None:
    """Run your script, or a built-in model, in each setting, and say which suits it.

    The options of the links take comma lists, in which `none` leaves a property out.

    Example: hvdgluon compare --workers 2,4 -- python train.py
    """
    from hvdgluon.tools.measure.compare.built_in import BuiltInWorkload, defaults_of
    from hvdgluon.tools.measure.compare.comparison import run_comparison
    from hvdgluon.tools.measure.compare.heats import Limits
    from hvdgluon.tools.measure.compare.progress import shown_progress
    from hvdgluon.tools.measure.compare.results import REPORT_FILE, RESULTS_FILE
    from hvdgluon.tools.measure.compare.scripted import ScriptWorkload
    from hvdgluon.tools.measure.compare.settings import Script, Training, parse_modes, plan_runs
    from hvdgluon.tools.measure.compare.table import print_table

    of_model = _given(model=model, data=data, epochs=epochs, lr=lr, seed=seed)
    of_script = _given(steps=steps, warm_up=warm_up, samples=samples)
    if unused := next(iter(of_model if command else of_script), None):
        cure = "Pass it to the script" if command else "Add one, as in `-- python train.py`"
        raise UsageError(
            f"--{unused.replace('_', '-')} is for {'built-in models' if command else 'a script'}. "
            f"{cure}, or leave it out."
        )
    common = _given(batch_size=batch_size, straggler=straggler)
    workload: Callable[..., Any]
    if command:
        workload = partial(ScriptWorkload, Script(command, **of_script, **common))
    else:
        of_model = defaults_of(model) | of_model
        of_model |= _given(learning_rate=of_model.pop("lr", None))
        workload = partial(BuiltInWorkload, Training(**_MODEL_DEFAULTS | of_model | common))
    limits = Limits(budget, memory)
    links = lab.links_of(bandwidth=bandwidth, latency=latency, jitter=jitter, loss=loss)
    reach = (launcher, hosts, ssh_options, remote_python, interface, sync_dst_dir)
    cluster = on.cluster_of(*reach, in_lab=any(link.texts for link in links))
    typed = zip(_HOST_OPTIONS, reach, strict=True)
    host_options = [word for flag, value in typed if value is not None for word in (flag, value)]
    runs = plan_runs(
        parse_counts("--workers", workers),
        parse_counts("--servers", servers),
        links,
        parse_modes(split_names("--modes", modes)),
        stock=stock,
        cluster=cluster,
        sync_batch_norm=sync_batch_norm,
    )
    _unwind_on_hangup()
    with shown_progress(1 if command else (_MODEL_DEFAULTS | of_model)["epochs"]) as observer:
        chosen = workload(runs, cluster, timeout, host_options)
        results = run_comparison(
            chosen, out, limits=limits, fresh=fresh, observer=observer, trace=trace
        )
    typer.echo(f"Wrote {out / RESULTS_FILE} and {out / REPORT_FILE}")
    print_table(results)
    # A stock trainer's failure is a finding of the comparison; any other is its own failure.
    if any(run.error and not run.stock for run in results.runs):
        raise typer.Exit(1)
