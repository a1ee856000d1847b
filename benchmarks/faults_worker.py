"""The program that `faults.py` interrupts. It resumes by itself, and says what it is doing."""

import argparse
import contextlib
import hashlib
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
    net.add(nn.Dense(32, "relu", in_units=20), nn.Dropout(0.2), nn.Dense(4, in_units=32))
    net.initialize()
    schedule = mx.lr_scheduler.FactorScheduler(step=10, factor=0.95, base_lr=0.01)
    trainer = hg.Trainer(
        net.collect_params(),
        "adam",
        {"learning_rate": 0.01, "lr_scheduler": schedule},
        accumulate=ACCUMULATE,
        update_on_kvstore=args.on_servers,
    )
    loss_function = gluon.loss.SoftmaxCrossEntropyLoss()
    say("initial", digest(net))

    steps = 0
    with contextlib.suppress(FileNotFoundError):
        steps = hg.load_checkpoint(args.folder, net, trainer, loader)
    say("resumed", steps)
    while steps < args.steps:
        for x, y in loader:
            with autograd.record():
                loss = loss_function(net(x), y)
            loss.backward()
            trainer.step(len(x))
            steps += 1
            say("step", steps)
            if steps == args.steps:
                break
            if steps % SAVE_EVERY == 0:
                say("saving")
                hg.save_checkpoint(
                    args.folder, net, trainer, loader, steps, background=args.background
                )
                say("saved")
    trainer.flush()
    if int(os.environ["HVDGLUON_RESTART_COUNT"]) < args.kills:
        say("idle")  # on a busy machine training can outrun the kill that is due
        time.sleep(3600)
    say("final", ",".join(job.allgather(digest(net))))


def digest(net: gluon.Block) -> str:
    values = (parameter.data().asnumpy() for parameter in net.collect_params().values())
    return hashlib.sha256(b"".join(value.tobytes() for value in values)).hexdigest()[:16]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--kills", type=int, required=True)
    parser.add_argument("--background", action="store_true")
    parser.add_argument("--on-servers", action="store_true")
    train(parser.parse_args())
