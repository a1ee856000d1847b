"""Train a classifier. The same script runs alone, on Horovod and on the kvstore:

python experiments/train.py
horovodrun -np 4 python experiments/train.py
python launch.py -n 4 -s 2 --launcher local python experiments/train.py
"""

import argparse
import math
import os
import sys

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from tqdm import tqdm

import hvdgluon as hg
from hvdgluon.data.datasets import load_data
from hvdgluon.errors import HvdgluonError
from hvdgluon.models import build_model


def train(args: argparse.Namespace) -> None:
    job = hg.init()
    np.random.seed(args.seed)  # every rank must load the same data, even if it is drawn at random
    data = load_data(args.data)
    if len(data.train) < job.size:
        sys.exit(f"error: {len(data.train)} samples cannot feed {job.size} workers. Use fewer.")
    net = build_model(args.model, data.shape, data.classes, seed=args.seed, ctx=job.ctx)
    mx.random.seed(args.seed + job.rank)  # each rank draws its own dropout masks
    loader = hg.DataLoader(
        data.train, global_batch_size=args.batch_size, shuffle=True, seed=args.seed
    )

    has_momentum = args.optimizer in ("sgd", "nag")
    rate = args.lr or (0.05 if has_momentum else 0.002)
    updates = args.epochs * math.ceil(len(loader) / args.accumulate)
    # The schedule counts from 1 and ends at zero; without the + 1 the last update would be lost.
    schedule = mx.lr_scheduler.CosineScheduler(updates + 1, base_lr=rate)
    options = {"learning_rate": rate, "lr_scheduler": schedule}
    if has_momentum:
        options["momentum"] = 0.9
    trainer = hg.Trainer(
        net.collect_params(),
        args.optimizer,
        options,
        accumulate=args.accumulate,
        compression=args.compression,
    )
    loss_function = gluon.loss.SoftmaxCrossEntropyLoss()

    with progress_bar(args.epochs * len(loader), hidden=job.rank != 0) as bar:
        for epoch in range(args.epochs):
            bar.set_description(f"epoch {epoch + 1}/{args.epochs}", refresh=False)
            for x, y in loader:
                with autograd.record():
                    loss = loss_function(net(x.as_in_context(job.ctx)), y.as_in_context(job.ctx))
                loss.backward()
                trainer.step(len(x))
                bar.set_postfix_str(f"loss {loss.asnumpy().mean():.3f}", refresh=False)
                bar.update()
            trainer.flush()

    metric = mx.metric.Accuracy()
    for x, y in hg.DataLoader(data.test, global_batch_size=args.batch_size):
        metric.update([y], [net(x.as_in_context(job.ctx))])
    accuracy = hg.reduce_metric(metric).get()[1]
    if job.rank == 0:
        print(f"held-out accuracy: {accuracy:.4f}")


class LogBar(tqdm):
    """A log cannot redraw a line, so there the bar is a new line every ten seconds."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.n:
            print(self, file=sys.stderr, flush=True)


def progress_bar(total: int, hidden: bool) -> tqdm:
    # Under hvdgluon's launcher stderr is a pipe, and HVDGLUON_TTY says where it leads.
    if sys.stderr.isatty() or os.environ.get("HVDGLUON_TTY") == "1":
        return tqdm(total=total, disable=hidden, unit="batch")
    return LogBar(total=total, disable=hidden, unit="batch", mininterval=10, maxinterval=60)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a classifier, alone or as a job.")
    add = parser.add_argument
    add("--model", default="mlp", help="mlp (default), cnn, a GluonCV name, or module:function")
    add(
        "--data",
        default="digits",
        help="digits (default), fashion-mnist, mnist, cifar10, a .npz or .rec file, "
        "an image folder, or module:function",
    )
    add("--epochs", type=int, default=10, help="default: 10")
    add(
        "--batch-size",
        type=int,
        default=128,
        help="the global batch, split over all ranks, so that the result does not depend on "
        "their number (default: 128)",
    )
    add("--accumulate", type=int, default=1, help="batches in each update (default: 1)")
    add("--optimizer", type=str.lower, default="adam", help="any of MXNet's (default: adam)")
    add("--compression", help="fp16, powersgd or 2bit (default: none)")
    add("--lr", type=float, help="where cosine decay starts (default: 0.002; sgd and nag: 0.05)")
    add("--seed", type=int, default=0, help="fixes the weights and the shuffle (default: 0)")
    args = parser.parse_args()
    for name in ("epochs", "batch_size", "accumulate", "lr"):
        value = getattr(args, name)
        if value is not None and not 0 < value < math.inf:
            sys.exit(f"error: --{name.replace('_', '-')} must be positive, not {value}.")
    if not 0 <= args.seed < 2**30:
        sys.exit(f"error: --seed must be from 0 to {2**30 - 1}, not {args.seed}.")
    if args.optimizer not in mx.optimizer.Optimizer.opt_registry:
        known = ", ".join(sorted(mx.optimizer.Optimizer.opt_registry))
        sys.exit(f"error: Unknown optimizer {args.optimizer!r}. Use one of {known}.")
    return args


if __name__ == "__main__":
    try:
        train(parse_arguments())
    except HvdgluonError as error:
        sys.exit(f"error: {error}")
