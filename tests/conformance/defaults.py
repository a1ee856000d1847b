"""Ordinary programs on two ranks, with default settings. Each asserts the right value."""

import contextlib
import copy
import random
from unittest import mock

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn
from mxnet.gluon.utils import clip_global_norm as clip_under_another_name

import hvdgluon as hg
import hvdgluon.horovod as hvd
from hvdgluon.errors import JobError, UsageError
from hvdgluon.estimator import Estimator

from .world import CHECKS

SGD = "sgd", {"learning_rate": 1.0}
NAMES = set()


def case(function=None, when=lambda setting: True):
    def register(function):
        NAMES.add(function.__name__)
        return CHECKS.add(function, when=lambda setting: setting.workers == 2 and when(setting))

    return register(function) if function else register


def unit(inputs=1, dtype="float32", bias=False):
    """A sample's gradient is the sample, so SGD at rate 1 moves the weight by minus their mean."""
    net = nn.Dense(1, in_units=inputs, use_bias=bias, dtype=dtype)
    net.initialize("zeros")
    return net


def backward(net, x):
    with autograd.record():
        loss = net(x)
    loss.backward()


def value(parameter):
    return parameter.data().asnumpy().ravel()


def expect(got, expected, rtol=1e-5):
    np.testing.assert_allclose(got, expected, rtol=rtol)


def numbers(count):
    return gluon.data.ArrayDataset(np.arange(count, dtype="float32").reshape(-1, 1))


# Edits by hand


def shares(world, trainer=None, deferred=False):
    """The global gradient is (3, 4)."""
    net = unit(0 if deferred else 2)
    trainer = (trainer or world.trainer)(net.collect_params(), SGD)
    backward(net, nd.array([[[3, 0]], [[0, 4]]][world.rank]))
    return net, trainer, net.weight.grad()


@case
def clipping_a_share_fails_at_once(world):
    for deferred, clip in enumerate(
        [
            lambda g: gluon.utils.clip_global_norm([g], 1.0),
            lambda g: clip_under_another_name([g], 100.0, check_isfinite=False),
            lambda g: nd.clip(g, -1, 1, out=g),
            lambda g: g.clip(-1, 1),
        ]
    ):
        net, trainer, gradient = shares(world, deferred=deferred % 2)
        with pytest.raises(UsageError, match=r"clip_norm=.*allreduce_grads"):
            clip(gradient)
        trainer.allreduce_grads()
        gluon.utils.clip_global_norm([gradient], 1.0)
        trainer.update(1)
        expect(value(net.weight), [-0.3, -0.4])


@case
def clipping_a_share_by_hand_fails_in_the_step(world):
    def in_place(gradient):
        if (norm := (gradient**2).sum().sqrt().asscalar()) > 3.5:
            gradient[:] *= 3.5 / norm

    def assigned(gradient):
        gradient[:] = gradient / nd.norm(gradient)

    def through_the_weight(_):
        in_place(net.weight.data().grad)

    def copied(gradient):
        (nd.minimum(1, 3.5 / nd.norm(gradient)) * gradient).copyto(gradient)

    def by_value(gradient):
        gradient[:] = np.clip(gradient.asnumpy(), -1, 1)

    for clip in (in_place, assigned, through_the_weight, copied, by_value):
        net, trainer, gradient = shares(world)
        for _ in range(2):  # the first step of a trainer goes another way
            clip(gradient)
            with pytest.raises(JobError, match="clip_norm="):
                trainer.step(1)
            backward(net, nd.zeros((1, 2)))
            trainer.step(1)
            backward(net, nd.array([[[3, 0]], [[0, 4]]][world.rank]))
        assert not value(net.weight).any()


@case
def edits_that_are_right_on_a_share(world):
    net, trainer, gradient = shares(world)
    assert nd.norm(gradient).asscalar() == 3 + world.rank
    gradient *= 0.5
    gradient[:] = gradient * nd.array([[1, 0]])
    trainer.step(1)
    expect(value(net.weight), [-0.75, 0])
    net, trainer, gradient = shares(world)
    assert nd.norm(gradient).asscalar() == 3 + world.rank
    gradient *= 1 + world.rank  # as after a mean loss
    trainer.step(1 + world.rank)
    expect(value(net.weight), [-1, -8 / 3])


