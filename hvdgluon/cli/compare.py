"""`hvdgluon compare`."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from hvdgluon.lists import parse_counts, split_names

BANDWIDTH_HELP = "Give each process a host of its own behind a link of this rate, such as 100Mbit."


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


def compare(
    model: Annotated[
        str, typer.Option(help="mlp, cnn, deep, wide, a GluonCV classifier, or module:function.")
    ] = "mlp",
    data: Annotated[
        str,
        typer.Option(
            help="digits, fashion-mnist, mnist, cifar10, a .npz or .rec file, an image folder, "
            "or module:function."
        ),
    ] = "digits",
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
    epochs: Annotated[int, typer.Option(help="Passes over the training data.")] = 10,
    batch_size: Annotated[int, typer.Option(help="The global batch, over all workers.")] = 64,
    lr: Annotated[float, typer.Option(help="Learning rate of SGD with momentum.")] = 0.03,
    seed: Annotated[int, typer.Option(help="Fixes the initial weights and the batches.")] = 0,
    timeout: Annotated[
        float | None, typer.Option(help="Seconds after which a run counts as failed.")
    ] = None,
    out: Annotated[Path, typer.Option(help="Folder for results.json and report.html.")] = Path(
        "results"
    ),
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Measure again the runs that --out already holds.")
    ] = False,
) -> None:
    """Train one model on each engine and setting, and say which suits it."""
    from hvdgluon.compare.comparison import run_comparison
    from hvdgluon.compare.progress import shown_progress
    from hvdgluon.compare.results import REPORT_FILE, RESULTS_FILE
    from hvdgluon.compare.settings import Training, parse_modes, plan_runs
    from hvdgluon.compare.table import print_table

    training = Training(model, data, epochs, batch_size, lr, seed, straggler=straggler)
    links = split_names("--bandwidth", bandwidth) or ["none"]
    runs = plan_runs(
        parse_counts("--workers", workers),
        parse_counts("--servers", servers),
        [None if link.lower() == "none" else lab_bandwidth(link) for link in links],
        parse_modes(split_names("--modes", modes)),
        stock=stock,
    )
    _unwind_on_hangup()
    with shown_progress(epochs) as observer:
        results = run_comparison(
            training, runs, out, timeout=timeout, fresh=fresh, observer=observer
        )
    print_table(results)
    typer.echo(f"\nWrote {out / RESULTS_FILE} and {out / REPORT_FILE}")
    # A stock trainer's failure is a finding of the comparison; any other is its own failure.
    if any(run.error and not run.stock for run in results.runs):
        raise typer.Exit(1)
