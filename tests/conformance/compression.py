"""Lossy transfers: what they must get right, and how few bytes they send."""

import numpy as np
import pytest
from mxnet import autograd, gluon, nd

from hvdgluon.comm.job import current_group

from .world import CHECKS, batches, mlp, weights


def compresses(setting):
    between_processes = setting.workers > 1 and not setting.options.get("update_on_kvstore")
    return between_processes and (setting.lab_hosts or setting.env.get("HVDGLUON_SHARED_MEMORY"))


class Known:
    """Plain SGD at rate 1 from zero, so the weights are minus the summed mean gradients."""

    def __init__(self, world, shapes, **arguments):
        self.params = [
            gluon.Parameter(f"p{i}", shape=s, init="zeros") for i, s in enumerate(shapes)
        ]
        for parameter in self.params:
            parameter.initialize()
        self.trainer = world.trainer(self.params, ("sgd", {"learning_rate": 1}), **arguments)

    def step(self, *gradients):
        with autograd.record():
            losses = [p.data() * nd.array(g) for p, g in zip(self.params, gradients, strict=True)]
        autograd.backward(losses)
        self.trainer.step(1)
        return [-parameter.data().asnumpy() for parameter in self.params]


@CHECKS.add(when=compresses)
def fp16_keeps_large_and_tiny_gradients(world):
    known = Known(world, [(40_000,), (5,), (3,)], compression="fp16")
    large, tiny, zero = known.step(np.full(40_000, 30_000), np.full(5, 3e-12), np.zeros(3))
    np.testing.assert_allclose(large, 30_000, rtol=1e-3)
    np.testing.assert_allclose(tiny, 3e-12, rtol=2e-3)
    assert not zero.any()
    assert known.trainer.stats["bytes_sent"] < 0.51 * 4 * 40_008


@CHECKS.add(when=compresses)
def the_engine_loses_no_float16_value(world):
    """Stock Gloo leaves the second in place, because its bits spell the first."""
    pair = np.array([673, np.uint16(673).view(np.float16)], np.float16)
    values = np.tile(pair[:: -1 if world.rank % 2 else 1], 2).repeat(2) * (world.rank < 2)
    channel = current_group().backend.open(values)
    channel.start()
    channel.wait()
    assert (values == 673).all()


@CHECKS.add(when=compresses)
def powersgd_sends_in_later_steps_what_it_missed(world):
    random = np.random.RandomState(0)
    everyone = random.randn(world.size, 40, 3) @ random.randn(3, 10 * 3)
    known = Known(world, [(40, 10, 3), (7,)], compression={"type": "powersgd", "rank": 1})
    first, bias = known.step(everyone[world.rank].reshape(40, 10, 3), np.full(7, world.rank))
    assert np.linalg.matrix_rank(first.reshape(40, -1), tol=1e-4) == 1
    np.testing.assert_allclose(bias, (world.size - 1) / 2, rtol=1e-6)
    assert known.trainer.stats["bytes_sent"] <= 4 * (40 + 30 + 7)
    for _ in range(8):
        later, _ = known.step(np.zeros((40, 10, 3)), np.zeros(7))
    np.testing.assert_allclose(later.reshape(40, -1), everyone.mean(axis=0), atol=1e-3)


@CHECKS.add(when=lambda setting: compresses(setting) and not setting.lab_hosts)
def two_bit_sends_thresholds_and_keeps_the_rest(world):
    gradients = np.random.RandomState(0).randn(4, world.size, 1001).astype("float32")
    settings = {"type": "2bit", "threshold": 0.75}
    known = Known(world, [(1001,)], kind="KVStoreTrainer", compression_params=settings)
    expected = 0
    residuals = np.zeros((world.size, 1001), "float32")
    for step in gradients:
        residuals += step
        sent = 0.75 * ((residuals >= 0.75) * 1.0 - (residuals <= -0.75))
        residuals -= sent
        expected += sent.sum(axis=0)
        np.testing.assert_allclose(known.step(step[world.rank])[0], expected, atol=1e-5)
    assert known.trainer.stats["bytes_sent"] < 4 * 4 * 1001 / 5


def trains(world, compression):
    net = world.initialize(mlp(hidden=(40, 40)))
    trainer = world.trainer(net, ("sgd", {"learning_rate": 0.1}), compression=compression)
    x, y = batch = batches([24])[0]

    def loss():
        return gluon.loss.SoftmaxCrossEntropyLoss()(net(nd.array(x)), nd.array(y)).mean().asscalar()

    before = loss()
    with pytest.warns(RuntimeWarning, match="non-finite"):
        world.train(net, trainer, [(x * (np.nan if world.rank == 1 else 1), y)])
    with trainer.join():
        world.train(net, trainer, [batch] * (12 - world.rank))
    assert (trainer.stats["steps"], trainer.stats["skipped"]) == (12, 1)
    assert loss() < 0.8 * before
    for other in world.job.allgather(weights(net)):
        assert all(map(np.array_equal, other, weights(net)))


for kind in ("fp16", "powersgd", "2bit"):
    CHECKS.add(lambda w, k=kind: trains(w, k), name=f"{kind}_trains_past_a_nan", when=compresses)
