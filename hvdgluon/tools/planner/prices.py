"""What each setting costs, and whether a GPU would pay on the servers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from hvdgluon.tools.planner.model import Prediction, Problem, predict
from hvdgluon.units import format_bandwidth


@dataclass(frozen=True)
class Prices:
    """For one host and one hour."""

    worker: float
    server: float
    gpu_server: float


@dataclass(frozen=True)
class Cost:
    architecture: str
    servers: int
    samples_per_second: float
    per_hour: float
    per_million_samples: float


@dataclass(frozen=True)
class GpuVerdict:
    justified: bool
    reason: str


def rank_by_cost(
    problem: Problem, workers: int, prices: Prices, also: Iterable[int] = ()
) -> list[Cost]:
    """The cheapest first. Dedicated servers appear at their best number, and at those of `also`."""
    best = _cheapest_dedicated(problem, workers, prices.worker, prices.server).servers
    counts = {best, max(1, best // 2), 2 * best, *also}
    settings = [predict(problem, "allreduce", workers), predict(problem, "colocated", workers)]
    settings += [predict(problem, "dedicated", workers, count) for count in sorted(counts)]
    costs = [_cost(setting, prices.worker, prices.server) for setting in settings]
    return sorted(costs, key=lambda cost: cost.per_million_samples)


def judge_gpu_servers(problem: Problem, workers: int, prices: Prices | None) -> GpuVerdict:
    """A GPU gets the benefit of the doubt: it sums and updates in no time."""
    # The update and the server's link both shrink with more servers, so one server tells for all.
    seconds = predict(problem, "dedicated", workers, 1).seconds
    ratio = seconds["server update"] / seconds["server link"]
    if ratio <= 1:
        percent = float(f"{100 * ratio:.2g}")  # first, or 100 would be 1e+02
        return GpuVerdict(
            False,
            f"No. With any number of servers, summing and updating take {percent:g}% of the "
            "time that a server's link needs, and overlap with it. They would set the pace only "
            f"on links above {format_bandwidth(float(f'{8 * problem.link / ratio:.2g}'))}.",
        )
    slow = f"Summing and updating take {ratio:,.1f} times as long as a server's link needs."
    if prices is None:
        return GpuVerdict(
            False, f"Perhaps. {slow} Give prices to weigh a GPU against more servers."
        )
    plain = _cheapest_dedicated(problem, workers, prices.worker, prices.server)
    instant = replace(problem, sum_rate=math.inf, update_rate=math.inf)
    gpu = _cheapest_dedicated(instant, workers, prices.worker, prices.gpu_server)
    justified = gpu.per_million_samples < plain.per_million_samples
    return GpuVerdict(
        justified,
        f"{'Yes' if justified else 'No'}. {slow} A million samples cost at best "
        f"{gpu.per_million_samples:.4g} on GPU servers ({gpu.servers}), and "
        f"{plain.per_million_samples:.4g} on plain ones ({plain.servers}).",
    )


def _cheapest_dedicated(problem: Problem, workers: int, worker: float, server: float) -> Cost:
    def cost(servers: int) -> Cost:
        return _cost(predict(problem, "dedicated", workers, servers), worker, server)

    # Beyond this, neither their links nor their updates are slower than a worker's link.
    seconds = predict(problem, "dedicated", workers, 1).seconds
    most = max(workers, math.ceil(seconds["server update"] / seconds["worker link"]))
    # Every count up to 100, then steps of a hundredth.
    counts = {workers, most, *(round(1.01**n) for n in range(int(math.log(most, 1.01)) + 1))}
    return min(map(cost, sorted(counts)), key=lambda found: found.per_million_samples)


def _cost(setting: Prediction, worker: float, server: float) -> Cost:
    rented = setting.servers if setting.architecture == "dedicated" else 0
    hourly, speed = setting.workers * worker + rented * server, setting.samples_per_second
    return Cost(setting.architecture, setting.servers, speed, hourly, hourly / speed / 3600 * 1e6)
