"""sync_batch_norm. A case's weights include the running statistics."""

import copy
import itertools
import json
import runpy
from importlib import metadata
from pathlib import Path
from unittest import mock

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn
from mxnet.gluon.contrib.nn import SyncBatchNorm

import hvdgluon as hg
from hvdgluon.comm.job import current_group
from hvdgluon.trainers.batch_norm.operator import BatchNormPass

from .world import CHECKS, CLASSES, PARITY, backward, batches, several_ranks, weights

IMAGE = (2, 5, 5)
WIDTH = 16  # from which oneDNN uses its blocked layout
SGD = ("sgd", {"learning_rate": 0.05, "momentum": 0.9})


def conv(inputs=WIDTH):
    return nn.Conv2D(WIDTH, 3, padding=1, in_channels=inputs, use_bias=False)


def sequence(*layers):
    net = nn.HybridSequential()
    net.add(*layers)
    return net


class Branches(nn.HybridBlock):
    def __init__(self, norm=lambda **options: nn.BatchNorm(in_channels=WIDTH, **options)):
        super().__init__()
        with self.name_scope():
            self.stem = sequence(conv(2), norm(momentum=0.7), nn.Activation("tanh"))
            self.left = sequence(conv(), norm(scale=False), conv(), norm(center=False))
            self.right = sequence(norm(epsilon=0.1), conv(), norm(use_global_stats=True))
            self.head = sequence(nn.GlobalAvgPool2D(), nn.Dense(CLASSES, in_units=WIDTH))

    def hybrid_forward(self, F, x):
        x = self.stem(x)
        return self.head(F.tanh(self.left(x)) * F.tanh(self.right(x)))


def synced(world, net):
    return net if world.is_reference else hg.sync_batch_norm(net)


def uneven(world):
    """Cuts that give the ranks 1, 2, 5 and more images."""
    return [1, 3, 8][: world.size - 1]


def fit(world, net, data=None, optimizer=SGD, **options):
    trainer = world.trainer(net, optimizer, **options)
    for batch in data or batches([12] * 2, IMAGE):
        trainer.step(world.backward(net, batch, uneven(world)))
    return weights(net)


@PARITY.add
def batch_norm(world):
    return fit(world, synced(world, world.initialize(Branches())))


@PARITY.add
def batch_norm_in_a_graph_that_has_run(world):
    net = world.initialize(Branches())
    net.hybridize()
    net(nd.ones((1, *IMAGE)))
    synced(world, net.stem)
    return fit(world, synced(world, net), batches([12] * 4, IMAGE), accumulate=2)


@PARITY.add
def batch_norm_with_static_memory(world):
    net = synced(world, world.initialize(Branches()))
    net.hybridize(static_alloc=True, static_shape=True)
    return fit(world, net)


@PARITY.add
def batch_norm_in_resnet20(world):
    source = metadata.distribution("gluoncv").locate_file("gluoncv/model_zoo/cifarresnet.py")
    net = runpy.run_path(source)["cifar_resnet20_v1"](classes=CLASSES)  # the zoo is slow to import
    net.initialize()
    net(nd.ones((1, 3, 8, 8)))
    random = np.random.RandomState(0)
    for weight in net.collect_params(".*weight").values():
        weight.set_data(nd.array(random.uniform(-0.1, 0.1, weight.shape)))
    world.initial += weights(net)
    net.hybridize()
    optimizer = ("sgd", {"learning_rate": 0.01, "momentum": 0.9})
    size = 8 if world.size <= 3 else 12
    return fit(world, synced(world, net), batches([size] * 2, (3, 8, 8)), optimizer)


@PARITY.add
def batch_norm_on_any_axis(world):
    net = sequence(
        nn.BatchNorm(axis=-1, in_channels=5),
        nn.BatchNormReLU(in_channels=2),
        nn.Dense(6, in_units=5, flatten=False),
        nn.BatchNorm(axis=2, in_channels=5),
        nn.Dense(7, "tanh", in_units=60),
        nn.BatchNorm(in_channels=7),
        nn.Dense(CLASSES, in_units=7),
    )
    return fit(world, synced(world, world.initialize(net)))


