"""Time RedisStore's publish and fetch against one raw SET and GET of the same bytes, in turns."""

import argparse
import statistics
import time
from collections.abc import Callable

import mxnet as mx
import redis

from hvdgluon.launch.own_redis import own_redis
from kvstore import RedisStore


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    mx.nd.waitall()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--tensors", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    params = mx.gluon.ParameterDict()
    for number in range(args.tensors):
        params.get(f"w{number}_weight", shape=(args.megabytes * 250_000 // args.tensors,))
    params.initialize()
    raw = b"".join(parameter.data().asnumpy().tobytes() for parameter in params.values())
    with own_redis() as url:
        client, store = redis.Redis.from_url(url), RedisStore(url, "bench")
        turns = {
            "SET": lambda: client.set("raw", raw),
            "GET": lambda: client.get("raw"),
            "publish": lambda: store.publish(params),
            "fetch": lambda: store.fetch(params),
        }
        rounds = [
            {name: seconds(work) for name, work in turns.items()} for _ in range(args.rounds + 1)
        ]
    del rounds[0]  # it opens the connections
    for name in turns:
        print(f"{name:8} {1000 * statistics.median(times[name] for times in rounds):6.0f} ms")
    ratios = [(t["publish"] + t["fetch"]) / (t["SET"] + t["GET"]) for t in rounds]
    print(f"ratio    {statistics.median(ratios):6.2f} ({min(ratios):.2f}-{max(ratios):.2f})")


if __name__ == "__main__":
    main()
