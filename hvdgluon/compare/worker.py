"""One rank of one run. Every run uses this loop, so only the trainer differs."""

import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon

from hvdgluon.compare.contenders import JoinedTrainer, join_hvdgluon, join_stock
from hvdgluon.compare.settings import CHECKED_STEPS, Run, Training
from hvdgluon.compare.workspace import RankReport, Workspace
from hvdgluon.data.datasets import load_data
from hvdgluon.data.datasets.splits import Samples
from hvdgluon.models import build_model


def train(workspace: Workspace) -> None:
    training, run = workspace.read_orders()
    np.random.seed(training.seed)  # a user's function may draw its data at random
    data = load_data(training.data)
    net = build_model(training.model, data.shape, data.classes, seed=training.seed)
    net.load_parameters(str(workspace.initial_weights))
    contender = _join_job(run, training, net.collect_params())
    mx.random.seed(training.seed + contender.rank)  # ranks must not share dropout masks
    loss_function = gluon.loss.SoftmaxCrossEntropyLoss()
    loss_function.hybridize()
    total_steps = training.epochs * (len(data.train) // training.batch_size)
    report = RankReport([], [], [], [])

    for epoch in range(training.epochs):
        loss_sum = seconds = 0.0
        for batch in global_batches(len(data.train), training, epoch):
            loading_began = time.perf_counter()
            x, y = _stack(data.train, np.array_split(batch, run.workers)[contender.rank])
            step_began = time.perf_counter()
            with autograd.record():
                loss = loss_function(net(x), y)
            loss.backward()
            contender.step(len(x))
            mx.nd.waitall()
            step_ended = time.perf_counter()
            report.step_seconds.append(step_ended - step_began)
            seconds += step_ended - loading_began
            loss_sum += float(loss.asnumpy().sum())
            if len(report.step_seconds) == min(CHECKED_STEPS, total_steps):
                workspace.write_weights(contender.rank, _trained_weights(net))
        report.epoch_seconds.append(seconds)
        report.loss_sums.append(loss_sum)
        if contender.rank == 0:
            report.accuracies.append(_accuracy(net, data.test, training.batch_size))
    workspace.write_report(contender.rank, replace(report, path=contender.path()))


def _join_job(run: Run, training: Training, params: gluon.ParameterDict) -> JoinedTrainer:
    options = {"learning_rate": training.learning_rate, "momentum": training.momentum}
    if run.stock:
        return join_stock(run.backend, training.batch_size, params, "sgd", options)
    return join_hvdgluon(params, "sgd", options)


def global_batches(samples: int, training: Training, epoch: int) -> Iterator[np.ndarray]:
    """Full batches only: the stock kvstore trainer raises when the batch size changes."""
    order = np.random.default_rng([training.seed, epoch]).permutation(samples)
    for start in range(0, samples - training.batch_size + 1, training.batch_size):
        yield order[start : start + training.batch_size]


def _stack(samples: Samples, indices: np.ndarray) -> tuple[mx.nd.NDArray, mx.nd.NDArray]:
    inputs, labels = zip(*(samples[index] for index in indices), strict=True)
    return mx.nd.array(np.stack(inputs)), mx.nd.array(np.array(labels))


def _trained_weights(net: gluon.Block) -> np.ndarray:
    trained = (param for param in net.collect_params().values() if param.grad_req != "null")
    return np.concatenate([param.data().asnumpy().ravel() for param in trained])


def _accuracy(net: gluon.Block, samples: Samples, batch_size: int) -> float:
    metric = mx.metric.Accuracy()
    for indices in np.array_split(np.arange(len(samples)), -(-len(samples) // batch_size)):
        x, y = _stack(samples, indices)
        metric.update([y], [net(x)])
    return float(metric.get()[1])


if __name__ == "__main__":
    train(Workspace(Path(sys.argv[1])))
