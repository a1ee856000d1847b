"""`hvdgluon compare`."""

from pathlib import Path
from typing import Annotated

import typer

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
    workers: Annotated[int, typer.Option(help="Worker processes in each distributed run.")] = 2,
    servers: Annotated[int, typer.Option(help="Servers in each kvstore run.")] = 1,
    epochs: Annotated[int, typer.Option(help="Passes over the training data.")] = 10,
    batch_size: Annotated[int, typer.Option(help="The global batch, over all workers.")] = 64,
    lr: Annotated[float, typer.Option(help="Learning rate of SGD with momentum.")] = 0.03,
    seed: Annotated[int, typer.Option(help="Fixes the initial weights and the batches.")] = 0,
    bandwidth: Annotated[str | None, typer.Option(help=BANDWIDTH_HELP)] = None,
    timeout: Annotated[
        float | None, typer.Option(help="Seconds after which a run counts as failed.")
    ] = None,
    out: Annotated[Path, typer.Option(help="Folder for results.json.")] = Path("results"),
) -> None:
    """Train one model alone, with both stock trainers, and with hvdgluon on both engines."""
    from hvdgluon.compare.comparison import run_comparison
    from hvdgluon.compare.results import RESULTS_FILE
    from hvdgluon.compare.settings import Training, standard_runs
    from hvdgluon.compare.table import print_table

    results = run_comparison(
        Training(model, data, epochs, batch_size, lr, seed),
        standard_runs(workers, servers, one_host=bandwidth is None),
        out,
        timeout=timeout,
        bandwidth=lab_bandwidth(bandwidth),
        progress=lambda line: typer.echo(line, err=True),
    )
    print_table(results)
    typer.echo(f"Wrote {out / RESULTS_FILE}")
    # A stock trainer's failure is a finding of the comparison; any other is its own failure.
    if any(run.error and not run.stock for run in results.runs):
        raise typer.Exit(1)
