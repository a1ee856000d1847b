"""AsyncTrainer and ElasticTrainer on the engines. Each setting runs its cases in one job."""

import functools
import os
import tempfile
import time
import warnings
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from async_models import SUM, Sums, assert_close, fit, optimizers, reference, seeded_mlp
from conformance.world import backward, batches, mlp, weights
from mxnet import autograd, gluon, nd

import hvdgluon as hg

SETTINGS = {
    "alone": ("local", 1, None),
    "one server": ("kvstore", 3, 1),
    "two servers": ("kvstore", 3, 2),
    "horovod": ("horovod", 3, None),
}
ASYNC = ("one server", "two servers")
CASES = {}


def case(*settings):
    def register(function):
        CASES[function.__name__] = (function, settings)
        return function

    return register


def in_turn(job, *turns):
    """Each turn is a rank and what it does, while the others wait."""
    for rank, action in turns:
        if job.rank == rank:
            action()
        job.barrier()


@case("alone", *ASYNC)
def one_worker_equals_the_reference(job, folder):
    for name, optimizer in optimizers().items():
        net = seeded_mlp()
        trainer = hg.AsyncTrainer(net.collect_params(), *optimizer)
        if job.rank == job.size - 1:
            fit(net, trainer)
        trainer.finish()
        assert_close(weights(net), reference(name))


@case(*ASYNC)
def every_push_counts_once(job, folder):
    for options in ({}, {"pull_every": 4}, {"max_staleness": 1000}):
        net = Sums()
        trainer = hg.AsyncTrainer(net.collect_params(), *SUM, **options)
        for _ in range(30 + job.rank):
            net.push(trainer, 100**job.rank, samples=1 + job.rank)
        trainer.finish()
        assert net.value() == -323130
        stats = trainer.stats
        assert sum(stats["staleness"].values()) == stats["accepted"] == 30 + job.rank
        assert trainer.optimizer.num_update == 93


@case(*ASYNC)
def stale_gradients_are_dropped_everywhere(job, folder):
    net = Sums()
    trainer = hg.AsyncTrainer(net.collect_params(), *SUM, max_staleness=2)
    push = functools.partial(net.push, trainer, 10**job.rank)
    in_turn(job, (0, push), (0, push), (1, push), (2, push), (2, push))
    trainer.finish()
    assert net.value() == -112
    assert trainer.stats["staleness"] == [{0: 2}, {2: 1}, {0: 1, 3: 1}][job.rank]
    assert trainer.stats["dropped"] == (job.rank == 2)


@case("alone", *ASYNC)
def unusable_gradients_never_arrive(job, folder):
    net = Sums()
    trainer = hg.AsyncTrainer(net.collect_params(), *SUM)
    for bad in (np.nan, np.inf):
        with pytest.warns(RuntimeWarning, match="non-finite"):
            net.push(trainer, bad)
    trainer.step(0)
    net.push(trainer, 1)
    with pytest.raises(UserWarning, match="ignore_stale_grad"):
        trainer.step(1)
    trainer.finish()
    assert (net.value(), trainer.stats["skipped"]) == (-job.size, 2)


@case(*ASYNC)
def between_pulls_a_worker_follows_itself(job, folder):
    net, seen = Sums(), []
    trainer = hg.AsyncTrainer(net.collect_params(), *SUM, pull_every=3)

    def push():
        net.push(trainer, 10**job.rank)
        seen.append(net.value())

    in_turn(job, *[(1, push)] * 3, *[(0, push)] * 3)
    trainer.finish()
    assert seen == [[-1, -2, -33], [-10, -20, -30], []][job.rank]


class Slow(mx.optimizer.Optimizer):
    def __init__(self, log):
        super().__init__()
        self.log = log
        self.worker = os.getpid()

    def update(self, index, weight, grad, state):
        if os.getpid() != self.worker:
            time.sleep(0.01)
            with open(self.log, "a") as file:
                file.write("." * index)


@case("one server")
def a_slow_server_holds_the_workers_back(job, folder):
    net, log = Sums(), Path(folder, "updates")
    log.touch()
    trainer = hg.AsyncTrainer(net.collect_params(), Slow(str(log)), pull_every=1000)
    for pushed in range(1, 21) if job.rank == 0 else ():
        net.push(trainer, 1)
        assert pushed - len(log.read_text()) <= 1
    trainer.finish()
    assert len(log.read_text()) == 20


