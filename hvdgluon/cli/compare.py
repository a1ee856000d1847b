"""`hvdgluon compare`."""

from pathlib import Path
from typing import Annotated

import typer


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
        standard_runs(workers, servers),
        out,
        timeout=timeout,
        progress=lambda line: typer.echo(line, err=True),
    )
    print_table(results)
    typer.echo(f"Wrote {out / RESULTS_FILE}")
    # A stock trainer's failure is a finding of the comparison; any other is its own failure.
    if any(run.error and not run.stock for run in results.runs):
        raise typer.Exit(1)