@PARITY.add(when=several_ranks)
def batch_norm_in_any_layout(world):
    """Convolutions give blocked arrays, and Dense and reshape give plain gradients and views."""

    def norm(axis=1, channels=WIDTH):
        layer = nn.BatchNorm(axis, in_channels=channels)
        plain = nn.HybridLambda(lambda F, x: F.SwapAxis(x))  # MXNet's own layer fails on some
        return sequence(plain, layer, plain) if world.is_reference else layer

    net = sequence(
        *(conv(2), norm(-2, 5), conv(), norm(-3)),
        *(conv(), nn.HybridLambda(lambda F, x: x.reshape((0, 0, -1))), norm()),
        *(nn.Conv1D(WIDTH, 3, in_channels=WIDTH, use_bias=False), norm(), nn.Activation("tanh")),
        *(nn.Conv1D(WIDTH, 20, in_channels=WIDTH, use_bias=False), norm()),
        nn.Dense(CLASSES, in_units=4 * WIDTH),
    )
    net = synced(world, world.initialize(net))
    fit(world, net, batches([12], IMAGE))
    net.hybridize()
    return fit(world, net, batches([12], IMAGE))


@CHECKS.add(when=lambda setting: several_ranks(setting) and "HVDGLUON_FUSED" not in setting.env)
def batch_norm_runs_in_c_with_one_exchange_each_way(world):
    net = sequence(conv(2), nn.BatchNorm(in_channels=WIDTH), conv())
    hg.sync_batch_norm(world.initialize(net))
    with mock.patch.object(BatchNormPass, "__init__", side_effect=AssertionError):
        with autograd.record():
            y = net(nd.ones((2, *IMAGE)))
        y.backward()
        exchange = current_group().header_exchange
        nd.waitall()
        with mock.patch.object(exchange, "exchange", wraps=exchange.exchange) as spy:
            with autograd.record():
                y = net(nd.ones((2, *IMAGE)))
            y.backward()
            nd.waitall()
    assert spy.call_count == (0 if current_group().is_in_shared_memory else 2)


@CHECKS.add(when=several_ranks)
def batch_norm_adds_to_a_blocked_gradient(world):
    values, heads = np.random.RandomState(0).randn(2, 12, WIDTH, 5, 5).astype("float32")
    convolution = conv()
    convolution.initialize(mx.init.Constant(0.01))

    def gradient(layer, values, heads):
        layer.initialize()
        x = convolution(nd.array(values))
        autograd.mark_variables([x], [blocked := convolution(nd.array(values))], "add")
        with autograd.record():
            y = layer(x)
        y.backward(convolution(nd.array(heads)))
        return blocked.asnumpy()

    (expected,) = world.share([gradient(nn.BatchNorm(), values, heads)])
    ours = gradient(hg.sync_batch_norm(nn.BatchNorm()), *world.share([values, heads]))
    np.testing.assert_allclose(ours, expected, atol=1e-5)


@PARITY.add
def batch_norm_in_a_symbol_block(world):
    """As in GluonCV's detectors."""
    inner, data = world.initialize(Branches()), mx.sym.var("data")
    inner.left[1].gamma.set_data(nd.zeros(WIDTH))  # fixed, so the operator resets it
    net = sequence(gluon.SymbolBlock(inner(data), data, inner.collect_params()))
    synced(world, net).hybridize()
    fit(world, net)
    return weights(inner)


@PARITY.add
def batch_norm_after_save_and_load(world):
    """Unlike save_parameters, these two write and read the graphs."""
    net = synced(world, world.initialize(sequence(Branches())))
    net[0].hybridize()
    net(nd.ones((1, *IMAGE)))
    net.save(path := world.path(f"saved-{world.rank}"))
    assert "Custom" not in Path(f"{path}-model.json").read_text()
    net[0].hybridize()  # drops the compiled graph
    net.load(path)
    return fit(world, net)