@case
def watched_arrays_are_ordinary_ones_to_mxnet(world):
    for numpy_mode in (False, True):
        with mx.util.np_shape(numpy_mode), mx.util.np_array(numpy_mode):
            net, create = unit(2), mx.np.array if numpy_mode else nd.array
            trainer = world.trainer(net, SGD)
            backward(net, create([[1, 2]]))
            for array in (net.weight.data(), net.weight.grad()):
                plain = create([[0, 0]])
                with mock.patch.object(type(plain), "asnumpy", side_effect=AssertionError):
                    plain[:], array[0] = array, plain[0] + 1
                    array[:] = plain
                assert type(array[0]) is type(copy.deepcopy(array)) is type(plain)
            trainer.step(1)
            expect(value(net.weight), [-1, -2])


@case
def a_stock_trainer_may_clip_its_own_gradient(world):
    ours = []
    for kind in (hvd.DistributedTrainer, gluon.Trainer):

        def after_ours(params, optimizer, kind=kind):
            ours.append(world.trainer(params, optimizer))
            return kind(params, *optimizer)

        _, trainer, gradient = shares(world, after_ours)
        assert gluon.utils.clip_global_norm([gradient], 1.0) == 3 + world.rank
        trainer.step(1)


@case
def weights_edited_on_one_rank_are_caught(world):
    for edit in (lambda p: p.set_data(nd.ones((1, 1))), lambda p: p.data().__iadd__(1)):
        net = unit()
        trainer = world.trainer(net, SGD)
        for _ in range(3):
            backward(net, nd.ones((1, 1)))
            trainer.step(1)
        if world.rank:
            edit(net.weight)
        backward(net, nd.ones((1, 1)))
        with pytest.raises(JobError, match="broadcast_parameters"):
            trainer.step(1)
        with pytest.raises(JobError, match="broadcast_parameters"):
            hg.save_checkpoint(world.path("drifted"), net, trainer)


@case
def the_rest_of_the_net_must_be_equal(world):
    class Net(nn.Block):
        def __init__(self):
            super().__init__()
            self.body, self.head, self.unused = (nn.Dense(1, in_units=1) for _ in range(3))

        def forward(self, x):
            return self.head(self.body(x))

    for is_equal in (False, True):
        net = Net()
        net.initialize(mx.init.Constant(1 + world.rank))
        if is_equal:
            hg.broadcast_parameters(net.body.collect_params())
        trainer = world.trainer(net.head, SGD)
        backward(net, nd.ones((1, 1)))
        refused = pytest.raises(JobError, match=rf"{net.body.weight.name}.*broadcast_parameters")
        with contextlib.nullcontext() if is_equal else refused:
            trainer.step(1)


# Types and frozen weights


@case(when=lambda setting: not setting.options)
def float64_keeps_its_digits(world):
    x = nd.array([[[1 + 1e-10]], [[-1]]][world.rank], dtype="float64")
    for accumulate in (1, 2):
        net = unit(dtype="float64")
        trainer = world.trainer(net, SGD, accumulate=accumulate)
        for _ in range(2):
            backward(net, x)
            trainer.step(1)
            hg.save_checkpoint(world.path("float64"), net, trainer)
            hg.load_checkpoint(world.path("float64"), net, trainer)
        expect(value(net.weight), -1e-10 / accumulate, rtol=1e-4)
    layer = hg.sync_batch_norm(nn.BatchNorm(epsilon=1e-30))
    layer.cast("float64")
    layer.initialize()
    with autograd.train_mode():
        expect(layer(x * 0 + 1 + 1e-10 * world.rank).asnumpy(), 2 * world.rank - 1, rtol=1e-4)


@case
def bias_trains_beside_a_frozen_weight(world):
    for hybrid, freezes_later, only_bias in np.ndindex(2, 2, 2):
        net = unit(bias=True)
        net.hybridize(bool(hybrid))
        net.weight.grad_req = "write" if freezes_later else "null"
        trainer = world.trainer([net.bias] if only_bias else net, SGD)
        net.weight.grad_req = "null"
        for _ in range(2):
            backward(net, nd.ones((1, 1)))
            trainer.step(1)
        expect([*value(net.bias), *value(net.weight)], [-2, 0])


# Batch norm


def norm_layer(**options):
    net = nn.HybridSequential()
    net.add(nn.BatchNorm(in_channels=1, **options))
    net.initialize()
    return net


