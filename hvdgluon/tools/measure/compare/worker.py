"""One rank of one run of a built-in model: it trains to the end, and then takes turns."""

import base64
import gc
import itertools
import tempfile
import time
from bisect import bisect_left
from collections.abc import Iterator

import mxnet as mx
import numpy as np
from mxnet import gluon

from hvdgluon.data.datasets import load_data
from hvdgluon.data.datasets.splits import Samples
from hvdgluon.models import build_model, trained_parameters
from hvdgluon.tensors.parameters import storage_types
from hvdgluon.tools.measure.compare.settings import CHECKED_STEPS, Training, evaluated_steps
from hvdgluon.tools.measure.connection import Connection, Message
from hvdgluon.tools.measure.contenders import Contender
from hvdgluon.tools.measure.laps import memory_report
from hvdgluon.tools.measure.loop import Batches, Loop
from hvdgluon.tools.measure.trainers import join
from hvdgluon.tools.measure.variants import model_for
from kvstore.heap import keep_freed_memory


class Rank:
    def __init__(self, connection: Connection, order: Message) -> None:
        self.connection = connection
        self.training = training = Training(**order["training"])
        self.run = run = Contender(**order["contender"])
        np.random.seed(training.seed)  # a user's function may draw its data at random
        self.data = data = load_data(training.data)
        model = model_for(run, training.model)
        self.net = build_model(model, data.shape, data.classes, seed=training.seed)
        with tempfile.NamedTemporaryFile(buffering=0) as initial:
            initial.write(base64.b64decode(order["weights"]))
            self.net.load_parameters(initial.name)
        sgd = {"learning_rate": training.learning_rate, "momentum": training.momentum}
        joined = join(run, self.net, "sgd", sgd, training.batch_size)
        self.rank = joined.rank
        is_last = 0 < self.rank == run.workers - 1
        self.loop = Loop(self.net, joined, training.straggler if is_last else 1)
        mx.random.seed(training.seed + self.rank)  # ranks must not share dropout masks
        # Full batches only: the stock kvstore trainer raises when the batch size changes.
        self.epoch_steps = len(data.train) // training.batch_size

    def learn(self, to_the_end: bool) -> Message:
        """In stretches of global batches, between which the weights can be looked at.

        The answer's `marks` are the steps after which rank 0 has evaluated the net.
        """
        marks = evaluated_steps(self.training.epochs, self.epoch_steps)
        seconds, loss_sums, accuracies = [0.0] * len(marks), [0.0] * len(marks), []
        checked = min(CHECKED_STEPS, marks[-1])
        cuts = [cut for cut in sorted({0, *marks, checked}) if to_the_end or cut <= checked]
        gc.collect()  # or its first pass over the imports stalls some step for 0.1 s
        for start, stop in itertools.pairwise(cuts):
            mark, began = bisect_left(marks, stop), time.perf_counter()
            for x, y in self._batches(start, self._shares(start, stop)):
                loss_sums[mark] += float(self.loop.step(x, y).asnumpy().sum())
            self.loop.recorder.wait()
            seconds[mark] += time.perf_counter() - began
            with self.loop.joined.settled():
                if stop == checked:
                    weights = _trained_weights(self.net)
                if stop in marks and self.rank == 0 and to_the_end:
                    accuracies.append(self._accuracy())
                    if stop % self.epoch_steps == 0:
                        self.connection.tell("epoch")
        return self.loop.recorder.report() | {
            "marks": marks,
            "seconds": seconds,
            "loss_sums": loss_sums,
            "accuracies": accuracies,
            "weights": base64.b64encode(weights.astype(np.float32).data).decode(),
            "memory": memory_report([]),
        }

    def endless_batches(self) -> Batches:
        shares = range(self.rank, self.epoch_steps * self.run.workers, self.run.workers)
        for epoch in itertools.count(self.training.epochs):
            yield from self._batches(epoch * self.epoch_steps, iter(shares))

    def _shares(self, start: int, stop: int) -> Iterator[int]:
        """One of each global batch; or, where ranks do not wait, whichever is next."""
        count = (stop - start) * self.run.workers
        if self.run.is_synchronous:
            yield from range(self.rank, count, self.run.workers)
            return
        while True:
            self.connection.tell("claim", stretch=start)
            if (share := self.connection.receive()["share"]) >= count:
                return
            yield share

    def _batches(self, start: int, shares: Iterator[int]) -> Batches:
        size, workers = self.training.batch_size, self.run.workers
        epoch, first = divmod(start, self.epoch_steps)
        order = np.random.default_rng([self.training.seed, epoch]).permutation(len(self.data.train))
        for number in shares:
            step, share = divmod(first * workers + number, workers)
            indices = np.array_split(order[step * size : (step + 1) * size], workers)[share]
            yield _stack(self.data.train, indices)

    def _accuracy(self) -> float:
        samples, metric = self.data.test, mx.metric.Accuracy()
        batches = -(-len(samples) // self.training.batch_size)
        for indices in np.array_split(np.arange(len(samples)), batches):
            x, y = _stack(samples, indices)
            metric.update([y], [self.net(x)])
        return float(metric.get()[1])


def _stack(samples: Samples, indices: np.ndarray) -> tuple[mx.nd.NDArray, mx.nd.NDArray]:
    inputs, labels = zip(*(samples[index] for index in indices), strict=True)
    return mx.nd.array(np.stack(inputs)), mx.nd.array(np.array(labels))


def _trained_weights(net: gluon.Block) -> np.ndarray:
    return np.concatenate([_whole(param).asnumpy().ravel() for param in trained_parameters(net)])


def _whole(param: gluon.Parameter) -> mx.nd.NDArray:
    if storage_types(param)[0] == "row_sparse":
        return param.row_sparse_data(mx.nd.arange(param.shape[0], dtype="int64"))
    return param.data()


def serve() -> None:
    keep_freed_memory()  # init() does, which would speed up the compute of our runs alone
    connection = Connection()
    order = connection.receive()
    rank = Rank(connection, order)
    connection.answer(**rank.learn(order["to_the_end"]))
    batches = rank.endless_batches()
    while True:
        connection.answer(**rank.loop.take_turn(connection.receive(), batches))


if __name__ == "__main__":
    serve()
