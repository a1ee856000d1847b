"""Batches, conventions, accumulation, clipping and join()."""

import warnings

import numpy as np
import pytest
from mxnet import autograd, gluon, nd

from .world import ADAM, CHECKS, LOSS, PARITY, SGD, backward, batches, cosine, mlp, weights


@PARITY.add
def uneven_batches(world):
    """With two ranks: 2 and 6 samples. With four, one rank has none and runs no backward."""
    net = world.initialize(mlp())
    trainer = world.trainer(net)
    for batch in batches([8] * 4):
        trainer.step(world.backward(net, batch, cuts=[2, 5, 5][: world.size - 1] or 1))
    return weights(net)


@PARITY.add
def smaller_last_batch(world):
    return world.fit(data=batches([12, 12, 5, 1]))


@PARITY.add
def horovod_convention(world):
    return world.fit(kind="HorovodTrainer")


@PARITY.add
def kvstore_convention(world):
    net = world.initialize(mlp())
    trainer = world.trainer(net, kind="KVStoreTrainer")
    for batch in batches([12, 7, 12, 5]):
        world.backward(net, batch)
        trainer.step(len(batch[0]))
    return weights(net)


@PARITY.add
def mean_loss_and_step_1(world):
    net = world.initialize(mlp())
    trainer = world.trainer(net)
    for x, y in map(world.share, batches()):
        with autograd.record():
            loss = LOSS(net(nd.array(x)), nd.array(y)).mean()
        loss.backward()
        trainer.step(1)
    return weights(net)


@PARITY.add
def any_weight(world):
    """A detector passes its positives, and a rank without any still has a gradient."""
    net = world.initialize(mlp())
    trainer = world.trainer(net)
    for batch in batches():
        world.backward(net, batch)
        trainer.step(7.5 if world.is_reference else nd.array([7.5 * (world.rank == 0)]))
    return weights(net)


@PARITY.add
def parameters_as_a_list(world):
    net = world.initialize(mlp())
    listed = list(net.collect_params().values())[::-1]
    return world.train(net, world.trainer(listed, ("nadam", ADAM[1]), kind="HorovodTrainer"))


@PARITY.add
def allreduce_then_update(world):
    net = world.initialize(mlp())
    trainer = world.trainer(net, ADAM)
    sums = []
    for batch in batches():
        count = world.backward(net, batch)
        trainer.allreduce_grads()
        sums.append(net[0].weight.grad().asnumpy())
        gluon.utils.clip_global_norm([p.grad() for p in net.collect_params().values()], 0.5)
        net[1].bias.grad()[:] = 3
        trainer.update(count)
    return weights(net) + sums


@PARITY.add
def edits_that_differ_follow_rank_0(world):
    net = world.initialize(mlp())
    trainer = world.trainer(net)
    for batch in batches():
        count = world.backward(net, batch)
        trainer.allreduce_grads()
        net[1].bias.grad()[:] += 1 + world.rank
        trainer.update(count)
    return weights(net)


@CHECKS.add
def allreduce_grads_sums_gradients_written_by_hand(world):
    net = world.initialize(mlp())
    trainer = world.trainer(net)
    for value in (1, 2):
        net[0].weight.grad()[:] = value * (world.rank + 1)
        trainer.allreduce_grads()
        assert (net[0].weight.grad().asnumpy() == value * sum(range(1, world.size + 1))).all()


@PARITY.add
def accumulate_and_flush(world):
    net = world.initialize(mlp())
    net[0].bias.grad_req = "null"
    trainer = world.trainer(net, ADAM, accumulate=3)
    for _ in range(2):
        world.train(net, trainer, batches([12, 5, 9, 12, 6]))
        trainer.flush()
        trainer.flush()
    assert [p.grad_req for p in net[0].collect_params().values()] == ["add", "null"]
    assert not net[1].weight.grad().asnumpy().any()
    return weights(net)


@PARITY.add
def accumulation_survives_grad_req_and_ends_with_its_trainer(world):
    net = world.initialize(mlp())

    def set_grad_req(step=None):
        net.collect_params().setattr("grad_req", "write")

    world.train(
        net,
        world.trainer(net, accumulate=2),
        **({} if world.is_reference else {"between": set_grad_req}),
    )
    world.train(net, world.trainer(net, accumulate=2))
    if world.is_reference:
        set_grad_req()
    return world.train(net, world.trainer(net))


@PARITY.add
def flush_inside_join_with_totals(world):
    net = world.initialize(mlp())
    trainer = world.trainer(net, kind="KVStoreTrainer", accumulate=2)
    with trainer.join():
        for batch, total in shards(world, [3, 4, 0, 3]):
            backward(net, *batch)
            trainer.step(total)
        trainer.flush()
    return weights(net)


