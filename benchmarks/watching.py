"""What `compare`'s watcher adds to a script's step.

One process trains with the watcher's hooks in place and without them, in short turns.
"""

import argparse
import statistics
import time

import mxnet as mx
from mxnet import autograd, gluon

import hvdgluon as hg
from hvdgluon.drop_in.replacements import DropIn
from hvdgluon.models import build_model
from hvdgluon.tools.measure.connection import Connection
from hvdgluon.tools.measure.contenders import REFERENCE
from hvdgluon.tools.measure.script.protocol import Orders
from hvdgluon.tools.measure.script.stopwatch import Stopwatch
from hvdgluon.trainers.base import BaseTrainer

HOOKED = (gluon.Block, gluon.Trainer, BaseTrainer, mx.nd.NDArray, autograd)
BATCH, STEPS = 32, 10


class Silent(Connection):
    def __init__(self) -> None:
        self.rank = 0

    def answer(self, **fields: object) -> None: ...


def install_hooks() -> list[tuple[object, str, tuple[object, object]]]:
    """Each attribute that the watcher replaces, with its value before and after."""
    before = [dict(vars(owner)) for owner in HOOKED]
    Stopwatch(Orders("time", REFERENCE, steps=10**9), Silent(), DropIn())
    return [
        (owner, name, (old[name], new))
        for owner, old in zip(HOOKED, before, strict=True)
        for name, new in vars(owner).items()
        if new is not old[name]
    ]


def measure(model: str, kind: type, hybridized: bool, hooks: list, rounds: int) -> str:
    net, loss_function = build_model(model, (784,), 10), gluon.loss.SoftmaxCrossEntropyLoss()
    net.hybridize(hybridized)
    trainer = kind(net.collect_params(), "sgd", {"learning_rate": 1e-3})
    x, y = mx.nd.random.uniform(shape=(BATCH, 784)), mx.nd.arange(BATCH) % 10

    def turn(watched: bool) -> float:
        for owner, name, values in hooks:
            setattr(owner, name, values[watched])
        began = time.perf_counter()
        for _ in range(STEPS):
            with autograd.record():
                loss = loss_function(net(x), y)
            loss.backward()
            trainer.step(BATCH)
            loss.asnumpy()
        mx.nd.waitall()
        return (time.perf_counter() - began) / STEPS

    turn(True)
    pairs = [{on: turn(on) for on in (bool(n % 2), not n % 2)} for n in range(rounds)]
    low, median, high = statistics.quantiles([pair[True] / pair[False] - 1 for pair in pairs])
    step = 1000 * statistics.median(pair[False] for pair in pairs)
    return f"{step:6.2f} ms  {median:+.1%} (quartiles {low:+.1%} to {high:+.1%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["mlp", "deep", "cnn"])
    parser.add_argument("--rounds", type=int, default=200)
    args = parser.parse_args()
    hooks = install_hooks()
    for model in args.models:
        for name, kind in (("hg.Trainer", hg.Trainer), ("gluon.Trainer", gluon.Trainer)):
            for hybridized in (True, False):
                figures = measure(model, kind, hybridized, hooks, args.rounds)
                print(f"{model:6}{name:15}{'hybridized' if hybridized else '':12}{figures}")


if __name__ == "__main__":
    main()
