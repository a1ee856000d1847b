"""Checkpoints within one job. test_checkpoints.py resumes in other jobs."""

import shutil
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon, nd
from mxnet.gluon import nn

import hvdgluon as hg

from .compression import compresses
from .states import build
from .world import CHECKS, CLASSES, FEATURES, PARITY, backward, batches, mlp, several_ranks, weights


def interrupted(world, optimizer, kind="Trainer"):
    """Saved in the middle of a window, and resumed into a net whose shapes are still deferred."""
    target = world.path(f"{optimizer}-{kind}")
    net = world.initialize(mlp())
    trainer = world.trainer(net, build(optimizer), kind, accumulate=2)
    for step, batch in enumerate(batches([12, 12, 12, 12, 7, 12, 12, 12])):
        count = world.backward(net, batch)
        trainer.step(len(batch[0]) if kind == "KVStoreTrainer" else count)
        if step == 4 and not world.is_reference:
            hg.save_checkpoint(target, net, trainer, extra={"step": (step, b"\xff")})
            net = mlp(deferred=True)
            net.initialize()
            trainer = world.trainer(net, build(optimizer), kind, accumulate=2)
            assert hg.load_checkpoint(target, net, trainer) == {"step": (4, b"\xff")}
    return weights(net)


PARITY.add(lambda world: interrupted(world, "adam"), name="checkpoint")
PARITY.add(lambda world: interrupted(world, "nadam", "KVStoreTrainer"), name="checkpoint_totals")


def resumes_exactly(world, name, make_net, data, tolerance=0.0, **arguments):
    """The run that saved goes on, and so does one that resumes."""
    results = []
    mx.random.seed(7)
    net = world.initialize(make_net())
    trainer = world.trainer(net, build("adam"), **arguments)
    world.train(net, trainer, data[:3])
    hg.save_checkpoint(world.path(name), net, trainer, background=True)
    results.append(world.train(net, trainer, data[3:]))  # the copy is taken, so this is not saved
    mx.random.seed(8)
    net = make_net()
    net.initialize()
    trainer = world.trainer(net, build("adam"), **arguments)
    hg.load_checkpoint(world.path(name), net, trainer)
    results.append(world.train(net, trainer, data[3:]))
    # With more than two workers, the kvstore's sums depend on the order of arrival.
    for straight, resumed in zip(*results, strict=True):
        np.testing.assert_allclose(resumed, straight, atol=max(tolerance, 1e-6 * (world.size > 2)))
    return results[0]


@CHECKS.add
def dropout_resumes_exactly(world):
    class Dropout(nn.Dropout):
        pass

    def make_net():
        net = nn.HybridSequential()
        net.add(nn.Dense(20, in_units=FEATURES), Dropout(0.5), nn.BatchNorm(in_channels=20))
        net.add(nn.Dense(CLASSES, in_units=20))
        return net

    resumes_exactly(world, "dropout", make_net, batches([12] * 6))


@CHECKS.add
def sparse_window_resumes_exactly(world):
    def make_net():
        net = nn.HybridSequential()
        net.add(nn.Embedding(40, 4, sparse_grad=True), nn.Dense(CLASSES, in_units=8))
        return net

    random = np.random.RandomState(2)
    data = [(random.randint(30, size=(8, 2)).astype("float32"), y) for _, y in batches([8] * 6)]
    resumes_exactly(world, "sparse", make_net, data, tolerance=1e-6, accumulate=2)


@CHECKS.add(when=compresses)
def powersgd_resumes_with_what_it_has_not_sent(world):
    def make_net():
        return mlp(hidden=(40, 40))

    resumes_exactly(world, "powersgd", make_net, batches([12] * 6), 1e-4, compression="powersgd")


@CHECKS.add
def batch_norm_is_averaged_and_the_weights_are_an_ordinary_file(world):
    net = nn.BatchNorm(in_channels=2)
    net.initialize()
    net.running_mean.set_data(nd.full((2,), world.rank))
    hg.save_checkpoint(world.path("norm"), net)
    plain = nn.BatchNorm()
    plain.load_parameters(world.path("norm/latest/weights.params"))
    for block in (net, plain):
        assert block.running_mean.data().asnumpy().tolist() == [(world.size - 1) / 2] * 2


@CHECKS.add
def bad_checkpoints_raise_on_every_rank_and_change_nothing(world):
    good, bad = Path(world.path("good")), Path(world.path("bad"))
    net = world.initialize(mlp())
    trainer = world.trainer(net)
    loader = hg.DataLoader(np.arange(40), global_batch_size=8)
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        hg.load_checkpoint(good, net)
    hg.save_checkpoint(good if world.rank == 0 else "/nowhere", net, trainer, loader)
    before = world.train(net, trainer)
    loader.set_epoch(3)

    def refused(message, target=good, net=net, trainer=trainer, loader=loader):
        with pytest.raises(ValueError, match=message):
            hg.load_checkpoint(target, net, trainer, loader)

    for name, damage, message in [
        ("weights.params", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "damaged: weights"),
        ("state.npz", lambda data: data[:100], "damaged: state.npz"),
        ("manifest.json", lambda data: b"", "damaged: manifest.json"),
        ("manifest.json", lambda data: data.replace(b": 2,", b": 99,"), "format 99.*Upgrade"),
    ]:
        if world.rank == 0:
            shutil.rmtree(bad, ignore_errors=True)
            file = shutil.copytree(good, bad, symlinks=True) / "latest" / name
            file.write_bytes(damage(file.read_bytes()))
        refused(message, bad)
    refused(r"another model: 1.weight is float32 \(7, 10\)", net=mlp(hidden=(10, 8)))
    refused("SGD.*Adam", trainer=world.trainer(net, ("adam", {})))
    refused("momentum=0.9", trainer=world.trainer(net, ("sgd", {})))
    with pytest.raises(ValueError, match=r"net_dense1_bias.*would be lost"):
        hg.save_checkpoint(good, net[0], trainer)
    refused("40", loader=hg.DataLoader(np.arange(41), global_batch_size=8))
    with pytest.raises(ValueError, match="extra is a object"):
        hg.save_checkpoint(good, net, extra=object())
    with pytest.raises(ValueError, match=r"hvdgluon\.Trainer"):
        hg.save_checkpoint(good, net, gluon.Trainer(net.collect_params(), "sgd"))
    assert all(map(np.array_equal, before, weights(net)))
    assert (trainer.optimizer.num_update, loader.epoch) == (4, 3)


@CHECKS.add(when=several_ranks)
def drift_is_reported_when_asked_for(world):
    net = world.initialize(mlp())
    trainer = world.trainer(net, check_drift=2)
    world.train(net, trainer)
    if world.rank == 1:
        net[2].bias.data()[0] += 1e-6
    backward(net, *batches()[0])
    with pytest.raises(RuntimeError, match=r"drifted.*net_dense2_bias"):
        trainer.step(12)
