"""Ordinary programs that use Gluon's freedoms: call orders, new trainers, copies and seeds."""

import copy
import shutil
import warnings
from contextlib import nullcontext

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import hvdgluon as hg

from .world import CHECKS, several_ranks

SGD = "sgd", {"learning_rate": 1.0}


def unit(bias=False):
    """Every sample's gradient is 1, so an SGD update at rate 1 moves each weight by -1."""
    net = nn.Dense(1, in_units=1, use_bias=bias)
    net.initialize("zeros")
    return net


def value(parameter):
    return parameter.data().asnumpy().item()


def backward(net):
    with autograd.record():
        loss = net(nd.ones((1, 1)))
    loss.backward()


def moved_by(net, trainer, steps):
    before = value(net.weight)
    for _ in range(steps):
        backward(net)
        trainer.step(1)
    return pytest.approx(value(net.weight) - before, rel=1e-5)


@CHECKS.add
def allreduce_after_each_micro_batch(world):
    net = unit()
    net.weight.grad_req = "add"
    trainer = world.trainer(net, SGD)
    for _ in range(4):
        backward(net)
        trainer.allreduce_grads()
    trainer.update(4)
    assert value(net.weight) == pytest.approx(-1)


@CHECKS.add
def resume_keeps_grad_req_add(world):
    def start():
        net = unit(bias=True)
        net.bias.grad_req = "null"
        return net, world.trainer(net, SGD)

    net, trainer = start()
    net.bias.grad_req = "add"
    hg.save_checkpoint(world.path("add"), net, trainer)
    net, trainer = start()
    hg.load_checkpoint(world.path("add"), net, trainer)
    assert net.bias.grad_req == "add"


@CHECKS.add
def any_later_trainer_starts_clean(world):
    elastic = {"period": 100, "alpha": 0.1}
    for build, expected in [
        (lambda net: world.trainer(net, SGD, accumulate=2), -2),
        (lambda net: world.trainer(net, SGD), -4),
        (lambda net: gluon.Trainer(net.collect_params(), *SGD), -4),
        (lambda net: hg.ElasticTrainer(net.collect_params(), *SGD, **elastic), -4),
    ]:
        net = unit()
        moved_by(net, world.trainer(net, SGD, accumulate=4), 7)
        with pytest.warns(RuntimeWarning, match=r"dropped the open.*flush"):
            trainer = build(net)
        assert moved_by(net, trainer, 4) == expected


@CHECKS.add
def frozen_sparse_embedding_resumes(world):
    net = nn.Sequential()
    net.add(nn.Embedding(10, 2, sparse_grad=True), nn.Dense(1, in_units=2))
    net.initialize()
    net[0].weight.grad_req = "null"
    trainer = world.trainer(net, SGD, accumulate=2)
    backward(net)
    trainer.step(1)
    hg.save_checkpoint(world.path("sparse"), net, trainer, extra=7)
    assert hg.load_checkpoint(world.path("sparse"), net, trainer) == 7


@CHECKS.add
def momentum_off_and_on(world):
    def train(name, build):
        net = unit()
        trainer = build(net.collect_params(), (name, {"learning_rate": 1.0, "momentum": 0.9}))
        for momentum in (0.9, 0.0, 0.9):
            trainer.optimizer.momentum = momentum
            moved_by(net, trainer, 3)
        return value(net.weight)

    for name in ("sgd", "nag"):
        expected = train(name, lambda params, optimizer: gluon.Trainer(params, *optimizer))
        assert train(name, world.trainer) == pytest.approx(expected)


@CHECKS.add
def momentum_that_was_off_from_the_start_resumes(world):
    net, optimizer = unit(), ("sgd", {"learning_rate": 1.0, "momentum": 0.9})
    trainer = world.trainer(net, optimizer)
    trainer.optimizer.momentum = 0
    moved_by(net, trainer, 1)
    hg.save_checkpoint(world.path("paused"), net, trainer)
    trainer = world.trainer(net, optimizer)
    hg.load_checkpoint(world.path("paused"), net, trainer)
    assert moved_by(net, trainer, 2) == -2


@CHECKS.add
def one_optimizer_in_two_trainers(world):
    def train(build):
        optimizer, large, small = mx.optimizer.Adam(0.1), nn.Sequential(), unit(True)
        large.add(unit(True), unit(True))
        pairs = [(net, build(net.collect_params(), (optimizer,))) for net in (large, small)]
        for net, trainer in pairs * 3:
            backward(net)
            trainer.step(1)
        return [value(large[1].bias), value(small.bias)]

    expected = train(lambda params, optimizer: gluon.Trainer(params, *optimizer))
    try:
        assert train(world.trainer) == pytest.approx(expected, rel=1e-5)
    except ValueError as error:
        assert world.options.get("update_on_kvstore") and "cannot share one Adam" in str(error)


