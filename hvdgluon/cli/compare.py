"""`hvdgluon compare`."""

import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from hvdgluon.cli import hosts as on
from hvdgluon.cli.run import TracePath
from hvdgluon.errors import UsageError
from hvdgluon.tools.lists import parse_counts, split_names

BANDWIDTH_HELP = "Give each process a host of its own behind a link of this rate, such as 100Mbit."
_MODEL_DEFAULTS: dict[str, Any] = {
    "model": "mlp",
    "data": "digits",
    "epochs": 10,
    "batch_size": 64,
    "learning_rate": 0.03,
    "seed": 0,
}


def lab_bandwidth(text: str | None) -> float | None:
    """Bits a second. A lab that cannot start is one error here, and not a failure in every row."""
    if text is None:
        return None
    from hvdgluon.launch.lab import check_available
    from hvdgluon.launch.spec import JobSpec
    from hvdgluon.units import parse_bandwidth

    bandwidth = parse_bandwidth(text)
    JobSpec(["python"], 1, bandwidth=bandwidth)  # raises if no link can have this rate
    check_available()
    return bandwidth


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
    bandwidth: Annotated[
        str | None, typer.Option(help=f"{BANDWIDTH_HELP} A comma list; none is loopback.")
    ] = None,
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
        int | None, typer.Option(help="A script's updates to time. [default: 30]")
    ] = None,
    warm_up: Annotated[
        int | None, typer.Option(help="A script's updates before those. [default: 5]")
    ] = None,
    samples: Annotated[
        int | None,
        typer.Option(help="One worker's samples in an update of a script. [default: counted]"),
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(help="Seconds after which a run counts as failed.")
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

    Example: hvdgluon compare --workers 2,4 -- python train.py
    """
    from hvdgluon.tools.measure.compare.built_in import BuiltInWorkload, defaults_of
    from hvdgluon.tools.measure.compare.comparison import run_comparison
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
    links = split_names("--bandwidth", bandwidth) or ["none"]
    reach = (launcher, hosts, ssh_options, remote_python, interface, sync_dst_dir)
    cluster = on.cluster_of(*reach, in_lab=any(link.lower() != "none" for link in links))
    runs = plan_runs(
        parse_counts("--workers", workers),
        parse_counts("--servers", servers),
        [None if link.lower() == "none" else lab_bandwidth(link) for link in links],
        parse_modes(split_names("--modes", modes)),
        stock=stock,
        cluster=cluster,
        sync_batch_norm=sync_batch_norm,
    )
    _unwind_on_hangup()
    with shown_progress(1 if command else (_MODEL_DEFAULTS | of_model)["epochs"]) as observer:
        results = run_comparison(
            workload(runs, cluster, timeout), out, fresh=fresh, observer=observer, trace=trace
        )
    print_table(results)
    typer.echo(f"\nWrote {out / RESULTS_FILE} and {out / REPORT_FILE}")
    # A stock trainer's failure is a finding of the comparison; any other is its own failure.
    if any(run.error and not run.stock for run in results.runs):
        raise typer.Exit(1)
