"""A3C on CartPole: each worker plays a few steps, and pushes their actor-critic gradient.

hvdgluon run -n 4 --backend kvstore -- python experiments/a3c.py
"""

import argparse
from typing import Any

import cartpole
import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from mxnet.gluon import nn

import hvdgluon as hg

ENVIRONMENTS = 16  # on each worker
ROLLOUT_STEPS = 8
DISCOUNT = 0.98
ENTROPY_BONUS = 0.01
LEARNING_RATE = 0.002


class ActorCriticLoss(gluon.HybridBlock):
    def hybrid_forward(self, F: Any, logits: Any, values: Any, actions: Any, returns: Any) -> Any:
        log_policy = F.log_softmax(logits)
        advantages = returns - F.reshape(values, -1)
        policy_loss = -F.pick(log_policy, actions) * F.stop_gradient(advantages)
        entropy = -F.sum(F.exp(log_policy) * log_policy, axis=1)
        return policy_loss + 0.5 * F.square(advantages) - ENTROPY_BONUS * entropy


def n_step_returns(
    rewards: np.ndarray,
    next_values: np.ndarray,
    fell: np.ndarray,
    timed_out: np.ndarray,
    discount: float,
) -> np.ndarray:
    """Discounted rewards up to the end of the episode or the rollout. Arrays are (step, env).

    Where play was only cut short, by a time-out or the rollout's end, the critic adds the rest.
    """
    returns, later = np.zeros_like(next_values), next_values[-1]
    for step in reversed(range(len(rewards))):
        later = np.where(timed_out[step], next_values[step], later)
        later = returns[step] = rewards[step] + discount * later * ~fell[step]
    return returns


def build_net(outputs: int) -> gluon.HybridBlock:
    net = nn.HybridSequential()
    net.add(nn.Dense(64, "tanh", in_units=cartpole.OBSERVATIONS), nn.Dense(outputs, in_units=64))
    net.initialize(mx.init.Xavier())
    net.hybridize()
    return net


def train(args: argparse.Namespace) -> None:
    hg.init(kvstore="dist_async", ctx=mx.cpu())
    mx.random.seed(args.seed)
    actor, critic = build_net(cartpole.ACTIONS), build_net(1)
    model = nn.Sequential()  # only a holder, so that one trainer gets the weights of both
    model.add(actor, critic)
    trainer = hg.AsyncTrainer(
        model.collect_params(), "adam", {"learning_rate": LEARNING_RATE}, store=args.store
    )
    random = np.random.default_rng([args.seed, trainer.worker_id])
    environments, state = cartpole.start(ENVIRONMENTS, cartpole.new_seed(random))
    playing = np.ones(ENVIRONMENTS, bool)
    loss_function = ActorCriticLoss()
    loss_function.hybridize()

    for _ in cartpole.steps_until_solved(args, trainer, actor, random):
        rollout = []
        for _ in range(ROLLOUT_STEPS):
            logits = actor(mx.nd.array(state)).asnumpy()
            action = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)  # a softmax draw
            next_state, reward, fell, timed_out, _ = environments.step(action)
            rollout.append((state, action, reward, next_state, fell, timed_out, playing))
            state, playing = next_state, ~(fell | timed_out)
        states, actions, rewards, next_states, falls, time_outs, played = (
            np.array(column) for column in zip(*rollout, strict=True)
        )

        next_values = critic(mx.nd.array(np.concatenate(next_states))).asnumpy()
        next_values = next_values.reshape(rewards.shape)
        returns = n_step_returns(rewards, next_values, falls, time_outs, DISCOUNT)
        inputs, taken, targets = (mx.nd.array(a[played]) for a in (states, actions, returns))
        with autograd.record():
            loss = loss_function(actor(inputs), critic(inputs), taken, targets)
        loss.backward()
        trainer.step(len(inputs))

    cartpole.finish(trainer, actor, args.seed)


if __name__ == "__main__":
    cartpole.main(train, "A3C on CartPole.")
