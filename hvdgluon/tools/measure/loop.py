"""The built-in models' training step. All contenders share it, so only the trainer differs."""

import time

import mxnet as mx
from mxnet import autograd, gluon
from mxnet.ndarray import NDArray

from hvdgluon.tools.measure.laps import Recorder
from hvdgluon.tools.measure.trainers import JoinedTrainer


def straggle(since: float, slowdown: float, delay: float = 0) -> None:
    """Make the computation that began at `since` take `slowdown` times as long, plus `delay`."""
    if slowdown > 1 or delay:
        mx.nd.waitall()
        time.sleep((slowdown - 1) * (time.perf_counter() - since) + delay)


class Loop:
    def __init__(self, net: gluon.Block, joined: JoinedTrainer) -> None:
        self.net = net
        self.joined = joined
        self.recorder = Recorder()
        self._loss_function = gluon.loss.SoftmaxCrossEntropyLoss()
        self._loss_function.hybridize()

    def backward(self, x: NDArray, y: NDArray) -> NDArray:
        with autograd.record():
            loss = self._loss_function(self.net(x), y)
        loss.backward()
        return loss

    def step(
        self, x: NDArray, y: NDArray, *, timed: bool = True, slowdown: float = 1, delay: float = 0
    ) -> NDArray:
        """Returns the loss, once the update is complete."""
        began = time.perf_counter()
        loss = self.backward(x, y)
        straggle(began, slowdown, delay)
        self.recorder.step(self.joined.trainer, lambda: self.joined.step(len(x)))
        mx.nd.waitall()
        if timed:
            self.recorder.end_lap(time.perf_counter() - began, len(x))
        else:
            self.recorder.drop_lap()
        return loss
