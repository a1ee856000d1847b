"""Kinds of models and parameters, and what a loop may do to them between steps."""

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.contrib import amp
from mxnet.contrib.amp.loss_scaler import LossScaler
from mxnet.gluon import nn

import hvdgluon as hg

from .world import (
    ADAM,
    CHECKS,
    CLASSES,
    FEATURES,
    LOSS,
    PARITY,
    SGD,
    backward,
    batches,
    mlp,
    on_servers,
    weights,
)


@PARITY.add
def hybridized_with_static_memory(world):
    net = world.initialize(mlp())
    net.hybridize(static_alloc=True, static_shape=True)
    return world.train(net, world.trainer(net, accumulate=2), batches([12] * 6))


@PARITY.add
def static_graph_that_has_already_trained(world):
    """Such a graph keeps writing to the gradient arrays of its first backward pass."""
    net = world.initialize(mlp())
    net.hybridize(static_alloc=True, static_shape=True)
    gradient = net[0].weight.grad()
    world.backward(net, batches()[0])
    world.train(net, world.trainer(net))
    world.train(net, world.trainer(net, ADAM))
    assert net[0].weight.grad() is gradient
    return weights(net)


@CHECKS.add(when=lambda setting: setting.workers > 1)
def a_layer_initialised_anew_must_be_broadcast(world):
    net = world.initialize(mlp())
    trainer = world.trainer(net)
    world.train(net, trainer)
    net[1].initialize(mx.init.Constant(world.rank), force_reinit=True)
    with pytest.raises(RuntimeError, match=r"net_dense1_weight.*broadcast_parameters"):
        world.train(net, trainer)
    hg.broadcast_parameters(net.collect_params())
    world.train(net, trainer)


@CHECKS.add
def a_nan_batch_does_not_spoil_batch_norm(world):
    net = nn.HybridSequential()
    net.add(nn.BatchNorm(in_channels=FEATURES), nn.Dense(CLASSES, in_units=FEATURES))
    net.initialize()
    x, y = batches()[0]
    with pytest.warns(RuntimeWarning, match="non-finite"):
        world.train(net, world.trainer(net), [(x, y), (x * (1 if world.rank else np.nan), y)])
    assert np.isfinite(net(nd.array(x)).asnumpy()).all()


@PARITY.add
def stale_gradients_are_not_summed_again(world):
    net = world.initialize(Branches())
    trainer = world.trainer(net)
    for step, (x, _) in enumerate(batches()):
        x, y = world.share((x, np.arange(12) % (1 if step else 4)))
        net.backward(x, y)
        trainer.allreduce_grads()
        gluon.utils.clip_global_norm([p.grad() for p in net.collect_params().values()], 2.0)
        trainer.update(len(x), ignore_stale_grad=True)
    return weights(net)


@PARITY.add
def more_weights_than_one_message_holds(world):
    net = world.initialize(mlp(hidden=(40, 30_000)))
    net[2].weight.data()[:] *= 0.01
    return world.train(net, world.trainer(net, ("sgd", {"learning_rate": 0.002, "momentum": 0.9})))


@PARITY.add
def convolutions_with_inference_between_steps(world):
    """An inference pass leaves the weights in oneDNN's blocked layout."""
    net = nn.HybridSequential()
    net.add(nn.Conv2D(16, 3, in_channels=2, activation="tanh"), nn.Conv2D(20, 3, in_channels=16))
    net.add(nn.GlobalAvgPool2D(), nn.Dense(CLASSES, in_units=20))
    world.initialize(net).hybridize()
    data = batches(shape=(2, 6, 6))
    trainer = world.trainer(net, ("sgd", {"learning_rate": 0.02, "momentum": 0.9}))
    for step, batch in enumerate(data):
        count = world.backward(net, batch)
        if world.rank == 0:
            net(nd.array(batch[0]))
        trainer.step(count)
        if world.rank == step % world.size:
            net(nd.array(batch[0])).wait_to_read()
    return weights(net)


def edited(world, optimizer):
    net = world.initialize(mlp())
    saved = world.path(f"edited-{world.rank}.params")

    def edit(step):
        if step == 0:
            net.save_parameters(saved)
            net[0].weight.data()[:] = net[0].weight.data().clip(-0.2, 0.2)
        elif step == 1:
            net[1].bias.set_data(nd.ones(7))
            net.hybridize()
        elif step == 3:
            net.load_parameters(saved)
        elif step == 4:
            net.collect_params().zero_grad()

    return world.train(net, world.trainer(net, optimizer), batches([12] * 6), edit)


