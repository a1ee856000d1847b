"""The training benchmark: every contender on every model and optimizer."""

import statistics
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

from hvdgluon.errors import JobError, UsageError, require_at_least
from hvdgluon.tools.measure.bench.contenders import kind_of
from hvdgluon.tools.measure.bench.memory import Memory, measure_memory
from hvdgluon.tools.measure.bench.settings import OPTIMIZERS, Settings
from hvdgluon.tools.measure.bench.turns import Arena, Spread, Timing, Turn, speed_up, spread
from hvdgluon.tools.measure.connection import Message
from hvdgluon.tools.measure.contenders import Contender

FASTEST_STOCK = "fastest-stock"


@dataclass
class Row:
    name: str
    kind: str
    backend: str
    servers: int
    model: str
    """The case's, or the variant of it that this contender needs."""
    path: str | None
    step_ms: Spread | None
    speed_up: dict[str, Spread | None]
    rounds: list[Turn]
    error: str | None
    bytes_sent: list[float] | None
    bytes_received: list[float] | None
    memory: Memory | None = None


@dataclass(frozen=True)
class Case:
    model: str
    optimizer: str
    shape: Sequence[int]
    batch_size: int
    fastest_stock: str | None
    rows: list[Row]


def plan_workloads(
    models: Sequence[str], optimizers: Sequence[str], batch_size: int, shape: Sequence[int] | None
) -> list[Message]:
    """The orders that set up each case. A bad model fails here, before any job starts."""
    require_at_least("--batch-size", batch_size, 1)
    if unknown := [name for name in optimizers if name not in OPTIMIZERS]:
        raise UsageError(f"--optimizer takes {' or '.join(OPTIMIZERS)}, not {unknown[0]!r}.")
    # Slow, so after the quick checks.
    from hvdgluon.models import USUAL_CLASSES, build_model, is_built_in, usual_shape

    workloads = []
    for model in models:
        sample = tuple(shape or usual_shape(model))
        if shape or not is_built_in(model):
            build_model(model, sample, USUAL_CLASSES)
        common = {
            "model": model,
            "shape": sample,
            "classes": USUAL_CLASSES,
            "batch_size": batch_size,
        }
        workloads += [
            {"do": "train", **common, "optimizer": name, "optimizer_params": OPTIMIZERS[name]}
            for name in optimizers
        ]
    return workloads


def choose_baselines(names: Sequence[str], contenders: Sequence[Contender]) -> list[str]:
    known = [contender.name for contender in contenders]
    if any(kind_of(contender) == "stock" for contender in contenders):
        known.insert(0, FASTEST_STOCK)
    if unknown := [name for name in names if name not in known]:
        raise UsageError(f"--baseline {unknown[0]} is not in this run. Use: {', '.join(known)}.")
    return list(names) or known[:1]


def run_cases(
    workloads: Sequence[Message],
    contenders: Sequence[Contender],
    settings: Settings,
    baselines: Sequence[str],
    memory_steps: int | None,
) -> Generator[Case, None, None]:
    """Yields each case when it is complete. Close the iterator, which ends the jobs."""
    with closing(Arena(contenders, settings)) as arena:
        for workload in workloads:
            untimed = {contender.name: Timing() for contender in contenders}
            timings = arena.time(workload) if settings.rounds else untimed
            case = summarize(workload, contenders, timings, baselines)
            if memory_steps:
                arena.close()
                for contender, row in zip(contenders, case.rows, strict=True):
                    if row.error:
                        continue
                    try:
                        row.memory = measure_memory(contender, workload, settings, memory_steps)
                    except JobError as error:
                        row.error = str(error)
            yield case


def summarize(
    workload: Message,
    contenders: Sequence[Contender],
    timings: dict[str, Timing],
    baselines: Sequence[str],
) -> Case:
    from hvdgluon.tools.measure.variants import model_for  # imports MXNet, which is slow

    model = workload["model"]
    step_ms = {name: spread(timing.figures) for name, timing in timings.items()}
    stock = [
        (ms.median, c.name) for c in contenders if kind_of(c) == "stock" and (ms := step_ms[c.name])
    ]
    fastest = min(stock)[1] if stock else None
    references = {FASTEST_STOCK: timings[fastest] if fastest else Timing(), **timings}
    rows = []
    for contender in contenders:
        timing = timings[contender.name]
        rows.append(
            Row(
                contender.name,
                kind_of(contender),
                contender.backend,
                contender.servers,
                model=model if kind_of(contender) == "external" else model_for(contender, model),
                path=timing.path,
                step_ms=step_ms[contender.name],
                speed_up={name: speed_up(timing, references[name]) for name in baselines},
                rounds=timing.rounds,
                error=timing.error,
                bytes_sent=_median_by_rank([turn.bytes_sent for turn in timing.rounds]),
                bytes_received=_median_by_rank([turn.bytes_received for turn in timing.rounds]),
            )
        )
    described = {key: workload[key] for key in ("model", "optimizer", "shape", "batch_size")}
    return Case(**described, fastest_stock=fastest, rows=rows)


def _median_by_rank(rounds: Sequence[list[float] | None]) -> list[float] | None:
    counted = [by_rank for by_rank in rounds if by_rank is not None]
    return [statistics.median(own) for own in zip(*counted, strict=True)] or None