@case("alone", *ASYNC)
def one_rank_saves_and_any_trainer_resumes(job, folder):
    data = batches((12,) * 6)
    for name in ("adam", "nadam"):
        path, net = f"{folder}/{name}", seeded_mlp()
        trainer = hg.AsyncTrainer(net.collect_params(), *optimizers()[name])
        save = functools.partial(hg.save_checkpoint, path, net, trainer, extra=name)
        in_turn(job, (0, functools.partial(fit, net, trainer, data[:3])), (job.size - 1, save))
        plain = mlp()
        plain.load_parameters(f"{path}/latest/weights.params")
        assert_close(weights(plain), reference(name, data[:3]))

        for kind in (hg.AsyncTrainer, hg.Trainer):
            net = mlp(deferred=name == "adam")
            net.initialize()
            trainer = kind(net.collect_params(), *optimizers()[name])
            assert hg.load_checkpoint(path, net, trainer) == name
            if job.rank == 0 or kind is hg.Trainer:
                fit(net, trainer, data[3:])
            if kind is hg.AsyncTrainer:
                trainer.finish()
            assert_close(weights(net), reference(name, data))


@case(*ASYNC)
def saves_while_the_others_go_on(job, folder):
    net = Sums()
    trainer = hg.AsyncTrainer(net.collect_params(), "sgd", {"learning_rate": 1, "momentum": 1e-9})
    for step in range(40):
        net.push(trainer, 1)
        if step % 8 == job.rank:
            hg.save_checkpoint(f"{folder}/busy", net, trainer, keep=2)
    trainer.finish()
    assert net.value() == -120
    assert len([name for name in os.listdir(f"{folder}/busy") if name != "latest"]) == 2
    trainer.save_states(f"{folder}/states-{job.rank}")
    job.barrier()
    hg.load_checkpoint(f"{folder}/busy", net, trainer)
    assert -120 <= net.small.data()[0].asscalar() <= -27
    in_turn(job, (1, lambda: trainer.load_states(f"{folder}/states-1")))
    trainer.finish()
    assert trainer.optimizer.num_update == 120


@case("alone", "two servers")
def deferred_shapes_batch_norm_and_sparse_gradients(job, folder):
    net = gluon.nn.Sequential()
    net.add(gluon.nn.Embedding(9, 4, sparse_grad=True), gluon.nn.BatchNorm(), gluon.nn.Dense(2))
    net.initialize()
    trainer = hg.AsyncTrainer(net.collect_params(), "adam", {"learning_rate": 0.1}, pull_every=2)
    before = net[0].weight.data().asnumpy()
    for _ in range(3 * (job.rank < 2)):  # the last rank has no data at all
        with autograd.record():
            loss = (net(nd.array([job.rank, 4, 5])) - 1).square()
        loss.backward()
        trainer.step(3)
    trainer.finish()
    moved = np.flatnonzero((net[0].weight.data().asnumpy() != before).any(axis=1))
    assert set(moved) == {*range(min(job.size, 2)), 4, 5}
    for other in job.allgather(weights(net)[:3] + weights(net)[5:]):
        assert all(map(np.array_equal, other, weights(net)[:3] + weights(net)[5:]))


def elastic_in_numpy(steps, period, alpha, rate):
    """Rank r minimises (x - r - 1)^2 / 2."""
    own, centre = np.zeros(len(steps)), 0.0
    targets = np.arange(len(steps)) + 1
    for step in range(1, max(steps) + 1):
        active = np.array(steps) >= step
        own -= active * rate * (own - targets)
        if step % period == 0:
            move = active * alpha * (own - centre)
            own, centre = own - move, centre + move.sum()
    return own, centre


@case("alone", "horovod")
def synchronous_elastic_equals_numpy(job, folder):
    steps, net = [10, 7, 12][: job.size], Sums()
    options = {"period": 3, "alpha": 0.25}
    trainer = hg.ElasticTrainer(net.collect_params(), "sgd", {"learning_rate": 0.2}, **options)
    for _ in range(steps[job.rank]):
        net.push(trainer, net.value() - job.rank - 1, samples=4)
    own, centre = elastic_in_numpy(steps, rate=0.2, **options)
    assert net.value() == pytest.approx(own[job.rank], abs=1e-5)
    trainer.finish()
    assert net.value() == pytest.approx(centre, abs=1e-5)
    assert centre > 0.3


