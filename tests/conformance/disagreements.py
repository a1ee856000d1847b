"""The Job's calls, and the errors that ranks get when they disagree."""

import mxnet as mx
import numpy as np
import pytest
from mxnet import nd

import hvdgluon as hg

from .world import CHECKS, batches, mlp, several_ranks, weights


@CHECKS.add
def job_calls(world):
    job = world.job
    assert hg.init() is job
    assert (job.size, job.ctx) == (world.size, mx.cpu())
    value = {"rank": job.rank, 1: (b"\0" * job.rank, None), "array": np.full(job.rank, 0.1)}
    for rank, other in enumerate(job.allgather(value)):
        assert (other["rank"], other[1]) == (rank, (b"\0" * rank, None))
        assert np.array_equal(other["array"], np.full(rank, 0.1))
    last = job.size - 1
    assert job.broadcast("é" * 1_200_000 if job.rank == last else object(), last) == "é" * 1_200_000
    own = nd.full((2, 3), job.rank + 1)
    assert (job.allreduce(own).asnumpy() == sum(range(1, job.size + 1))).all()
    assert (own.asnumpy() == job.rank + 1).all()
    assert job.allreduce(np.array([2**53 + 1])).tolist() == [(2**53 + 1) * job.size]


@CHECKS.add
def a_value_that_needs_a_pickle_raises_everywhere(world):
    with pytest.raises(ValueError, match=r"rank 0: value/0 is a object"):
        world.job.allgather([object() if world.rank == 0 else 1])


@CHECKS.add(when=several_ranks)
def different_calls(world):
    net = world.initialize(mlp())
    first, second = world.trainer(net[0]), world.trainer(net[1:])
    for trainer in (first, second):
        world.train(net, trainer)
    before = weights(net)
    job = world.job
    for on_rank_0, on_others in [
        (job.barrier, lambda: job.allgather(1)),
        (lambda: job.broadcast(1, 0), lambda: job.broadcast(1, 1)),
        (lambda: first.step(1), job.barrier),
        (lambda: first.step(1), lambda: second.step(1)),
        (first.flush, lambda: first.step(1)),
        (first.allreduce_grads, lambda: first.step(1)),
    ]:
        world.backward(net, batches()[0])
        with pytest.raises(RuntimeError, match=r"different collective calls: rank 0: \w+\("):
            (on_others if world.rank else on_rank_0)()
    assert all(map(np.array_equal, before, weights(net)))
    with pytest.raises(RuntimeError, match="same type and shape"):
        job.allreduce(nd.ones(1 + world.rank))


@CHECKS.add(when=several_ranks)
def kvstore_convention_with_different_totals(world):
    net = world.initialize(mlp())
    trainer = world.trainer(net, kind="KVStoreTrainer")
    world.backward(net, batches()[0])
    with pytest.raises(RuntimeError, match=r"total batch.*rank 0: 2, rank 1: 6"):
        trainer.step(6 if world.rank else 2)


@CHECKS.add(when=several_ranks)
def changes_on_one_rank(world):
    for change, message in [
        (lambda net, trainer: trainer.set_learning_rate(0.5), r"learning rate \(rank 0: 0.5"),
        (lambda net, trainer: setattr(net[1].bias, "lr_mult", 2), "lr_mult of net_dense1_bias"),
        (lambda net, trainer: setattr(net[0].bias, "grad_req", "null"), "net_dense0_bias"),
    ]:
        net = world.initialize(mlp())
        trainer = world.trainer(net)
        world.train(net, trainer, batches([12]))
        if world.rank == 0:
            change(net, trainer)
        with pytest.raises(RuntimeError, match=message):
            world.train(net, trainer)


@CHECKS.add(when=several_ranks)
def weights_loaded_on_one_rank_before_the_first_step(world):
    net = world.initialize(mlp())
    trainer = world.trainer(net)
    if world.rank == 0:
        net[0].bias.set_data(nd.ones(10))
    with pytest.raises(RuntimeError, match=r"net_dense0_bias.*broadcast_parameters"):
        world.train(net, trainer)


@CHECKS.add(when=several_ranks)
def different_models_and_settings_are_refused(world):
    odd = world.rank == 1
    for hidden, optimizer, extra, message in [
        ((10, 8 if odd else 7), ("sgd", {}), {}, r"different models: net_dense1_weight.*\(8, 10\)"),
        ((10,) if odd else (10, 7), ("sgd", {}), {}, "numbers of parameters.*rank 1: 4"),
        ((10, 7), ("adam" if odd else "sgd", {}), {}, "optimizer is rank 0: SGD, rank 1: Adam"),
        ((10, 7), ("sgd", {"momentum": 0.5 * odd}), {}, "momentum is rank 0: 0.0, rank 1: 0.5"),
        ((10, 7), ("sgd", {}), {"accumulate": 1 + odd}, "accumulate is rank 0: 1, rank 1: 2"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            world.trainer(world.initialize(mlp(hidden=hidden)), optimizer, **extra)
