"""Saving, loading and broadcasting state."""

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon, nd

import hvdgluon as hg

from .optimizers import OPTIMIZERS, Relative
from .world import ADAM, CHECKS, PARITY, SGD, backward, batches, mlp, several_ranks, weights


def build(name):
    if name == "own":
        return Relative(learning_rate=0.5), None
    kind, arguments = OPTIMIZERS[name]
    rate = arguments.get("learning_rate", 0.01)
    scheduler = mx.lr_scheduler.FactorScheduler(2, 0.5, base_lr=rate)
    return kind, {**arguments, "learning_rate": rate, "lr_scheduler": scheduler}


def resumed(world, name, only_on):
    """The reference runs straight through. The job saves on one rank alone, and starts anew."""
    data = batches([12] * 6)
    net = world.initialize(mlp())
    trainer = world.trainer(net, build(name))
    world.train(net, trainer, data[:3])
    if not world.is_reference:
        if world.rank == world.size - 1:
            trainer.save_states(world.path("states"))
        world.barrier()
        trainer = world.trainer(net, build(name))
        if only_on in (None, world.rank):
            trainer.load_states(world.path("states"))
        if only_on is not None:
            hg.broadcast_optimizer_state(trainer, root_rank=only_on)
    return world.train(net, trainer, data[3:])


for name in ("sgd_momentum", "adam", "rmsprop_centered", "nadam", "lars", "lbsgd", "own"):
    PARITY.add(lambda world, name=name: resumed(world, name, None), name=f"load_states_{name}")
for name in ("adam", "nadam"):
    PARITY.add(
        lambda world, name=name: resumed(world, name, world.size - 1),
        name=f"broadcast_optimizer_state_{name}",
    )


@PARITY.add
def going_back_to_earlier_states(world):
    net = world.initialize(mlp())
    trainer = world.trainer(net, ADAM)
    path = world.path(f"earlier-{world.rank}")

    def rewind(step):
        if step == 1:
            trainer.save_states(path)
        if step == 3:
            trainer.load_states(path)
            trainer.save_states(path)
            trainer.load_states(path)

    return world.train(net, trainer, batches([12] * 6), rewind)


@PARITY.add
def stock_states_file(world):
    data = batches([12] * 6)
    net = world.initialize(mlp())
    stock = gluon.Trainer(net.collect_params(), *build("adam"))
    for x, y in data[:3]:
        backward(net, x, y)
        stock.step(len(x))
    if world.is_reference:
        return world.train(net, stock, data[3:])
    trainer = world.trainer(net, ADAM)
    if world.rank == 0:
        stock.save_states(world.path("stock"))
        with pytest.raises(ValueError, match="allow_pickle=True"):
            trainer.load_states(world.path("stock"))
        trainer.load_states(world.path("stock"), allow_pickle=True)
    hg.broadcast_optimizer_state(trainer)
    return world.train(net, trainer, data[3:])


@CHECKS.add
def all_ranks_may_save_at_once(world):
    net = world.initialize(mlp(hidden=(20, 15_000)))
    trainer = world.trainer(net, ADAM)
    world.train(net, trainer, batches([12]))
    trainer.save_states(world.path(f"at-once-{world.rank}"))
    world.barrier()
    own, first = (np.load(world.path(f"at-once-{rank}")) for rank in (world.rank, 0))
    arrays = [name for name in own.files if name != "manifest.json"]
    assert len(arrays) == 12
    assert all(own[name].any() and np.array_equal(own[name], first[name]) for name in arrays)


@CHECKS.add(when=several_ranks)
def load_states_on_one_rank_alone_is_caught(world):
    net = world.initialize(mlp())
    trainer = world.trainer(net, SGD)
    world.train(net, trainer)
    if world.rank == 0:
        trainer.save_states(world.path("alone"))
    before = world.train(net, trainer)
    if world.rank == 0:
        trainer.load_states(world.path("alone"))
    with pytest.raises(RuntimeError, match=r"update count \(rank 0: 4.*broadcast_optimizer_state"):
        world.train(net, trainer)
    assert all(map(np.array_equal, before, weights(net)))
    hg.broadcast_optimizer_state(trainer)
    after = world.train(net, trainer)
    assert trainer.optimizer.num_update == 8
    assert all(np.array_equal(other, after[0]) for other in world.job.allgather(after[0]))


@CHECKS.add
def broadcast_parameters_from_any_root(world):
    root = world.size - 1
    net = mlp(deferred=True)
    net.initialize(mx.init.Constant(world.rank + 1))
    if world.rank == root:
        net(nd.ones((1, 6)))
    arrays = {"array": nd.full((2,), world.rank)}
    hg.broadcast_parameters(net.collect_params(), root_rank=root)
    hg.broadcast_parameters(arrays, root_rank=root)
    assert net[1].weight.shape == (7, 10)
    assert (net[1].weight.data().asnumpy() == world.size).all()
    assert (arrays["array"].asnumpy() == root).all()


@PARITY.add
def ranks_whose_layers_have_other_names(world):
    """As after one rank has built a net more. Sorted by name, dense10 comes before dense9."""
    net = gluon.nn.Sequential()
    for number, (inputs, units) in enumerate(
        [(6, 6), (6, 6), (6, 3)], start=9 if world.rank else 0
    ):
        net.add(gluon.nn.Dense(units, in_units=inputs, prefix=f"dense{number}_"))
    world.initialize(net)
    return world.train(net, world.trainer(net, ("nadam", ADAM[1])))
