"""Samples a second of synchronous, asynchronous and Redis training, perhaps with a straggler.

The contenders take turns, each as a new job. The straggler is the last rank. It sleeps for the
same time at every step of every contender: --straggler - 1 times the mean time of one worker's
forward and backward pass, measured first with all workers busy and nothing sent.
"""

import argparse
import statistics
from contextlib import closing

from hvdgluon.tools.measure.bench.contenders import start
from hvdgluon.tools.measure.bench.settings import Settings
from hvdgluon.tools.measure.bench.training import plan_workloads
from hvdgluon.tools.measure.bench.turns import spread
from hvdgluon.tools.measure.contenders import CONTENDERS

BATCH, WARM_UP = 32, 10
NAMES = ("sync-kvstore", "sync-horovod", "sync-shared", "async", "easgd", "redis")


def measure(name: str, workload: dict, settings: Settings, delay: float) -> float:
    """Samples a second, in a new job."""
    contender = CONTENDERS[name if name == "floor" else f"hvdgluon-{name.removeprefix('sync-')}"]
    turn = {"do": "run", "straggler_seconds": delay}
    with closing(start(contender, settings)) as job:
        job.ask(workload)
        warm_up = job.ask(turn | {"steps": settings.warm_up})[0]["seconds"]
        if name.startswith("sync"):  # all must stop at the same step
            turn["steps"] = max(1, round(settings.seconds / statistics.median(warm_up)))
        else:
            turn["seconds"] = settings.seconds
        return sum(BATCH / statistics.fmean(rank["seconds"]) for rank in job.ask(turn))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="mlp")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--straggler", type=float, default=1, help="how many times slower")
    parser.add_argument("--seconds", type=float, default=3, help="of each turn")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--contenders", nargs="+", choices=NAMES, default=NAMES)
    args = parser.parse_args()
    settings = Settings(args.workers, args.rounds, None, args.seconds, WARM_UP, timeout=600)
    (workload,) = plan_workloads([args.model], ["adam"], BATCH, (1, 28, 28))
    delay = 0.0
    if args.straggler > 1:
        compute = args.workers * BATCH / measure("floor", workload, settings, 0)
        delay = (args.straggler - 1) * compute
        print(f"forward and backward {1000 * compute:.1f} ms, and a sleep of {1000 * delay:.1f}")
    rounds = [
        {name: measure(name, workload, settings, delay) for name in args.contenders}
        for _ in range(args.rounds)
    ]
    first = args.contenders[0]
    print(f"{'':14}samples/s  against {first}")
    for name in args.contenders:
        rate = statistics.median(rates[name] for rates in rounds)
        ratio = spread([rates[name] / rates[first] for rates in rounds])
        print(f"{name:14}{rate:9,.0f}  {ratio.median:.2f} ({ratio.low:.2f}-{ratio.high:.2f})")


if __name__ == "__main__":
    main()
