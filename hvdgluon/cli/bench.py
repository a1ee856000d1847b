"""`hvdgluon bench`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from hvdgluon.cli import lab
from hvdgluon.errors import UsageError, require_at_least
from hvdgluon.launch.lab.link import Link
from hvdgluon.tools.lists import parse_counts, split_names
from hvdgluon.tools.measure.bench.settings import SWEEP_SIZES, Settings, parse_sizes
from hvdgluon.tools.outputs import check_writable


def bench(
    model: Annotated[
        str,
        typer.Option(
            help="Comma list of mlp, cnn, deep, wide, huge, lstm, paced[-DEPTH][-first|-last], "
            "recommender[-ROWS][-row-sparse|-dense], GluonCV classifiers or module:function."
        ),
    ] = "mlp",
    optimizer: Annotated[
        str, typer.Option(help="Comma list of sgd (with momentum), adam.")
    ] = "sgd",
    workers: Annotated[int, typer.Option(help="Worker processes of each contender.")] = 2,
    servers: Annotated[
        str, typer.Option(help="Comma list of server counts for the kvstore.")
    ] = "1",
    batch_size: Annotated[int, typer.Option(help="Samples a step on each rank.")] = 32,
    shape: Annotated[
        str | None, typer.Option(help="A sample's shape. Default: one that suits the model.")
    ] = None,
    bandwidth: lab.Bandwidth = None,
    latency: lab.Latency = None,
    jitter: lab.Jitter = None,
    loss: lab.Loss = None,
    load_ms: Annotated[
        float, typer.Option(help="Milliseconds of data loading: a sleep before each batch.")
    ] = 0,
    wait: Annotated[
        str,
        typer.Option(
            help="What a step waits for: all of its work, or only the loss.", metavar="all|loss"
        ),
    ] = "all",
    contenders: Annotated[
        str | None, typer.Option(help="Comma list. Default: every trainer without compression.")
    ] = None,
    external: Annotated[
        list[str] | None, typer.Option(help="NAME=COMMAND: one more contender. May be repeated.")
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(help="Comma list of contenders. Default: fastest-stock.")
    ] = None,
    rounds: Annotated[int, typer.Option(help="Turns that each contender gets.")] = 5,
    seconds: Annotated[float, typer.Option(help="The length of a turn.")] = 0.5,
    steps: Annotated[int | None, typer.Option(help="Steps a turn, in place of --seconds.")] = None,
    warm_up: Annotated[int, typer.Option(help="Untimed steps before the first round.")] = 5,
    memory: Annotated[
        int | None,
        typer.Option(metavar="STEPS", help="Also measure memory over this many steps, job by job."),
    ] = None,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Time the engines alone, over message sizes.")
    ] = False,
    sizes: Annotated[str | None, typer.Option(help=f"For --sweep. Default: {SWEEP_SIZES}.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds that a start or a turn may take.")] = 600,
    json: Annotated[Path | None, typer.Option(help="Write every round to this file.")] = None,
) -> None:
    """Time hvdgluon beside the stock trainers, or the engines over message sizes."""
    from hvdgluon.tools.measure.bench import report
    from hvdgluon.tools.measure.bench.contenders import choose_engines, choose_trainers
    from hvdgluon.tools.measure.bench.sweep import run_sweep
    from hvdgluon.tools.measure.bench.training import choose_baselines, plan_workloads, run_cases

    link = lab.checked(Link.read(bandwidth=bandwidth, latency=latency, jitter=jitter, loss=loss))
    settings = Settings(
        workers, rounds, steps, seconds, warm_up, timeout, load_ms=load_ms, wait=wait, **vars(link)
    )
    names = split_names("--contenders", contenders)
    server_counts = list(dict.fromkeys(parse_counts("--servers", servers)))
    if memory is None:
        require_at_least("Without --memory, --rounds", rounds, 1)
    else:
        require_at_least("--memory", memory, 1)
    if json:
        check_writable(json, option="--json")

    if sweep:
        changed = (model, optimizer, load_ms, wait) != ("mlp", "sgd", 0, "all")
        if external or baseline or memory or shape or changed:
            raise UsageError(
                "--sweep trains nothing. Leave out --model, --optimizer, --shape, --external, "
                "--load-ms, --wait, --baseline and --memory."
            )
        engines = choose_engines(names, server_counts)
        points = []
        with closing(run_sweep(parse_sizes(sizes or SWEEP_SIZES), engines, settings)) as measured:
            for point in measured:
                typer.echo(f"{point.name}: {point.bytes:,} bytes", err=True)
                points.append(point)
                if json:
                    report.write_report(json, settings, "sweep", points)
        report.print_sweep(points, engines, settings)
        raise typer.Exit(int(any(point.error for point in points)))

    if sizes:
        raise UsageError("--sizes is for the message-size sweep. Add --sweep.")
    chosen = choose_trainers(names, server_counts, external or [])
    baselines = choose_baselines(split_names("--baseline", baseline), chosen)
    workloads = plan_workloads(
        split_names("--model", model),
        split_names("--optimizer", optimizer),
        batch_size,
        parse_counts("--shape", shape) if shape else None,
    )
    typer.echo(f"Starting {', '.join(contender.name for contender in chosen)}.", err=True)
    cases = []
    with closing(run_cases(workloads, chosen, settings, baselines, memory)) as finished:
        for case in finished:
            report.print_case(case, settings)
            cases.append(case)
            if json:
                report.write_report(json, settings, "cases", cases)
    # Another trainer's failure is a finding of the benchmark; hvdgluon's is its own failure.
    if any(row.error and row.kind == "hvdgluon" for case in cases for row in case.rows):
        raise typer.Exit(1)
