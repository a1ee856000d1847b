"""What dqn.py and a3c.py share: the task, the arguments, when to stop, and the final score."""

import argparse
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import mxnet as mx
import numpy as np

import hvdgluon as hg
from hvdgluon.errors import HvdgluonError

try:
    import gymnasium
except ImportError:
    sys.exit("error: This example needs Gymnasium. Run: pip install gymnasium")

OBSERVATIONS, ACTIONS = 4, 2
EPISODES, EPISODE_STEPS = 100, 200
GOOD_ENOUGH = 199  # above the usual 195, so that a lucky check does not end the training
CHECK_EVERY = 100  # steps of one worker

Scores = Callable[[mx.nd.NDArray], mx.nd.NDArray]
"""From a batch of states to a score for each action. The highest is played."""


def start(count: int, seed: int) -> tuple[Any, np.ndarray]:
    """`count` environments that step together, and their first states.

    The step after an episode's last one only resets that environment: do not learn from it.
    """
    environments = gymnasium.make_vec("CartPole-v1", count, max_episode_steps=EPISODE_STEPS)
    return environments, environments.reset(seed=seed)[0]


def mean_return(scores: Scores, seed: int) -> float:
    environments, states = start(EPISODES, seed)
    returns, playing = np.zeros(EPISODES), np.ones(EPISODES, bool)
    while playing.any():
        actions = scores(mx.nd.array(states)).asnumpy().argmax(axis=1)
        states, rewards, fell, timed_out, _ = environments.step(actions)
        returns += rewards * playing
        playing &= ~(fell | timed_out)
    return float(returns.mean())


def new_seed(random: np.random.Generator) -> int:
    return int(random.integers(2**63))


def steps_until_solved(
    args: argparse.Namespace, trainer: hg.AsyncTrainer, scores: Scores, random: np.random.Generator
) -> Iterator[int]:
    """Count this worker's steps, until a limit or until the weights it last pulled play well.

    Nobody tells the others to stop. If their pushes spoil the weights, their own checks fail and
    they train on, so the final weights are those that the last worker to push has checked.
    """
    deadline, step = time.monotonic() + args.seconds, 0
    while step < args.steps and time.monotonic() < deadline and not trainer.should_stop:
        yield step
        step += 1
        if step % CHECK_EVERY == 0 and mean_return(scores, new_seed(random)) >= GOOD_ENOUGH:
            return


def finish(trainer: hg.AsyncTrainer, scores: Scores, seed: int, **counts: int) -> None:
    """All ranks call it. Prints the job's counts, and the score of the central weights."""
    job, stats = hg.init(kvstore="dist_async"), trainer.stats
    ranks = job.allgather({"accepted": stats["accepted"], "stale": stats["dropped"]} | counts)
    trainer.finish()
    if job.rank == 0:
        print("gradients:", ", ".join(f"{sum(r[name] for r in ranks)} {name}" for name in ranks[0]))
        # Training and its checks use seeds from new_seed(), so these episodes are new.
        print(f"mean return over {EPISODES} fresh episodes: {mean_return(scores, seed):.2f}")


class OneLineParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        sys.exit(f"error: {message}")


def main(train: Callable[[argparse.Namespace], None], description: str) -> None:
    parser = OneLineParser(description=description)
    add = parser.add_argument
    add("--seed", type=int, default=0, help="for the weights and the episodes (default: 0)")
    add("--seconds", type=float, default=240, help="stop training after this (default: 240)")
    add("--steps", type=int, default=math.inf, help="or after this many on each worker")
    add("--store", metavar="URL", help="train through the Redis that `hvdgluon serve URL` serves")
    args = parser.parse_args()
    for name in ("seconds", "steps"):
        if not getattr(args, name) > 0:
            parser.error(f"--{name} must be positive, not {getattr(args, name)}.")
    if not 0 <= args.seed < 2**30:
        parser.error(f"--seed must be from 0 to {2**30 - 1}, not {args.seed}.")
    try:
        train(args)
    except (HvdgluonError, OSError) as error:
        sys.exit(f"error: {error}")
