"""The program that `faults.py` interrupts. It resumes by itself, and says what it is doing."""

import argparse
import contextlib
import hashlib
import json
import os
import sys
import time
from pathlib import Path

# ruff: noqa: E402
# MXNet imports these if it can, which would double the cost of each restart.
sys.modules.update(dict.fromkeys(("cv2", "scipy", "sklearn")))  # type: ignore[arg-type]

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from mxnet.gluon import nn

import hvdgluon as hg

BATCH, BATCHES_AN_EPOCH = 16, 21
ACCUMULATE, SAVE_EVERY = 2, 5  # so every other save holds a half-filled window


def train(args: argparse.Namespace) -> None:
    job = hg.init()

    def say(event: str, detail: object = "") -> None:
        if job.rank == 0:
            print(f"@ {event} {time.monotonic()} {detail}", flush=True)

    draw = np.random.RandomState(0)
    inputs = draw.randn(BATCH * BATCHES_AN_EPOCH, 20).astype(np.float32)
    labels = (inputs @ draw.randn(20, 4)).argmax(axis=1).astype(np.float32)
    loader = hg.DataLoader(
        gluon.data.ArrayDataset(inputs, labels), global_batch_size=BATCH, shuffle=True
    )
    mx.random.seed(0)
    net = nn.HybridSequential()
    # A job that changes its size draws other masks, and Adam and ReLU would magnify its rounding.
    activation, dropout, optimizer = ("tanh", 0, "nag") if args.any_size else ("relu", 0.2, "adam")
    net.add(nn.Dense(32, activation, in_units=20), nn.Dropout(dropout), nn.Dense(4, in_units=32))
    net.initialize()
    schedule = mx.lr_scheduler.FactorScheduler(
        step=10, factor=0.999 if args.any_size else 0.95, base_lr=0.01
    )
    trainer = hg.Trainer(
        net.collect_params(),
        optimizer,
        {"learning_rate": 0.01, "lr_scheduler": schedule},
        accumulate=ACCUMULATE,
        update_on_kvstore=args.on_servers,
    )
    loss_function = gluon.loss.SoftmaxCrossEntropyLoss()
    say("initial", json.dumps(weights(net)) if args.any_size else digest(net))
    say("size", job.size)

    steps = 0
    with contextlib.suppress(FileNotFoundError):
        steps = hg.load_checkpoint(args.folder, net, trainer, loader)
    say("resumed", steps)
    while steps < args.steps and not trainer.should_stop:
        for x, y in loader:
            with autograd.record():
                loss = loss_function(net(x), y)
            loss.backward()
            trainer.step(len(x))
            steps += 1
            say("step", steps)
            if steps == args.steps:
                break
            if steps % SAVE_EVERY == 0 or trainer.should_stop:
                say("saving")
                hg.save_checkpoint(
                    args.folder, net, trainer, loader, steps, background=args.background
                )
                say("saved")
            if trainer.should_stop:
                break
            time.sleep(args.pause)
    trainer.flush()
    if args.any_size:
        say("final", json.dumps([steps, weights(net)]))
        return
    if int(os.environ["HVDGLUON_RESTART_COUNT"]) < args.kills:
        say("idle")  # on a busy machine training can outrun the kill that is due
        time.sleep(3600)
    say("final", ",".join(job.allgather(digest(net))))


def weights(net: gluon.Block) -> list[float]:
    values = (parameter.data().asnumpy().ravel() for parameter in net.collect_params().values())
    return np.concatenate(list(values)).tolist()


def digest(net: gluon.Block) -> str:
    values = (parameter.data().asnumpy() for parameter in net.collect_params().values())
    return hashlib.sha256(b"".join(value.tobytes() for value in values)).hexdigest()[:16]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=sys.maxsize)
    parser.add_argument("--kills", type=int, default=0)
    parser.add_argument("--any-size", action="store_true")
    parser.add_argument("--pause", type=float, default=0)
    parser.add_argument("--background", action="store_true")
    parser.add_argument("--on-servers", action="store_true")
    train(parser.parse_args())