@CHECKS.add
def copy_of_a_net_in_training(world):
    for accumulate in (1, 2):
        net = unit()
        trainer = world.trainer(net, SGD, accumulate=accumulate)
        moved_by(net, trainer, accumulate)
        best = copy.deepcopy(net)
        moved_by(net, trainer, accumulate)
        assert [value(best.weight), value(net.weight)] == pytest.approx([-1, -2])
        best.collect_params().reset_ctx(mx.cpu())  # autograd does not know a copy
        assert moved_by(best, gluon.Trainer(best.collect_params(), *SGD), 2) == -2


@CHECKS.add(when=several_ranks)
def transposed_convolutions_take_a_first_step(world):
    """oneDNN reorders their weights in place, while the ranks may be comparing them."""
    for _ in range(10):
        net = nn.Sequential()
        for channels in (32, 16, 8, 3):
            net.add(nn.Conv2DTranspose(channels, 4, 2, 1, use_bias=False, activation="tanh"))
        net.initialize()
        trainer = world.trainer(net)
        with autograd.record():
            images = net(nd.ones((4, 8, 4, 4)))
        images.backward()
        trainer.step(4)
        assert trainer.stats["steps"] == 1


@CHECKS.add(when=several_ranks)
def ranks_draw_their_own_noise(world):
    net = unit()
    mx.random.seed(0)
    moved_by(net, world.trainer(net, SGD), 1)
    noise = world.job.allgather(nd.random.normal().asscalar())
    assert len(set(noise)) == world.size


@CHECKS.add
def building_a_trainer_leaves_the_generators_alone(world):
    def draw(build):
        mx.random.seed(7)
        np.random.seed(7)
        net = nn.Dense(1)
        net.initialize()
        build(net)
        return nd.random.uniform().asscalar(), np.random.rand()

    assert draw(world.trainer) == draw(lambda net: None)


@CHECKS.add
def unrelated_dropout_changes_nothing(world):
    def draw():
        mx.random.seed(7)
        net = unit()
        moved_by(net, world.trainer(net, SGD), 1)
        return nd.random.uniform().asscalar()

    without, _unrelated = draw(), nn.Dropout(0.5)
    assert draw() == without


@CHECKS.add(when=several_ranks)
def two_flipped_signs_count_as_an_edit(world):
    net = nn.Dense(1, in_units=2, use_bias=False)
    net.initialize("zeros")
    trainer = world.trainer(net, SGD)
    with autograd.record():
        loss = net(nd.array([[1, -1]]))
    loss.backward()
    trainer.allreduce_grads()
    net.weight.grad()[:] *= -1
    trainer.update(1)
    np.testing.assert_allclose(net.weight.data().asnumpy(), [[1, -1]], rtol=1e-6)


@CHECKS.add(when=several_ranks)
def a_samplers_own_generator_must_agree(world):
    class Shuffler(list):
        def __iter__(self):
            return iter(self.generator.permutation(24).tolist())

    net = unit()
    trainer = world.trainer(net, SGD)
    for seed in (world.rank, 0):
        sampler = Shuffler(range(24))
        sampler.generator = np.random.RandomState(seed)
        agree = len(set(world.job.allgather(seed))) == 1
        with (
            nullcontext() if agree else pytest.raises(RuntimeError, match="sampler's own generator")
        ):
            for _ in hg.DataLoader(range(24), 2, sampler=sampler):
                moved_by(net, trainer, 1)


@CHECKS.add
def collectives_keep_numpy_mode_arrays(world):
    job = world.job
    results = [job.allreduce(mx.np.ones(2)), job.broadcast(mx.np.ones(2))]
    assert all(isinstance(r, mx.np.ndarray) for r in [*results, *job.allgather(mx.np.ones(2))])


@CHECKS.add
def latest_after_a_copy_that_follows_links(world):
    net = unit()
    hg.save_checkpoint(world.path("first"), net, extra=1)
    if world.rank == 0:
        shutil.copytree(world.path("first"), world.path("copy"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        hg.save_checkpoint(world.path("copy"), net, extra=2)
    assert hg.load_checkpoint(world.path("copy/latest"), net) == 2


@CHECKS.add
def a_bad_manifest_is_a_value_error_on_every_rank(world):
    net = unit()
    hg.save_checkpoint(world.path("manifest"), net)
    for content, size in [(b"[" * 200_000, None), (b"[" * 20_000, None), (b"{}", 6 << 30)]:
        if world.rank == 0:
            with open(world.path("manifest/latest/manifest.json"), "wb") as file:
                file.write(content)
                file.truncate(size)
        with pytest.raises(ValueError, match=r"damaged: manifest\.json"):
            hg.load_checkpoint(world.path("manifest"), net)
