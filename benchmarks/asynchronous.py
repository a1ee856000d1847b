"""Samples a second of synchronous, asynchronous and Redis training, perhaps with a straggler.

The contenders take turns, each as a new job. The straggler is the last rank. It sleeps for the same
time at every step of every contender: --straggler - 1 times the mean time of one worker's forward
and backward pass, measured first with all workers busy and nothing sent.
"""

import argparse
import statistics
import sys
import time
from contextlib import ExitStack
from typing import Any

import hvdgluon as hg
from hvdgluon.launch.own_redis import beside, own_redis

BATCH = 32
CONTENDERS = ("sync-kvstore", "sync-horovod", "sync-shared", "async", "easgd", "redis")


def work(name: str, model: str, delay: float, seconds: float, url: str | None) -> float:
    """This rank's samples a second."""
    import mxnet as mx

    from hvdgluon.models import build_model

    job = hg.init(kvstore="dist_async" if name in ("async", "easgd") else "dist_sync")
    net = build_model(model, (1, 28, 28), 10)
    common = (net.collect_params(), "adam", {"learning_rate": 1e-4})
    trainer: Any = None
    if name in ("async", "redis"):
        trainer = hg.AsyncTrainer(*common, store=url)
    elif name == "easgd":
        trainer = hg.ElasticTrainer(*common, period=4, alpha=0.9 / job.size)
    elif name != "floor":
        trainer = hg.Trainer(*common, shared_memory=name == "sync-shared")
    x, y = mx.nd.random.uniform(shape=(BATCH, 1, 28, 28)), mx.nd.arange(BATCH) % 10
    loss_function = mx.gluon.loss.SoftmaxCrossEntropyLoss()
    loss_function.hybridize()

    def step() -> None:
        with mx.autograd.record():
            loss = loss_function(net(x), y)
        loss.backward()
        mx.nd.waitall()
        time.sleep(delay if job.rank == job.size - 1 else 0)
        if trainer:
            trainer.step(BATCH)

    for _ in range(5):
        step()
    job.barrier()
    started, steps, going = time.perf_counter(), 0, True
    while going:
        step()
        steps += 1
        if not name.startswith("sync"):
            going = time.perf_counter() - started < seconds
        elif steps % 20 == 0:  # all must stop at the same step
            going = job.broadcast(time.perf_counter() - started < seconds)
    rate = steps * BATCH / (time.perf_counter() - started)
    job.barrier()
    return rate


def measure(name: str, args: argparse.Namespace, delay: float) -> float:
    with ExitStack() as stack:
        url = stack.enter_context(own_redis()) if name == "redis" else None
        if url:
            stack.enter_context(beside([sys.executable, "-m", "hvdgluon", "serve", url]))
        backend: Any = "kvstore" if name in ("sync-kvstore", "async", "easgd") else "horovod"
        call = (name, args.model, delay, args.seconds, url)
        return sum(hg.spawn(work, args.workers, backend, args=call, timeout=600))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="mlp")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--straggler", type=float, default=1, help="how many times slower")
    parser.add_argument("--seconds", type=float, default=3, help="of each turn")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    args = parser.parse_args()
    delay = 0.0
    if args.straggler > 1:
        compute = args.workers * BATCH / measure("floor", args, 0)
        delay = (args.straggler - 1) * compute
        print(f"forward and backward {1000 * compute:.1f} ms, and a sleep of {1000 * delay:.1f}")
    rounds = [{n: measure(n, args, delay) for n in args.contenders} for _ in range(args.rounds)]
    first = args.contenders[0]
    print(f"{'':14}samples/s  against {first}")
    for name in args.contenders:
        rate = statistics.median(rates[name] for rates in rounds)
        ratios = sorted(rates[name] / rates[first] for rates in rounds)
        spread = f"({ratios[0]:.2f}-{ratios[-1]:.2f})"
        print(f"{name:14}{rate:9,.0f}  {statistics.median(ratios):.2f} {spread}")


if __name__ == "__main__":
    main()