@PARITY.add
def gluons_sync_batch_norm(world):
    kind = nn.BatchNorm if world.is_reference else SyncBatchNorm
    extra = {} if world.is_reference else {"num_devices": 8}
    net = Branches(lambda **options: kind(in_channels=WIDTH, **options, **extra))
    return fit(world, synced(world, world.initialize(net)))


@PARITY.add
def batch_norm_with_ranks_that_have_no_batch(world):
    net = synced(world, world.initialize(Branches()))
    net.hybridize()
    trainer = world.trainer(net, SGD)
    first, second, third = batches([12] * 3, IMAGE)
    with trainer.join():
        trainer.step(world.backward(net, first))
        if world.rank == world.size - 1 or world.is_reference:
            backward(net, *second)
            trainer.step(12)
    trainer.step(world.backward(net, third, [12] * (world.size - 1)))
    return weights(net)


@CHECKS.add(when=several_ranks)
def batch_norm_keeps_the_variance_beside_a_large_mean(world):
    x = (1e4 + np.random.RandomState(0).randn(24, 3, 20)).astype("float32")
    layer = hg.sync_batch_norm(nn.BatchNorm(momentum=0))
    layer.initialize()
    with autograd.record():
        y = layer(nd.array(world.share([x])[0]))
    y.backward()
    exact = x.astype(float).var(axis=(0, 2))
    np.testing.assert_allclose(layer.running_var.data().asnumpy(), exact, rtol=1e-3)


@CHECKS.add(when=several_ranks)
def batch_norm_keeps_the_variance_when_the_first_value_is_an_outlier(world):
    x = np.zeros((24, 3, 20_000), "float32")
    x[:, 1] = 1e-3 * np.random.RandomState(0).randn(24, 20_000)
    x[0, :, 0] = 0.7, 3.3, 1001.1
    layer = hg.sync_batch_norm(nn.BatchNorm(momentum=0))
    layer.initialize()
    with autograd.record():
        y = layer(nd.array(world.share([x])[0]))
    y.backward()
    for statistic, exact in ((layer.running_mean, np.mean), (layer.running_var, np.var)):
        expected = exact(x.astype(float), axis=(0, 2))
        np.testing.assert_allclose(statistic.data().asnumpy(), expected, rtol=1e-4)


@CHECKS.add(when=several_ranks)
def batch_norm_keeps_its_statistics_through_a_nan_batch(world):
    net = hg.sync_batch_norm(world.initialize(Branches()))
    trainer = world.trainer(net, SGD)
    good, bad = batches([12] * 2, IMAGE)
    trainer.step(world.backward(net, good))
    before = weights(net)
    bad[0][0] = np.nan
    with pytest.warns(RuntimeWarning, match="non-finite"):
        trainer.step(world.backward(net, bad))
        world.barrier()
    for old, new in zip(before, weights(net), strict=True):
        np.testing.assert_array_equal(new, old)


@CHECKS.add(when=several_ranks)
def batch_norm_in_other_types(world):
    x = np.random.RandomState(0).randn(12, 3, 4)
    expected = (x - x.mean(axis=(0, 2), keepdims=True)) / x.std(axis=(0, 2), keepdims=True)
    for dtype, tolerance in (("float16", 4e-3), ("float64", 1e-4)):
        layer = hg.sync_batch_norm(nn.BatchNorm())
        layer.cast(dtype)
        layer.initialize()
        with autograd.record():
            y = layer(nd.array(world.share([x])[0], dtype=dtype))
        y.backward()
        assert y.dtype == np.dtype(dtype)
        np.testing.assert_allclose(y.asnumpy(), world.share([expected])[0], atol=tolerance)