PARITY.add(lambda world: edited(world, ADAM), name="weights_edited")
PARITY.add(lambda world: edited(world, ("adamax", {})), name="weights_edited_whole_tensors")


@PARITY.add
def layers_frozen_and_thawed(world):
    net = world.initialize(mlp())
    net[0].collect_params().setattr("grad_req", "null")

    def toggle(step):
        net[0].collect_params().setattr("grad_req", "write" if step >= 1 else "null")
        net[1].collect_params().setattr("grad_req", "null" if step in (2, 3) else "write")

    scheduler = mx.lr_scheduler.FactorScheduler(1, 0.7, base_lr=0.01)
    trainer = world.trainer(net, ("adam", {**ADAM[1], "lr_scheduler": scheduler}))
    return world.train(net, trainer, batches([12] * 6), toggle)


class Branches(gluon.Block):
    """Each sample goes through the branch that its label picks, so ranks use different ones."""

    def __init__(self):
        super().__init__(prefix="branches_")
        with self.name_scope():
            self.branches = nn.Sequential()
            self.branches.add(*(nn.Dense(CLASSES, in_units=FEATURES) for _ in range(4)))

    def backward(self, x, y):
        with autograd.record():
            losses = [
                LOSS(self.branches[int(label)](nd.array(x[y == label])), nd.array(y[y == label]))
                for label in np.unique(y)
            ]
        autograd.backward(losses)


@PARITY.add
def stale_gradients(world):
    net = world.initialize(Branches())
    trainer = world.trainer(net, ADAM)
    labels = [[0, 1, 2, 2], [1, 1, 1, 1], [2, 0, 0, 0], [0, 1, 1, 2]]
    for (x, _), y in zip(batches([4] * 4), np.array(labels), strict=True):
        x, y = world.share((x, y))
        net.backward(x, y)
        trainer.step(len(x), ignore_stale_grad=True)
    return weights(net)


@CHECKS.add
def gradient_stale_on_every_rank_raises(world):
    net = world.initialize(Branches())
    trainer = world.trainer(net)
    net.backward(batches()[0][0], np.arange(12) % 3)
    with pytest.raises(UserWarning, match=r"branches_dense3_bias.*ignore_stale_grad"):
        trainer.step(12)
    trainer.step(12, ignore_stale_grad=True)
    assert trainer.stats["samples"] == 12 * world.size


@PARITY.add
def several_contexts(world):
    """The last batch leaves some contexts without samples."""
    contexts = [mx.cpu(0)] if world.is_reference else [mx.cpu(1), mx.cpu(2)]
    net = world.initialize(mlp(), contexts)
    trainer = world.trainer(net, ADAM)
    for x, y in map(world.share, batches([12, 12, 12, 5])):
        for ctx, rows in zip(contexts, np.array_split(range(len(x)), len(contexts)), strict=True):
            if len(rows):
                backward(net, x[rows], y[rows], ctx)
        trainer.step(len(x))
    assert np.array_equal(*(net[0].weight.data(contexts[i]).asnumpy() for i in (0, -1)))
    return weights(net)


