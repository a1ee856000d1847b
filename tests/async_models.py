"""What the tests of asynchronous training share."""

import mxnet as mx
import numpy as np
from conformance.world import World, backward, batches, mlp, weights
from mxnet import autograd, gluon, nd

SUM = ("sgd", {"learning_rate": 1.0})
"""With it, the weights are minus the sum of the gradients."""


class Halving(mx.optimizer.Optimizer):
    """A user's own, with state and an attribute that it changes itself."""

    def __init__(self, **options):
        super().__init__(**options)
        self.calls = 0

    def create_state(self, index, weight):
        return weight.zeros_like()

    def update(self, index, weight, grad, state):
        self._update_count(index)
        self.calls += 1
        state[:] = state / 2 + grad * self.rescale_grad
        weight[:] -= self._get_lr(index) * state * (1 + self.calls / 100)


def optimizers():
    schedule = mx.lr_scheduler.FactorScheduler(2, 0.5)
    return {
        "sgd": ("sgd", {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.01}),
        "adam": ("adam", {"learning_rate": 0.01, "epsilon": 1e-4, "lr_scheduler": schedule}),
        "adagrad": ("adagrad", {"learning_rate": 0.05, "eps": 1e-4}),
        "rmsprop": ("rmsprop", {"learning_rate": 0.01, "epsilon": 1e-4, "centered": True}),
        "nadam": ("nadam", {"learning_rate": 0.01, "epsilon": 1e-4}),
        "own": (Halving(learning_rate=0.1), None),
    }


def seeded_mlp():
    return World(1, None).initialize(mlp())


def fit(net, trainer, data=None):
    """Changes settings on the way, as a user may."""
    for step, (x, y) in enumerate(batches((12, 5, 12, 7)) if data is None else data):
        backward(net, x, y)
        trainer.step(len(x))
        if step == 1 and data is None:
            net[0].weight.lr_mult = 0.5
            trainer.optimizer.wd = 0.02
            if not trainer.optimizer.lr_scheduler:
                trainer.set_learning_rate(0.03)
    return weights(net)


def reference(name, data=None):
    net = seeded_mlp()
    return fit(net, gluon.Trainer(net.collect_params(), *optimizers()[name]), data)


def assert_close(ours, expected):
    for one, other, start in zip(ours, expected, weights(seeded_mlp()), strict=True):
        np.testing.assert_allclose(one, other, rtol=0, atol=1e-5)
        assert np.abs(other - start).max() > 5e-4


class Sums(gluon.Block):
    """Two tensors of zeros, whose gradient the test chooses."""

    def __init__(self):
        super().__init__(prefix="sums_")
        self.small = self.params.get("small", shape=(3,), init="zeros")
        self.large = self.params.get("large", shape=(5000,), init="zeros")
        self.initialize()

    def push(self, trainer, gradient, samples=1):
        with autograd.record():
            loss = (self.small.data().sum() + self.large.data().sum()) * nd.array([gradient])
        loss.backward(nd.array([samples]))
        trainer.step(samples)

    def value(self):
        """What all its weights are."""
        (value,) = np.unique(np.concatenate(weights(self)))
        return float(value)