@CHECKS.add(when=several_ranks)
def batch_norm_takes_sparse_arrays(world):
    values, heads = np.random.RandomState(0).randn(2, 12, 5).astype("float32").clip(0)
    values[::3] = heads[1::3] = 0

    def results(layer, values, heads, stype, is_hybrid, gradient):
        layer.initialize()
        layer.hybridize(is_hybrid)
        x = nd.array(values).tostype(stype)
        x.attach_grad(stype=stype if gradient else "default")
        with autograd.record():
            y = layer(x)
        y.backward(nd.array(heads).tostype(stype))
        return [y.asnumpy(), x.grad.asnumpy()]

    for kind in itertools.product(("csr", "row_sparse"), (False, True), (False, True)):
        expected = world.share(results(nn.BatchNorm(), values, heads, *kind[:2], False))
        ours = results(hg.sync_batch_norm(nn.BatchNorm()), *world.share([values, heads]), *kind)
        np.testing.assert_allclose(ours, expected, atol=1e-5, err_msg=str(kind))


@CHECKS.add(when=several_ranks)
def batch_norm_with_numpy_arrays(world):
    x = np.random.RandomState(0).randn(12, 3).astype("float32")
    with mx.util.np_shape(), mx.util.np_array():
        net = hg.sync_batch_norm(sequence(nn.BatchNorm(momentum=0)))
        net.initialize()
        net.hybridize()
        with autograd.record():
            y = net(mx.np.array(world.share([x])[0]))
        y.backward()
        nd.waitall()
        np.testing.assert_allclose(net[0].running_var.data().asnumpy(), x.var(axis=0), rtol=1e-5)


@CHECKS.add(when=several_ranks)
def batch_norm_infers_and_exports_on_one_rank(world):
    net = hg.sync_batch_norm(world.initialize(Branches()))
    net.hybridize()
    fit(world, net)
    if world.rank:
        return
    x, calls = nd.array(batches([3], IMAGE)[0][0]), world.job._group.watchdog.calls
    expected, wrapped = net(x).asnumpy(), sequence(nn.Activation("relu"), net)
    assert world.job._group.watchdog.calls == calls
    assert "Custom" not in net(mx.sym.var("data")).tojson()
    for block in (net, wrapped):
        block.hybridize()
        output = block(x).asnumpy()
        block.export(path := world.path("exported"))
        nodes = json.loads(Path(f"{path}-symbol.json").read_text())["nodes"]
        assert [node["op"] for node in nodes].count("BatchNorm") == 5
        loaded = gluon.SymbolBlock.imports(f"{path}-symbol.json", "data", f"{path}-0000.params")
        assert set(loaded.collect_params()) == set(net.collect_params())
        np.testing.assert_allclose(loaded(x).asnumpy(), output, atol=1e-5)
    wrapped.hybridize(False)
    np.testing.assert_allclose(copy.deepcopy(net)(x).asnumpy(), expected, atol=1e-5)


@PARITY.add
def a_trainer_converts_gluons_sync_batch_norm(world):
    def norm(**options):
        if world.is_reference:
            return nn.BatchNorm(in_channels=WIDTH, **options)
        return SyncBatchNorm(WIDTH, num_devices=world.size, **options)

    return fit(world, world.initialize(Branches(norm)))


@CHECKS.add
def batch_norm_refuses_several_contexts(world):
    net = world.initialize(Branches(), [mx.cpu(0), mx.cpu(1)])
    with pytest.raises(ValueError, match="one process for each device"):
        hg.sync_batch_norm(net)


@CHECKS.add(when=several_ranks)
def ranks_in_different_batch_norm_layers_get_an_error(world):
    net = hg.sync_batch_norm(world.initialize(Branches()))
    with autograd.train_mode():
        (net.left[1] if world.rank else net.stem[1])(nd.ones((2, WIDTH, 3, 3)))
    with pytest.raises(RuntimeError, match="different batch-norm layers"):
        world.barrier()
    fit(world, net)