@CHECKS.add
def accumulation_communicates_once_a_window(world):
    net = world.initialize(mlp())
    trainer = world.trainer(net, accumulate=3)
    for step, batch in enumerate(batches([12] * 6)):
        before = trainer.stats
        trainer.step(world.backward(net, batch))
        assert (trainer.stats == before) == (step % 3 != 2)
        if step == 0 and world.rank == 0:
            world.job.barrier()  # would meet the others' step, if that had communicated
        if step == 1 and world.rank != 0:
            world.job.barrier()
    assert (trainer.stats["steps"], trainer.stats["samples"]) == (2, 72)


@PARITY.add
def hand_written_accumulation(world):
    net = world.initialize(mlp())
    net.collect_params().setattr("grad_req", "add")
    trainer = world.trainer(net)
    data = batches([12, 7, 5, 12, 9, 9])
    for window in range(3):
        trainer.step(sum(world.backward(net, batch) for batch in data[2 * window :][:2]))
        if window != 0:  # a sum that is left in place counts once more, not once a rank
            net.collect_params().zero_grad()
    return weights(net)


@PARITY.add
def clip_norm(world):
    return world.fit(clip_norm=0.05)


@PARITY.add
def clip_norm_that_is_not_reached(world):
    return world.fit(ADAM, clip_norm=100.0, accumulate=2)


def skipping(world, accumulate):
    net = world.initialize(mlp())
    trainer = world.trainer(
        net, ("adam", {**ADAM[1], "lr_scheduler": cosine()}), accumulate=accumulate
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step, batch in enumerate(batches([12] * 6)):
            if world.is_reference and step // accumulate == 2 // accumulate:
                continue
            count = world.backward(net, batch)
            if step == 2 and world.rank == world.size - 1:
                net[1].bias.grad()[0] = float("nan" if accumulate == 1 else "inf")
            trainer.step(count)
    assert sum("non-finite" in str(w.message) for w in caught) == (not world.is_reference)
    return weights(net)


PARITY.add(lambda world: skipping(world, 1), name="non_finite_step_is_skipped")
PARITY.add(lambda world: skipping(world, 2), name="non_finite_window_is_skipped")


@CHECKS.add
def a_long_run_of_skips_raises(world):
    net = world.initialize(mlp())
    trainer = world.trainer(net)
    before = weights(net)
    x, y = batches()[0]
    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="50 updates in a row"):
        world.train(net, trainer, [(x * np.nan, y)] * 50)
    assert all(map(np.array_equal, before, weights(net)))


@CHECKS.add
def a_step_without_samples_changes_nothing(world):
    net = world.initialize(mlp())
    trainer = world.trainer(net)
    before = world.train(net, trainer)
    world.backward(net, batches()[0])
    with pytest.warns(RuntimeWarning, match="no rank had samples"):
        trainer.step(0)
    assert all(map(np.array_equal, before, weights(net)))


def shards(world, counts):
    """This rank's batches, and the global size of each. Rank r has counts[r] of them."""
    counts = counts[: world.size]
    for step, (x, y) in enumerate(batches([3 * world.size] * max(counts))):
        active = [rank for rank, count in enumerate(counts) if step < count]
        own = active if world.is_reference else [r for r in active if r == world.rank]
        rows = [row for rank in own for row in range(3 * rank, 3 * rank + 3)]
        if rows:
            yield (x[rows], y[rows]), 3 * len(active)


def joined(world, counts, kind="Trainer", between=lambda net, trainer, step: None, **extra):
    net = world.initialize(mlp())
    trainer = world.trainer(net, ADAM, kind, **extra)
    for _ in range(2):
        with trainer.join():
            for step, (batch, total) in enumerate(shards(world, counts)):
                backward(net, *batch)
                trainer.step(total if kind == "KVStoreTrainer" else len(batch[0]))
                between(net, trainer, step)
        trainer.flush()
    return [*weights(net), np.array(trainer.learning_rate)]


def meddle(net, trainer, step):
    trainer.set_learning_rate(0.02 / (step + 1))
    net[1].weight.lr_mult = step
    net[0].weight.data()[:] *= 0.9
    net[0].bias.grad_req = "null" if step == 2 else "write"


PARITY.add(lambda w: joined(w, [5, 4, 0, 2]), name="join")
PARITY.add(lambda w: joined(w, [2, 5, 0, 4], between=meddle), name="join_follows_active_ranks")
PARITY.add(lambda w: joined(w, [5, 3, 0, 4], accumulate=2), name="join_with_accumulation")
PARITY.add(lambda w: joined(w, [3, 5, 0, 4], "KVStoreTrainer", accumulate=2), name="join_totals")


@PARITY.add
def join_with_two_trainers_and_allreduce_grads(world):
    net = world.initialize(mlp())
    first, second = world.trainer(net[0], SGD), world.trainer(net[1:], ADAM)
    with first.join(), second.join():
        for batch, _ in shards(world, [1, 3, 0, 2]):
            backward(net, *batch)
            first.allreduce_grads()
            net[0].weight.grad()[:] *= 0.5
            first.update(len(batch[0]))
            second.step(len(batch[0]))
    return weights(net)
