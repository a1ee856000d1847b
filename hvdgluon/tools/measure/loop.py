"""The built-in models' training step. All contenders share it, so only the trainer differs."""

import time
from collections.abc import Iterator

import mxnet as mx
from mxnet import autograd, gluon
from mxnet.ndarray import NDArray

from hvdgluon.tools.measure.connection import Message
from hvdgluon.tools.measure.laps import Recorder
from hvdgluon.tools.measure.trainers import JoinedTrainer
from kvstore import trace

Batches = Iterator[tuple[NDArray, NDArray]]


def straggle(since: float, slowdown: float, delay: float = 0) -> None:
    """Make the computation that began at `since` take `slowdown` times as long, plus `delay`."""
    if slowdown > 1 or delay:
        mx.nd.waitall()
        time.sleep((slowdown - 1) * (time.perf_counter() - since) + delay)


class Loop:
    def __init__(self, net: gluon.Block, joined: JoinedTrainer, slowdown: float = 1) -> None:
        self.net, self.joined, self._slowdown = net, joined, slowdown
        self.recorder = Recorder([joined.trainer])
        self._loss_function = gluon.loss.SoftmaxCrossEntropyLoss()
        self._loss_function.hybridize()

    def take_turn(self, order: Message, batches: Batches, delay: float = 0) -> Message:
        """The order has `steps`. Ranks that do not wait for each other also go on for `seconds`.

        Its first `lead_in` steps are not timed. With `wait` at "loss", a step waits only for that,
        as a metric makes a script do. The timed steps then inherit as much queued work as they
        leave behind, so the wait for that rest does not count.
        """
        self.recorder = recorder = Recorder([self.joined.trainer], order.get("split", False))
        deadline, load_ms = time.perf_counter() + order.get("seconds", 0), order.get("load_ms", 0)
        steps, lead_in = 0, order.get("lead_in", 0)
        while steps < lead_in + order.get("steps", 1) or time.perf_counter() < deadline:
            recorder.enter("data")
            with trace.span("data", "data"):
                if load_ms:
                    time.sleep(load_ms / 1000)
                x, y = next(batches)
            loss = self.step(x, y, delay)
            if order.get("wait", "all") == "all":
                mx.nd.waitall()
            loss.wait_to_read()
            recorder.end_lap(len(x), counts=steps >= lead_in)
            steps += 1
        recorder.wait()
        return recorder.report() | {"load_ms": load_ms}

    def step(self, x: NDArray, y: NDArray, delay: float = 0) -> NDArray:
        """Returns the loss."""
        self.recorder.enter("compute")
        # A straggler must not multiply the step before. And without an update nothing makes this
        # pass wait for the last backward pass, which would fall further and further behind.
        if self._slowdown > 1 or self.joined.trainer is None:
            mx.nd.waitall()
        began = time.perf_counter()
        with autograd.record():
            loss = self._loss_function(self.net(x), y)
        loss.backward()
        straggle(began, self._slowdown, delay)
        self.recorder.enter("step")
        self.joined.step(len(x))
        self.recorder.enter("other")
        return loss
