"""`hvdgluon plan`."""

import json as json_text
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from hvdgluon.errors import UsageError
from hvdgluon.tools.lists import parse_counts
from hvdgluon.tools.planner.tables import Tables
from hvdgluon.units import (
    parse_bandwidth,
    parse_count,
    parse_delay,
    parse_price,
    parse_rate,
    parse_seconds,
)

Value = TypeVar("Value")


def _text(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def plan(
    params: Annotated[str | None, _text("COUNT", "Trainable weights, such as 250M.")] = None,
    model: Annotated[str | None, _text("NAME", "Count and time this model here instead.")] = None,
    results: Annotated[
        Path | None,
        typer.Option("--from", metavar="FILE", help="Or take all from a results.json of compare."),
    ] = None,
    step_time: Annotated[
        str | None, _text("TIME", "One worker's step alone, such as 50ms.")
    ] = None,
    data_time: Annotated[str | None, _text("TIME", "To load its batch. Default: 0.")] = None,
    workers: Annotated[str | None, _text("COUNT", "Hosts with one worker each.")] = None,
    bandwidth: Annotated[str | None, _text("RATE", "Each host's link, such as 10Gbit.")] = None,
    servers: Annotated[str | None, _text("COUNT", "Dedicated. Default: those needed.")] = None,
    batch_size: Annotated[str | None, _text("COUNT", "Of one worker. Default: 32.")] = None,
    shape: Annotated[str | None, _text("SIZES", "A sample for --model, as 3,224,224.")] = None,
    largest_layer: Annotated[
        str | None, _text("SHARE", "Its share of the weights. Default: 12.5%.")
    ] = None,
    update_on_kvstore: Annotated[
        bool, typer.Option("--update-on-kvstore", help="Servers update, so their step blocks.")
    ] = False,
    sparse_params: Annotated[
        str | None, _text("COUNT", "Those weights that are in tables with sparse gradients.")
    ] = None,
    touched_rows: Annotated[str | None, _text("COUNT", "Of those, by a worker in a step.")] = None,
    row_width: Annotated[str | None, _text("COUNT", "Weights in a row. Default: 16.")] = None,
    sparse_weights: Annotated[
        bool, typer.Option("--sparse-weights", help="The tables are SparseEmbeddings.")
    ] = False,
    fabric: Annotated[str | None, _text("RATE", "All that the network carries at once.")] = None,
    latency: Annotated[str | None, _text("TIME", "One way, host to host. Default: 50us.")] = None,
    cores: Annotated[str | None, _text("COUNT", "If all hosts share them, as in the lab.")] = None,
    sum_rate: Annotated[str | None, _text("COUNT", "Values a server adds a second.")] = None,
    update_rate: Annotated[str | None, _text("COUNT", "Weights it updates a second.")] = None,
    worker_price: Annotated[str | None, _text("PRICE", "Of a worker's host for an hour.")] = None,
    server_price: Annotated[str | None, _text("PRICE", "Default: a worker's.")] = None,
    gpu_server_price: Annotated[str | None, _text("PRICE", "Default: a worker's.")] = None,
    plot: Annotated[Path | None, _text("FILE", "Draw the curves: .png, .svg or .pdf.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON instead.")] = False,
) -> None:
    """Predict step time, bottleneck and cost for allreduce and for parameter servers."""
    from hvdgluon.tools.planner import measured
    from hvdgluon.tools.planner.plan import make_plan
    from hvdgluon.tools.planner.prices import Prices
    from hvdgluon.tools.planner.text import print_plan

    if [params, model or None, results].count(None) != 2:
        raise UsageError("Give one of --params 250M, --model NAME and --from results.json.")
    if shape and not model:
        raise UsageError("--shape describes a sample for --model. Leave it out.")
    if worker_price is None and (server_price, gpu_server_price) != (None, None):
        raise UsageError("A cost needs --worker-price too.")
    parameters = _read("--params", params, parse_count)
    seconds = _read("--step-time", step_time, parse_seconds)
    worker_count = _read("--workers", workers, parse_count)
    server_count = _read("--servers", servers, parse_count)
    link = _read("--bandwidth", bandwidth, _parse_link)
    batch = _read("--batch-size", batch_size, parse_count)
    share = _read("--largest-layer", largest_layer, _parse_share)
    table_weights = _read("--sparse-params", sparse_params, parse_count)
    rows = _read("--touched-rows", touched_rows, parse_count)
    width = _read("--row-width", row_width, parse_count)
    optional: dict[str, Any] = {
        "data_seconds": _read("--data-time", data_time, parse_delay),
        "largest_layer": share,
        "fabric": _read("--fabric", fabric, _parse_link),
        "latency": _read("--latency", latency, parse_delay),
        "cores": _read("--cores", cores, parse_count),
        "sum_rate": _read("--sum-rate", sum_rate, parse_rate),
        "update_rate": _read("--update-rate", update_rate, parse_rate),
    }
    prices = None
    if (hourly := _read("--worker-price", worker_price, parse_price)) is not None:
        plain = _read("--server-price", server_price, parse_price)
        gpu = _read("--gpu-server-price", gpu_server_price, parse_price)
        prices = Prices(hourly, hourly if plain is None else plain, hourly if gpu is None else gpu)

    found = measured.from_file(results, share) if results else measured.Measured()
    worker_count = _needed("--workers 8", worker_count or found.workers)
    link = _needed("--bandwidth 10Gbit", link or found.link)
    if model:  # slow, so after every other check
        sample = parse_counts("--shape", shape) if shape else None
        found = measured.from_model(
            model, sample, batch or int(found.batch_size), timed=not seconds
        )
    found = replace(
        found,
        parameters=_needed("--params 250M", parameters or found.parameters),
        sparse_parameters=table_weights or found.sparse_parameters,
        row_width=width or found.row_width,
        sparse_weights=sparse_weights or found.sparse_weights,
    )
    problem = found.problem(link, batch or found.batch_size)
    if not problem.tables and (rows or width or sparse_weights):
        raise UsageError(
            "--touched-rows, --row-width and --sparse-weights describe tables with sparse "
            "gradients, and none is known. Give their size, as in --sparse-params 16M."
        )
    problem = replace(
        problem,
        step_seconds=_needed("--step-time 50ms", seconds or problem.step_seconds or None),
        update_on_servers=update_on_kvstore,
        tables=problem.tables and _checked_tables(problem.tables, rows, problem.parameters),
        **{name: value for name, value in optional.items() if value is not None},
    )
    made = make_plan(problem, worker_count, server_count, prices, found.notes)
    if plot:
        from hvdgluon.tools.planner.plot import save_plot  # matplotlib is slow to import

        save_plot(made, plot)
    if json:
        print(json_text.dumps(made.as_json(), indent=2, allow_nan=False))
    else:
        print_plan(made)


def _checked_tables(tables: Tables, rows: int | None, parameters: int) -> Tables:
    if tables.parameters > parameters:
        raise UsageError(
            f"--sparse-params is {tables.parameters:,}, but the whole model has {parameters:,} "
            "weights. The tables are part of the model: count them in --params too."
        )
    if tables.row_width > tables.parameters:
        raise UsageError(
            f"A row of {tables.row_width:,.0f} weights is larger than the tables, which have "
            f"{tables.parameters:,}. Give a smaller --row-width."
        )
    touched = _needed("--touched-rows 32", rows or tables.touched_rows or None)
    return replace(tables, touched_rows=min(touched, tables.parameters / tables.row_width))


def _read(option: str, text: str | None, parse: Callable[[str], Value]) -> Value | None:
    try:
        return None if text is None else parse(text)
    except UsageError as error:
        raise UsageError(f"{option}: {error}") from None


def _parse_share(text: str) -> float:
    number, percent = text.strip().removesuffix("%"), text.strip().endswith("%")
    with suppress(ValueError):
        if 0 < (share := float(number) / (100 if percent else 1)) <= 1:
            return share
    raise UsageError(f"{text!r} is not a share above 0 and up to 100%. Give one as 40% or 0.4.")


def _parse_link(text: str) -> float:
    if not 1 <= (bits := parse_bandwidth(text)) <= 1e18:
        raise UsageError(f"No link has a rate of {text!r}. Give one such as 10Gbit.")
    return bits / 8


def _needed(example: str, value: Value | None) -> Value:
    if value is None:
        raise UsageError(f"The plan needs {example.split()[0]}. Add it, as in {example}.")
    return value