@case
def running_statistics_are_equal_on_all_ranks(world):
    """Rank 1 has three times the samples, and then none. The mean is one process's."""
    net = norm_layer(momentum=0.5)
    net.add(nn.BatchNorm(in_channels=1, use_global_stats=True))
    net[1].initialize()
    net[1].running_mean.set_data(nd.array([0.1]))
    trainer, expected = world.trainer(net, SGD), 0.0
    for rows in ([2, 2], [2, 6], [2, 6], [2, 0], [2, 2]):
        if rows[world.rank]:
            backward(net, nd.full((rows[world.rank], 1), 2 + 10 * world.rank))
        trainer.step(rows[world.rank])
        expected = (expected + np.average([2, 12], weights=rows)) / 2
        expect(value(net[0].running_mean), expected)
        first, second = world.job.allgather([value(p) for p in net.collect_params().values()])
        assert np.array_equal(first, second)
    assert value(net[1].running_mean) == np.float32(0.1)


@case
def statistics_that_the_trainer_was_not_handed_are_equal_too(world):
    net = nn.Sequential()
    net.add(nn.BatchNorm(momentum=0.5), nn.Dense(1))
    net.initialize()
    trainer = world.trainer(net.collect_params(".*(weight|bias|gamma|beta)"), SGD)
    for _ in range(2):
        backward(net, nd.array([[1], [3]]) + 8 * world.rank)
        trainer.step(2)
    expect(value(net[0].running_mean), 4.5)


@case
def running_statistics_cost_no_collective_call(world):
    def calls(net):
        trainer, watchdog = world.trainer(net, SGD), world.job._group.watchdog
        for _ in range(3):
            before = watchdog.calls
            backward(net, nd.array([[0], [1 + world.rank]]))
            trainer.step(2)
            assert trainer.stats["skipped"] == 0
        return watchdog.calls - before

    assert calls(norm_layer()) == calls(unit()) == 1


@case
def a_copy_of_a_converted_net_has_its_own_layers(world):
    student = hg.sync_batch_norm(norm_layer())
    nets, own, got = (copy.deepcopy(student), student), 2.0 * world.rank - 1, []
    for _ in range(40):
        inputs = nd.full((2, 1), own + 100), nd.full((2, 1), own)
        with autograd.train_mode():
            outputs = [net(x) for net, x in zip(nets, inputs, strict=True)]
        got += [y[0].asscalar() for y in outputs]
    expect(got, own, rtol=1e-2)


@case
def running_statistics_are_read_after_they_are_written(world):
    for flags in ({"active": False}, {}, {"static_alloc": True, "static_shape": True}):
        net, got = hg.sync_batch_norm(norm_layer(momentum=0)), []
        net.hybridize(**flags)
        for mean in range(10, 50, 10):
            backward(net, nd.array([[mean - 1], [mean + 1]]))
            statistic = copy.deepcopy(net[0].running_mean) if mean == 20 else net[0].running_mean
            got.append(statistic.data().copy())
        expect([each.asscalar() for each in got], range(10, 50, 10))


def window_with_a_missing_batch(world, net, step):
    for mean in (0, 100):
        has_batch = bool(mean or world.rank == 0)
        if has_batch:
            with autograd.record():
                loss = net(nd.array([[mean - 1], [mean + 1]])) * nd.array([[-1], [1]])
            loss.backward()
        step(2 * has_batch)


@case
def a_rank_without_a_batch_inside_a_window(world):
    """Each sample's gradient of gamma is 1."""
    net = hg.sync_batch_norm(norm_layer(momentum=0.5))
    trainer = world.trainer(net, SGD, accumulate=2)
    window_with_a_missing_batch(world, net, trainer.step)
    assert abs(value(net[0].gamma)) < 1e-3
    expect(value(net[0].running_mean), 50)


@case
def a_missing_batch_in_a_scripts_own_window_is_refused(world):
    net = hg.sync_batch_norm(norm_layer())
    net.collect_params().setattr("grad_req", "add")
    trainer = world.trainer(net, SGD)
    window_with_a_missing_batch(world, net, lambda count: None)
    with pytest.raises(JobError, match=r"On rank 1.*fewer passes.*accumulate="):
        trainer.step(2)


@case
def a_forward_pass_without_its_backward_pass_is_refused(world):
    net = hg.sync_batch_norm(norm_layer())
    with autograd.record():
        loss = net(nd.ones((2, 1)))
    if world.rank == 0:
        loss.backward()
    with pytest.raises(JobError, match="but not its backward pass"):
        world.barrier()


