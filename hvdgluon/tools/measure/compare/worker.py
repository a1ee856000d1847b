"""One rank of one run of a built-in model: its batches, evaluations and report."""

import gc
import statistics
import sys
import time
from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import gluon

from hvdgluon.data.datasets import load_data
from hvdgluon.data.datasets.splits import Samples
from hvdgluon.models import build_model, trained_parameters
from hvdgluon.tensors.parameters import storage_types
from hvdgluon.tools.measure.compare.settings import CHECKED_STEPS, evaluated_steps, warm_up_steps
from hvdgluon.tools.measure.compare.workspace import EPOCH_DONE, RankReport, Workspace
from hvdgluon.tools.measure.loop import Loop
from hvdgluon.tools.measure.trainers import join
from hvdgluon.tools.measure.variants import model_for
from kvstore.heap import keep_freed_memory

_COMPUTE_SECONDS = 0.25


class Rank:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.orders = workspace, workspace.read_orders()
        self.training, self.run = training, run = self.orders.training, self.orders.run
        np.random.seed(training.seed)  # a user's function may draw its data at random
        self.data = data = load_data(training.data)
        model = model_for(run, training.model)
        self.net = build_model(model, data.shape, data.classes, seed=training.seed)
        self.net.load_parameters(str(workspace.initial_weights))
        sgd = {"learning_rate": training.learning_rate, "momentum": training.momentum}
        joined = join(run, self.net, "sgd", sgd, training.batch_size)
        self.rank, self.loop = joined.rank, Loop(self.net, joined)
        mx.random.seed(training.seed + self.rank)  # ranks must not share dropout masks
        # Full batches only: the stock kvstore trainer raises when the batch size changes.
        self.epoch_steps = len(data.train) // training.batch_size
        marks = evaluated_steps(training.epochs, self.epoch_steps)
        self.report = RankReport(marks, [0.0] * len(marks), [0.0] * len(marks))

    def train(self) -> None:
        """In stretches of global batches, between which the weights can be looked at."""
        report, total = self.report, self.training.epochs * self.epoch_steps
        checked, warm_up = min(CHECKED_STEPS, total), warm_up_steps(total)
        cuts = sorted({0, *report.marks, checked, warm_up})
        slowdown = self.training.straggler if 0 < self.rank == self.run.workers - 1 else 1
        gc.collect()  # or its first pass over the imports stalls some step for 0.1 s
        for start, stop in pairwise(cuts):
            mark, timed = bisect_left(report.marks, stop), start >= warm_up
            self.loop.recorder.start_traffic()
            began = time.perf_counter()
            self.loop.start(timed=timed)
            for indices in self._own_batches(start, stop):
                x, y = _stack(self.data.train, indices)
                loss = self.loop.step(x, y, slowdown=slowdown)
                report.loss_sums[mark] += float(loss.asnumpy().sum())
            self.loop.settle(charged=True)
            report.seconds[mark] += time.perf_counter() - began
            if timed:
                self.loop.recorder.stop_traffic()
            with self.loop.joined.settled():
                if stop == checked:
                    self.workspace.write_weights(self.rank, _trained_weights(self.net))
                    if self.orders.only_weights:
                        return
                if stop in report.marks and self.rank == 0:
                    report.accuracies.append(self._accuracy())
                    if stop % self.epoch_steps == 0:
                        print(EPOCH_DONE)
        report.laps = self.loop.recorder.laps()
        if self.rank == 0:
            report.laps.compute_seconds = self._time_compute()
        self.workspace.write_report(self.rank, report)

    def _own_batches(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """A share of each global batch; or, where ranks do not wait, whichever share is next."""
        size, workers = self.training.batch_size, self.run.workers
        epoch, first = divmod(start, self.epoch_steps)
        order = np.random.default_rng([self.training.seed, epoch]).permutation(len(self.data.train))
        count = (stop - start) * workers
        in_turn = range(self.rank, count, workers)
        for number in in_turn if self.run.is_synchronous else self.workspace.claim(start, count):
            step, share = divmod(first * workers + number, workers)
            yield np.array_split(order[step * size : (step + 1) * size], workers)[share]

    def _time_compute(self) -> float:
        """Forward and backward on one share, now that the other ranks have left the cores."""
        share = -(-self.training.batch_size // self.run.workers)
        x, y = _stack(self.data.train, np.arange(share))
        seconds: list[float] = []
        while len(seconds) < 3 or sum(seconds) < _COMPUTE_SECONDS:
            began = time.perf_counter()
            self.loop.backward(x, y)
            mx.nd.waitall()
            seconds.append(time.perf_counter() - began)
        return statistics.median(seconds)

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


if __name__ == "__main__":
    keep_freed_memory()  # init() does, which would speed up the compute of our runs alone
    Rank(Workspace(Path(sys.argv[1]))).train()
