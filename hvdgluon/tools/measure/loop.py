"""The built-in models' training step. All contenders share it, so only the trainer differs."""

import time

import mxnet as mx
from mxnet import autograd, gluon
from mxnet.ndarray import NDArray

from hvdgluon.tools.measure.laps import Recorder
from hvdgluon.tools.measure.trainers import JoinedTrainer
from kvstore import trace


def straggle(since: float, slowdown: float, delay: float = 0) -> None:
    """Make the computation that began at `since` take `slowdown` times as long, plus `delay`."""
    if slowdown > 1 or delay:
        mx.nd.waitall()
        time.sleep((slowdown - 1) * (time.perf_counter() - since) + delay)


class Loop:
    """Call `start`, then `step` for each batch, then `settle`.

    A lap runs from the end of one step to the end of the next. So it includes the loading of its
    batch, and the laps leave out nothing that runs meanwhile.
    """

    def __init__(self, net: gluon.Block, joined: JoinedTrainer) -> None:
        self.net = net
        self.joined = joined
        self.recorder = Recorder()
        self._loss_function = gluon.loss.SoftmaxCrossEntropyLoss()
        self._loss_function.hybridize()
        self._lap_began = time.perf_counter()
        self._is_timed = self._waits_for_all = False

    def backward(self, x: NDArray, y: NDArray) -> NDArray:
        with autograd.record():
            loss = self._loss_function(self.net(x), y)
        loss.backward()
        return loss

    def start(self, *, timed: bool = True, wait_for_all: bool = False) -> None:
        """Without `wait_for_all`, a step waits only for its loss, as a metric makes a script do."""
        self._is_timed, self._waits_for_all = timed, wait_for_all
        self.recorder.watch(self.joined.trainer)
        self.recorder.drop_lap()
        self._lap_began = time.perf_counter()

    def step(self, x: NDArray, y: NDArray, *, slowdown: float = 1, delay: float = 0) -> NDArray:
        """Returns the loss, once it can be read."""
        self.recorder.add_data(time.perf_counter() - self._lap_began)
        trace.add("data", "data", self._lap_began, time.perf_counter())
        # A straggler must not multiply the step before. And without an update nothing makes this
        # pass wait for the last backward pass, which would fall further and further behind.
        if not self._waits_for_all and (slowdown > 1 or self.joined.trainer is None):
            mx.nd.waitall()
        began = time.perf_counter()
        loss = self.backward(x, y)
        straggle(began, slowdown, delay)
        self.joined.step(len(x))
        if self._waits_for_all:
            mx.nd.waitall()
        else:
            loss.wait_to_read()
        seconds = self._lap_seconds()
        if self._is_timed:
            self.recorder.end_lap(seconds, len(x))
        return loss

    def settle(self, *, charged: bool) -> None:
        """Wait until nothing is in flight. If `charged`, that time is part of the last lap."""
        mx.nd.waitall()
        getattr(self.joined.trainer, "stats", None)  # waits for a trainer's own threads
        if charged and self._is_timed:
            self.recorder.prolong_last_lap(self._lap_seconds())

    def _lap_seconds(self) -> float:
        began, self._lap_began = self._lap_began, time.perf_counter()
        return self._lap_began - began
