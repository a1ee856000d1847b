"""Every optimizer, and everything that changes one between steps."""

import copy

import mxnet as mx
import numpy as np
from mxnet import nd

from .world import ADAM, CHECKS, PARITY, SGD, batches, cosine, mlp, weights

OPTIMIZERS = {
    "sgd": ("sgd", {"learning_rate": 0.1}),
    "sgd_momentum": SGD,
    "sgd_clipped": ("sgd", {**SGD[1], "clip_gradient": 0.05, "rescale_grad": 2.0}),
    "nag": ("nag", SGD[1]),
    "nag_clipped": ("nag", {**SGD[1], "clip_gradient": 0.05}),
    "nag_no_momentum": ("nag", {"learning_rate": 0.1, "wd": 0.1, "clip_gradient": 0.05}),
    "adam": ADAM,
    "adam_clipped": ("adam", {**ADAM[1], "wd": 0.1, "clip_gradient": 0.05}),
    "adagrad": ("adagrad", {"learning_rate": 0.05, "eps": 1e-4, "wd": 0.1, "clip_gradient": 0.1}),
    "rmsprop": ("rmsprop", {"epsilon": 1e-5, "wd": 0.1, "clip_gradient": 0.1}),
    "rmsprop_centered": ("rmsprop", {"centered": True, "clip_weights": 0.45, "epsilon": 1e-5}),
    "adadelta": ("adadelta", {}),
    "adamax": ("adamax", {}),
    "nadam": ("nadam", {"epsilon": 1e-4}),
    "ftml": ("ftml", {"epsilon": 1e-4}),
    "ftrl": ("ftrl", {}),
    "signum": ("signum", {}),
    "dcasgd": ("dcasgd", {"learning_rate": 0.1}),
    "lars": ("lars", {"learning_rate": 1.0, "momentum": 0.9, "eta": 0.02}),
    "lamb": ("lamb", {"learning_rate": 0.01, "epsilon": 1e-4}),
    "lbsgd": ("lbsgd", {"learning_rate": 0.1, "momentum": 0.9, "batch_scale": 2}),
}

for name, optimizer in OPTIMIZERS.items():
    PARITY.add(lambda world, optimizer=optimizer: world.fit(optimizer), name=f"optimizer_{name}")


class Relative(mx.optimizer.Optimizer):
    """A user's own: it counts for itself, and relates each tensor to the one before."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.calls, self.last_norms = 0, [1.0]

    def create_state(self, index, weight):
        return {"velocity": nd.zeros_like(weight)}

    def update(self, index, weight, grad, state):
        self.calls += 1
        state["velocity"][:] = 0.5 * state["velocity"] + grad * self.rescale_grad
        weight -= self._get_lr(index) * state["velocity"] / (self.last_norms[-1] + self.calls**0.5)
        self.last_norms = [float(weight.norm().asscalar())]


@PARITY.add
def own_optimizer(world):
    return world.fit((Relative(learning_rate=0.5), None))


SCHEDULERS = {
    "factor": lambda: mx.lr_scheduler.FactorScheduler(2, 0.5, base_lr=0.1),
    "cosine": cosine,
    "function": lambda: lambda num_update: 0.1 * num_update**-0.5,
}


def scheduled(world, kind, scheduler):
    optimizer = mx.optimizer.create(
        kind, **({"epsilon": 1e-4} if "adam" in kind else {"momentum": 0.9})
    )
    optimizer.lr_scheduler = scheduler()
    net = world.initialize(mlp())
    trainer = world.trainer(net, (optimizer, None))
    result = world.train(net, trainer, batches([12] * 6))
    return [*result, np.array(trainer.learning_rate), np.array(optimizer.num_update)]


for name, scheduler in SCHEDULERS.items():
    for kind in ("sgd", "adam", "lars") if name == "factor" else ("sgd",):
        PARITY.add(
            lambda w, k=kind, s=scheduler: scheduled(w, k, s), name=f"schedule_{name}_{kind}"
        )


def changed_between_steps(world, optimizer):
    net = world.initialize(mlp())
    net[0].weight.lr_mult, net[1].bias.wd_mult = 0.25, 0.0
    trainer = world.trainer(net, copy.deepcopy(optimizer))

    def change(step):
        trainer.set_learning_rate(trainer.learning_rate * 0.5)
        if step == 1:
            net[2].weight.lr_mult, net[0].weight.wd_mult = 3.0, 5.0
            trainer.optimizer.wd = np.float32(0.05)

    return world.train(net, trainer, between=change)


for name in ("sgd_momentum", "adam", "nadam"):
    PARITY.add(
        lambda world, optimizer=OPTIMIZERS[name]: changed_between_steps(world, optimizer),
        name=f"rates_and_multipliers_change_{name}",
    )


@PARITY.add
def group_adagrad(world):
    net = world.initialize(mlp())
    for layer in net:
        layer.bias.grad_req = "null"
    return world.train(net, world.trainer(net, ("groupadagrad", {"learning_rate": 0.1})))


@CHECKS.add
def sgld_draws_the_same_noise_on_every_rank(world):
    mx.random.seed(world.rank)
    net = world.initialize(mlp())
    trainer = world.trainer(net, ("sgld", {"learning_rate": 0.01}))
    seen = [weights(net)[0]]
    world.train(net, trainer, between=lambda step: seen.append(weights(net)[0]))
    moves = np.diff(seen, axis=0)
    assert 0.07 < moves.std() < 0.13
    assert abs(np.corrcoef(moves[0].ravel(), moves[1].ravel())[0, 1]) < 0.6
    assert all(np.array_equal(other, seen[-1]) for other in world.job.allgather(seen[-1]))
    assert len(set(world.job.allgather(float(nd.random.uniform().asscalar())))) == world.size