@case
def a_scripts_own_batch_norm_block_is_converted_or_refused(world):
    class Own(nn.HybridBlock):
        def __init__(self, normalizes):
            super().__init__()
            self.normalizes = normalizes
            for name in ("gamma", "beta", "running_mean", "running_var"):
                options = {"shape": 1, "init": "zeros", "differentiable": "_" not in name}
                setattr(self, name, self.params.get(name, **options))
            self.initialize()

        def hybrid_forward(self, F, x, gamma, beta, running_mean, running_var):
            return F.BatchNorm(x, gamma, beta, running_mean, running_var) if self.normalizes else x

    with autograd.train_mode():
        y = hg.sync_batch_norm(Own(True))(nd.full((2, 1), world.rank * 10))
        with pytest.raises(UsageError, match=r"does not call F\.BatchNorm"):
            hg.sync_batch_norm(Own(False))(y)
    expect(y.asnumpy(), 2 * world.rank - 1, rtol=1e-3)


# Data and metrics


@case
def rmse_is_one_processes_or_refused(world):
    """One process sees the errors 0, 0, 3 and 4 as one batch."""
    own, exact = mx.metric.RMSE(), mx.metric.RMSE()
    for error in hg.DataLoader(np.array([0, 0, 3, 4], "float32"), global_batch_size=4):
        own.update([nd.zeros_like(error)], [error])
        exact.update(*hg.gather_batch([nd.zeros_like(error), error]))
    with pytest.raises(UsageError, match="gather_batch"):
        hg.reduce_metric(own)
    expect(exact.get()[1], 2.5)


@case
def a_list_from_a_set_is_one_data_set(world):
    values = [float(name) for name in {str(number) for number in range(48)}]
    loader = hg.DataLoader(gluon.data.ArrayDataset(np.array(values, "float32")), 4)
    seen = world.job.allgather([value for x in loader for value in x.asnumpy().tolist()])
    assert len({value for part in seen for value in part}) == 48


@case
def data_sets_that_differ_are_refused(world):
    class Files(gluon.data.Dataset):
        def __init__(self, names):
            self.items = [(f"/host-{world.rank}/{name}.jpg", 0) for name in names]

        def __len__(self):
            return len(self.items)

        def __getitem__(self, index):
            return np.float32(index)

    order = list(range(8))[:: 1 - 2 * world.rank]
    for dataset, options in [
        (gluon.data.ArrayDataset(np.zeros(8), nd.array(order)).transform_first(abs), {}),
        (Files(order), {}),
        (numbers(8 + world.rank), {}),
        (numbers(8), {"shuffle": True, "seed": world.rank}),
        (numbers(8), {"sampler": order}),
        (numbers(8), {"sampler": hg.SplitSampler(8)}),
    ]:
        list(hg.DataLoader(dataset, 2, **options))
        with pytest.raises(JobError, match="loaders differ"):
            world.barrier()
    list(hg.DataLoader(Files(range(8)), 2))
    list(hg.DataLoader(Files(order), 2, shard=False))
    if world.rank:
        next(iter(hg.DataLoader(numbers(4), 2)))
    world.barrier()


@case
def a_seeded_script_augments_differently_on_each_rank(world):
    def augment(_):
        return np.array([np.random.rand(), random.random(), nd.random.uniform().asscalar()])

    def noise(**options):
        for seed in (random.seed, np.random.seed, mx.random.seed):
            seed(1)
        loader = hg.DataLoader(numbers(8).transform(augment), 2, batchify_fn=np.array, **options)
        return np.concatenate([*loader, *loader])

    for options in ({}, {"num_workers": 1}, {"num_workers": 1, "thread_pool": True}):
        assert len(np.unique(world.job.allgather(noise(**options)))) == 2 * 2 * 4 * 3
    assert np.array_equal(noise(), noise())
    assert len(set(world.job.allgather((np.random.rand(), random.random())))) == 1


@case
def a_first_batch_leaves_seeded_ranks_alike(world):
    mx.random.seed(1)
    teacher = nn.Dense(1)
    teacher.initialize()
    teacher(next(iter(hg.DataLoader(numbers(8), 2, auto_reload=True))))
    expect(*world.job.allgather(value(teacher.weight)))


