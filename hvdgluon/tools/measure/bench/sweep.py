"""The message-size sweep: how fast each engine sums one array over the ranks."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

from hvdgluon.tools.measure.bench.settings import Settings
from hvdgluon.tools.measure.bench.turns import Arena, Spread, Turn, spread
from hvdgluon.tools.measure.contenders import Contender


@dataclass(frozen=True)
class Point:
    name: str
    servers: int
    bytes: int
    latency_ms: Spread | None
    algorithm_bytes_per_second: float | None
    bus_bytes_per_second: float | None
    rounds: list[Turn]
    error: str | None


def run_sweep(
    sizes: Sequence[int], engines: Sequence[Contender], settings: Settings
) -> Generator[Point, None, None]:
    """Close the iterator, which ends the jobs."""
    # What each link carries, each way, for a byte summed by the best possible allreduce.
    bus_factor = 2 * (settings.workers - 1) / settings.workers
    with closing(Arena(engines, settings)) as arena:
        for size in sizes:
            timings = arena.time({"do": "sum", "bytes": size})
            for engine in engines:
                timing = timings[engine.name]
                latency = spread(timing.figures)
                rate = size * 1000 / latency.median if latency else None
                yield Point(
                    engine.name,
                    engine.servers,
                    size,
                    latency_ms=latency,
                    algorithm_bytes_per_second=rate,
                    bus_bytes_per_second=rate and rate * bus_factor,
                    rounds=timing.rounds,
                    error=timing.error,
                )
