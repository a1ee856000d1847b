"""Gorila-style DQN on CartPole: each worker acts, remembers and learns, and all share one net.

hvdgluon run -n 4 --backend kvstore -- python experiments/dqn.py
"""

import argparse
from collections import deque

import cartpole
import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from mxnet.gluon import nn

import hvdgluon as hg

ENVIRONMENTS = 8  # on each worker
BATCH_SIZE = 128
MEMORY_SIZE = 50_000
DISCOUNT = 0.99
LEARNING_RATE = 0.001
MAX_STALENESS = 10
# These two count the updates of all workers together.
TARGET_EVERY = 50
EXPLORE_FOR = 1000


class ReplayMemory:
    """The newest transitions, kept as one array for each of their fields."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.added = capacity, 0
        self.fields: list[np.ndarray] = []

    def add(self, *batches: np.ndarray) -> None:
        if not self.fields:
            self.fields = [np.zeros((self.capacity, *b.shape[1:]), np.float32) for b in batches]
        places = (self.added + np.arange(len(batches[0]))) % self.capacity
        for field, batch in zip(self.fields, batches, strict=True):
            field[places] = batch
        self.added += len(places)

    def sample(self, count: int, random: np.random.Generator) -> list[mx.nd.NDArray]:
        places = random.integers(min(self.added, self.capacity), size=count)
        return [mx.nd.array(field[places]) for field in self.fields]


class OutlierRule:
    """A loss is an outlier if it is several standard deviations above the recent mean."""

    def __init__(self, deviations: float = 4, window: int = 100) -> None:
        self.deviations, self.window = deviations, window
        self.recent: deque[float] = deque(maxlen=window)

    def rejects(self, loss: float) -> bool:
        if not np.isfinite(loss):
            return False  # the trainer skips these, and raises an error if they persist
        recent = np.array(self.recent)
        self.recent.append(loss)  # outliers too, or a lasting rise would be rejected for ever
        return len(recent) == self.window and loss > recent.mean() + self.deviations * recent.std()


def build_net() -> gluon.HybridBlock:
    net = nn.HybridSequential()
    net.add(nn.Dense(64, "relu", in_units=cartpole.OBSERVATIONS))
    net.add(nn.Dense(64, "relu", in_units=64), nn.Dense(cartpole.ACTIONS, in_units=64))
    net.initialize(mx.init.Xavier())
    net.hybridize(static_alloc=True)
    return net


def copy_weights(source: gluon.Block, target: gluon.Block) -> None:
    pairs = zip(source.collect_params().values(), target.collect_params().values(), strict=True)
    for original, copy in pairs:
        copy.set_data(original.data())


def train(args: argparse.Namespace) -> None:
    hg.init(kvstore="dist_async", ctx=mx.cpu())
    mx.random.seed(args.seed)
    net, target_net = build_net(), build_net()
    trainer = hg.AsyncTrainer(
        net.collect_params(),
        "adam",
        {"learning_rate": LEARNING_RATE},
        max_staleness=MAX_STALENESS,
        store=args.store,
    )
    random = np.random.default_rng([args.seed, trainer.worker_id])
    environments, states = cartpole.start(ENVIRONMENTS, cartpole.new_seed(random))
    playing = np.ones(ENVIRONMENTS, bool)
    memory, outlier_rule, outliers = ReplayMemory(MEMORY_SIZE), OutlierRule(), 0
    loss_function = gluon.loss.L2Loss()
    loss_function.hybridize()
    target_period = -1

    for _ in cartpole.steps_until_solved(args, trainer, net, random):
        updates = trainer.optimizer.num_update
        # The count jumps by the others' updates, so `updates % TARGET_EVERY == 0` would miss.
        if updates // TARGET_EVERY != target_period:
            target_period = updates // TARGET_EVERY
            copy_weights(net, target_net)

        actions = net(mx.nd.array(states)).asnumpy().argmax(axis=1)
        explores = random.random(ENVIRONMENTS) < max(0.05, 1 - updates / EXPLORE_FOR)
        actions[explores] = random.integers(cartpole.ACTIONS, size=explores.sum())
        next_states, rewards, fell, timed_out, _ = environments.step(actions)
        discounts = DISCOUNT * ~fell  # a time-out is not a failure: its state keeps its value
        memory.add(*(a[playing] for a in (states, actions, rewards, discounts, next_states)))
        states, playing = next_states, ~(fell | timed_out)

        before, action, reward, discount, after = memory.sample(BATCH_SIZE, random)
        target = reward + discount * target_net(after).max(axis=1)
        with autograd.record():
            loss = loss_function(net(before).pick(action), target)
        if outlier_rule.rejects(float(loss.asnumpy().mean())):
            outliers += 1
            trainer.step(0)  # pushes no gradient, but still pulls
        else:
            loss.backward()
            trainer.step(BATCH_SIZE)

    cartpole.finish(trainer, net, args.seed, outliers=outliers)


if __name__ == "__main__":
    cartpole.main(train, "Gorila-style DQN on CartPole.")