@case
def another_trainer_does_not_move_the_loader(world):
    other, loader = unit(), hg.DataLoader(numbers(16), 2)
    trainer = world.trainer(other, SGD)
    for _ in loader:
        before = loader.state_dict()
        backward(other, nd.ones((1, 1)))
        trainer.step(1)
        assert loader.state_dict() == before


@case
def estimator_applies_each_epochs_last_window(world):
    """Three batches with `accumulate=2` are two updates, each of which halves the error."""
    net, ones = unit(), np.ones((6, 1), "float32")
    trainer = world.trainer(net, ("sgd", {"learning_rate": 0.5}), accumulate=2)
    estimator = Estimator(net, gluon.loss.L2Loss(), train_metrics=mx.metric.MAE(), trainer=trainer)
    estimator.logger.disabled = True
    estimator.fit(hg.DataLoader(gluon.data.ArrayDataset(ones, ones), 1), epochs=2)
    expect(value(net.weight), 1 - 0.5**4)
    expect(estimator.train_metrics[0].get()[1], (0.25 + 0.25 + 0.125) / 3)


# Checkpoints


@case
def a_save_before_the_first_step_loses_no_batch(world):
    net, loader = unit(), hg.DataLoader(numbers(8), 2)
    trainer = world.trainer(net, SGD)
    for _ in loader:
        hg.save_checkpoint(world.path("before"), net, trainer, loader)
        break
    loader = hg.DataLoader(numbers(8), 2)
    hg.load_checkpoint(world.path("before"), net, trainer, loader)
    for x in loader:
        backward(net, x)
        trainer.step(len(x))
    expect(value(net.weight), -1.5 - 5.5)


@case
def a_larger_job_counts_the_rest_of_an_epoch_once(world):
    net, loader = unit(), hg.DataLoader(numbers(5), global_batch_size=4)
    trainer = world.trainer(net, SGD, accumulate=2)
    backward(net, nd.array([[0, 1], [2, 3]][world.rank]).reshape((2, 1)))
    trainer.step(2)
    loader.load_state_dict(loader.state_dict() | {"position": 4})  # where a job of one stopped
    hg.save_checkpoint(world.path("rest"), net, trainer, loader)
    hg.load_checkpoint(world.path("rest"), net, trainer, loader)
    for x in loader:
        backward(net, x)
        trainer.step(len(x))
    expect(value(net.weight), -2)
    assert (loader.epoch, trainer.stats["samples"]) == (1, 5)


def rates_of_runs(world, name, *runs):
    """Each run resumes the one before, and takes two steps. Returns how far each step went."""
    rates = []
    for settings, prepare in runs:
        net = unit()
        trainer = world.trainer(net, ("sgd", settings))
        prepare(net, trainer)
        with contextlib.suppress(FileNotFoundError):
            hg.load_checkpoint(world.path(name), net, trainer)
        for _ in range(2):
            before = value(net.weight)
            backward(net, nd.ones((1, 1)))
            trainer.step(1)
            rates.append((before - value(net.weight)).item())
        if "lr_scheduler" not in settings:
            trainer.set_learning_rate(trainer.learning_rate / 2)
        hg.save_checkpoint(world.path(name), net, trainer)
    return pytest.approx(rates, abs=1e-5)


@case
def a_resume_keeps_what_the_user_has_changed(world):
    def built(**settings):
        return settings, lambda net, trainer: None

    def cosine(length):
        return built(lr_scheduler=mx.lr_scheduler.CosineScheduler(length, base_lr=1))

    def factor(rate):
        return built(lr_scheduler=mx.lr_scheduler.FactorScheduler(1, 0.5, base_lr=rate))

    one, three = built(learning_rate=1), built(learning_rate=3)
    assert rates_of_runs(world, "rate", one, one, three, three) == [1, 1, 0.5, 0.5, 3, 3, 1.5, 1.5]
    longer = rates_of_runs(world, "cosine", cosine(2), cosine(6), cosine(3))
    assert longer == [0.5, 0, 0.5, 0.25, 0, 0]
    assert rates_of_runs(world, "factor", factor(1), factor(8)) == [1, 0.5, 2, 1]
    set_later = {"learning_rate": 1}, lambda net, trainer: trainer.set_learning_rate(4)
    multiplied = {"learning_rate": 1}, lambda net, trainer: setattr(net.weight, "lr_mult", 5)
    got = rates_of_runs(world, "later", one, set_later, set_later, multiplied)
    assert got == [1, 1, 4, 4, 2, 2, 5, 5]