@PARITY.add
def moved_to_another_context(world):
    net = world.initialize(mlp())
    trainer = world.trainer(net, ADAM)
    for step, (x, y) in enumerate(map(world.share, batches())):
        ctx = mx.cpu(0 if world.is_reference else step // 2)
        net.collect_params().reset_ctx(ctx)
        backward(net, x, y, ctx)
        trainer.step(len(x))
    return weights(net)


@PARITY.add
def several_trainers(world):
    net = world.initialize(mlp())
    trainers = [world.trainer(net[:2], SGD), world.trainer(net[1:], ADAM)]
    for step, batch in enumerate(batches([12] * 6)):
        trainers[step % 2].step(world.backward(net, batch))
    return weights(net)


def typed(world, dtype, optimizer):
    net = mlp()
    net.cast(dtype)
    world.initialize(net)
    trainer = world.trainer(net, optimizer)
    for x, y in map(world.share, batches()):
        # The CPU has no float16 matrix product, so the loop computes in float32, as AMP does.
        with autograd.record():
            out = nd.array(x)
            for layer in net:
                weight, bias = (p.data().astype("float32") for p in (layer.weight, layer.bias))
                out = nd.tanh(nd.dot(out, weight, transpose_b=True) + bias)
            loss = LOSS(out, nd.array(y))
        loss.backward()
        trainer.step(len(x))
    assert net[0].weight.data().dtype == np.dtype(dtype)
    return weights(net)


@PARITY.add(tolerance=1e-3)
def float16_with_multi_precision(world):
    return typed(world, "float16", ("sgd", {**SGD[1], "multi_precision": True}))


@PARITY.add(when=lambda setting: not setting.options.get("update_on_kvstore"))
def float64(world):
    return typed(world, "float64", SGD)


@CHECKS.add(when=lambda setting: setting.workers > 1)
def float16_sum_that_overflows_is_skipped(world):
    weight = gluon.Parameter("weight", shape=(2,), dtype="float16", init="ones")
    weight.initialize()
    trainer = world.trainer([weight], ("sgd", {"multi_precision": True}))
    with autograd.record():
        loss = weight.data() * 40_000
    loss.backward()
    with pytest.warns(RuntimeWarning, match="non-finite"):
        trainer.step(1)
    assert (weight.data().asnumpy() == 1).all()


@PARITY.add
def amp_loss_scaler(world):
    net = world.initialize(mlp())
    trainer = world.trainer(net)
    # What amp.init_trainer does. amp.init itself would patch the operators for all later cases.
    trainer._amp_loss_scaler, trainer._amp_original_scale = LossScaler(), trainer._scale
    scales = []
    for step, (x, y) in enumerate(map(world.share, batches([12] * 6))):
        with (
            autograd.record(),
            amp.scale_loss(LOSS(net(nd.array(x)), nd.array(y)), trainer) as loss,
        ):
            autograd.backward(loss)
        if step == 1 and (world.is_reference or world.rank == world.size - 1):
            net[0].bias.grad()[0] = float("inf")
        trainer.step(len(x))
        scales.append(trainer._amp_loss_scaler.loss_scale)
    assert scales[-1] == scales[0] / 2
    return [*weights(net), np.log2(scales)]


@CHECKS.add
def deferred_shapes_give_the_right_first_step(world):
    mx.random.seed(world.rank)
    net = mlp(deferred=True)
    net.initialize(mx.init.Xavier())
    trainer = world.trainer(net)
    first, *rest = batches()
    count = world.backward(net, first)
    reference = mlp()
    reference.initialize()
    for parameter, values in zip(reference.collect_params().values(), weights(net), strict=True):
        parameter.set_data(values)
    trainer.step(count)
    world.train(net, trainer, rest)
    stock = gluon.Trainer(reference.collect_params(), *SGD)
    for x, y in [first, *rest]:
        backward(reference, x, y)
        stock.step(len(x))
    for ours, theirs in zip(weights(net), weights(reference), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert len(set(world.job.allgather(float(nd.random.uniform().asscalar())))) == world.size


@CHECKS.add
def rank_without_a_batch_learns_deferred_shapes(world):
    net = nn.HybridSequential()
    net.add(nn.Dense(5), nn.BatchNorm(), nn.Dense(CLASSES))
    net.initialize()
    trainer = world.trainer(net)
    with trainer.join():
        for x, y in batches() if world.rank == world.size - 1 else ():
            backward(net, x, y)
            trainer.step(len(x))
    assert trainer.stats["steps"] == 4
    assert net[1].running_mean.data().asnumpy().any()
    for other in world.job.allgather(weights(net)):
        assert all(map(np.array_equal, other, weights(net)))


@CHECKS.add
def numpy_mode_trains(world):
    mx.npx.set_np()
    try:
        net = nn.Dense(1, in_units=2, use_bias=False)
        net.initialize(mx.init.Constant(world.rank))
        trainer = world.trainer(net, ("sgd", {"learning_rate": 1}))
        with autograd.record():
            loss = net(mx.np.ones((1, 2)) * (world.rank + 1))
        loss.backward()
        trainer.step(1)
        np.testing.assert_allclose(net.weight.data().asnumpy(), -(world.size + 1) / 2, rtol=1e-6)
        trainer = world.trainer(net, accumulate=2)
        with autograd.record():
            loss = net(mx.np.ones((1, 2)))
        loss.backward()
        trainer.step(1)
        hg.save_checkpoint(world.path("numpy-mode"), net, trainer)
        hg.load_checkpoint(world.path("numpy-mode"), net, trainer)
        assert (net.weight.grad().asnumpy() == world.size * (world.rank == 0)).all()
    finally:
        mx.npx.reset_np()


@CHECKS.add(when=on_servers)
def float64_on_the_servers_is_refused(world):
    net = mlp()
    net.cast("float64")
    net.initialize()
    with pytest.raises(ValueError, match=r"float64.*update_on_kvstore=False"):
        hg.Trainer(net.collect_params(), "sgd", update_on_kvstore=True)