@case(*ASYNC)
def asynchronous_elastic_exchanges_in_turn(job, folder):
    net, seen = Sums(), []
    trainer = hg.ElasticTrainer(net.collect_params(), *SUM, period=2, alpha=0.5)

    def period():
        for _ in range(2):
            net.push(trainer, -4 * (job.rank + 1))
        seen.append(net.value())

    in_turn(job, (0, period), (1, period), (0, period))  # the centre goes to 4, 10 and 11
    assert seen == [[4, 11], [10], []][job.rank]
    in_turn(job, (2, lambda: hg.save_checkpoint(f"{folder}/centre", net, trainer)))
    trainer.finish()
    assert net.value() == 11


@case("alone", "one server", "horovod")
def the_centre_survives_nan_and_a_restart(job, folder):
    net = Sums()
    trainer = hg.ElasticTrainer(net.collect_params(), *SUM, period=1, alpha=0.25)
    net.push(trainer, -4)
    net.small.set_data(nd.full(3, np.nan))
    with pytest.warns(RuntimeWarning, match="starts again from the centre"):
        trainer.step(0)
    trainer.finish()
    centre = net.value()
    assert centre >= 1
    in_turn(job, (0, lambda: hg.save_checkpoint(f"{folder}/elastic", net, trainer)))
    net = Sums()
    trainer = hg.ElasticTrainer(net.collect_params(), *SUM, period=1, alpha=0.25)
    hg.load_checkpoint(f"{folder}/elastic", net, trainer)
    trainer.finish()
    assert (net.value(), trainer.optimizer.num_update) == (centre, 1)


@case("horovod")
def wrong_jobs_are_refused(job, folder):
    with pytest.raises(ValueError, match="dist_async"):
        hg.AsyncTrainer(Sums().collect_params(), "sgd")
    with pytest.raises(RuntimeError, match="period is rank 0: 1, rank 1: 2"):
        hg.ElasticTrainer(Sums().collect_params(), "sgd", period=job.rank + 1, alpha=0.1)
    with pytest.warns(RuntimeWarning, match="below 0.5"):
        hg.ElasticTrainer(Sums().collect_params(), "sgd", period=1, alpha=0.9)


def run_cases(setting, folder):
    job = hg.init(kvstore="dist_async", timeout=60)
    for name, (function, settings) in CASES.items():
        if setting in settings:
            with warnings.catch_warnings():
                warnings.simplefilter("error", RuntimeWarning)
                function(job, folder)
            job.barrier()
            Path(folder, f"{name}.passed").touch()


@functools.cache
def outcome(setting):
    backend, workers, servers = SETTINGS[setting]
    with tempfile.TemporaryDirectory() as folder:
        try:
            hg.spawn(run_cases, workers, backend, servers, args=(setting, folder), timeout=200)
        except RuntimeError as error:
            return os.listdir(folder), str(error)
        return os.listdir(folder), None


@pytest.mark.parametrize(
    ("setting", "name"), [(s, name) for s in SETTINGS for name in CASES if s in CASES[name][1]]
)
def test_case(setting, name):
    files, failure = outcome(setting)
    assert f"{name}.passed" in files, failure


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("AsyncTrainer", {"pull_every": 0}, "pull_every"),
        ("AsyncTrainer", {"max_staleness": -1}, "max_staleness"),
        ("AsyncTrainer", {"store": "localhost:6379"}, "not a Redis URL"),
        ("ElasticTrainer", {"period": 1.5, "alpha": 0.1}, "period"),
        ("ElasticTrainer", {"period": 1, "alpha": 2}, "alpha"),
    ],
)
def test_bad_arguments(kind, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(hg, kind)(Sums().collect_params(), "sgd", **options)


def test_a_layer_thawed_later_is_refused_and_one_frozen_later_stays():
    net = seeded_mlp()
    net[0].collect_params().setattr("grad_req", "null")
    trainer = hg.AsyncTrainer(net.collect_params(), "sgd")
    net[2].bias.grad_req = "null"
    before = weights(net)
    moved = [(a != b).any() for a, b in zip(before, fit(net, trainer), strict=True)]
    assert moved == [False, False, True, True, True, False]
    net[0].collect_params().setattr("grad_req", "write")
    backward(net, *batches()[0])
    with pytest.raises(ValueError, match="thawed"):
        trainer.step(12)
