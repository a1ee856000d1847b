"""Train a classifier. The same script runs alone, on Horovod and on the kvstore:

python experiments/train.py
horovodrun -np 4 python experiments/train.py
python launch.py -n 4 -s 2 --launcher local python experiments/train.py
"""

import argparse
import math
import os
import sys
import time
from functools import partial
from importlib.util import find_spec
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from tqdm import tqdm

import hvdgluon as hg
from hvdgluon.data.datasets import load_data
from hvdgluon.errors import HvdgluonError
from hvdgluon.models import build_model

WITH_MOMENTUM = ("sgd", "nag")
SETTINGS_OF_A_RUN = (
    *("model", "data", "epochs", "batch_size", "accumulate"),
    *("optimizer", "lr", "seed", "mode"),
)
ONLY_IN_MODE = {
    **dict.fromkeys(("accumulate", "compression", "sync_batch_norm"), "sync"),
    **dict.fromkeys(("max_staleness", "store"), "async"),
    "period": "easgd",
}
LOG_EVERY = 10  # Batches. Reading trainer.stats waits for a queued step, so it is not read at each.


def train(args: argparse.Namespace) -> None:
    synchronous = args.mode == "sync"
    job = hg.init(kvstore="dist_sync" if synchronous else "dist_async")
    np.random.seed(args.seed)  # every rank must load the same data, even if it is drawn at random
    data = load_data(args.data)
    say(data.summary())
    if len(data.train) < job.size:
        sys.exit(f"error: {len(data.train)} samples cannot feed {job.size} workers. Use fewer.")
    net = build_model(args.model, data.shape, data.classes, seed=args.seed, ctx=job.ctx)
    if args.sync_batch_norm:
        hg.sync_batch_norm(net)
    make_loader = partial(hg.DataLoader, data.train, global_batch_size=args.batch_size)
    loader = make_loader(shuffle=True, seed=args.seed)
    updates = args.epochs * math.ceil(len(loader) / args.accumulate)
    if args.mode == "async":
        updates *= job.size  # every worker's push is an update
    trainer = build_trainer(args, net, updates)
    worker = trainer.worker_id if args.store else job.rank
    if args.store and job.size == 1:  # no launcher has divided the data
        loader = make_loader(shuffle=True, seed=args.seed + worker)
    mx.random.seed(args.seed + worker)  # each worker draws its own dropout masks
    loss_function = gluon.loss.SoftmaxCrossEntropyLoss()

    settings = {name: getattr(args, name) for name in SETTINGS_OF_A_RUN}
    batches = args.epochs * len(loader)
    steps = resume(args.checkpoint, net, trainer, loader, settings) if args.checkpoint else 0

    def save() -> None:
        if args.checkpoint and (synchronous or job.rank == 0):
            hg.save_checkpoint(args.checkpoint, net, trainer, loader, settings | {"steps": steps})

    def is_over() -> bool:
        return trainer.should_stop or (args.store and trainer.optimizer.num_update >= updates)

    board = TensorBoard()
    if args.tensorboard and job.rank == 0:
        board.open(args.tensorboard, trainer, steps)
    with progress_bar(steps, batches, hidden=job.rank != 0) as bar:
        while loader.epoch < args.epochs and not is_over():
            bar.set_description(f"epoch {loader.epoch + 1}/{args.epochs}", refresh=False)
            for x, y in loader:
                with autograd.record():
                    scores = net(x.as_in_context(job.ctx))
                    loss = loss_function(scores, y.as_in_context(job.ctx))
                loss.backward()
                trainer.step(len(x))
                steps += 1
                bar.set_postfix_str(f"loss {loss.asnumpy().mean():.3f}", refresh=False)
                bar.update()
                board.add_batch(steps, loss, y, scores)
                if trainer.should_stop or steps % args.save_every == 0:
                    save()
                if is_over():
                    break
            else:
                if synchronous:
                    trainer.flush()
                save()
    board.write_batches(steps)
    if not synchronous:
        trainer.finish()
        if args.store:  # there it waits only for this worker's own pushes
            job.barrier()
            trainer.finish()
        elif not trainer.should_stop:
            save()
    if any(job.allgather(trainer.should_stop)):
        say(f"stopped by SIGTERM after batch {steps}")
        board.close()
        return

    hg.average_batch_norm(net)
    metric = mx.metric.Accuracy()
    for x, y in hg.DataLoader(data.test, global_batch_size=args.batch_size):
        metric.update([y], [net(x.as_in_context(job.ctx))])
    accuracy = hg.reduce_metric(metric).get()[1]
    board.write(steps, {"held_out/accuracy": accuracy})
    board.close()
    say(f"held-out accuracy: {accuracy:.4f}")


def build_trainer(args: argparse.Namespace, net: gluon.Block, updates: int) -> Any:
    # The schedule counts from 1 and ends at zero; without the + 1 the last update would be lost.
    schedule = mx.lr_scheduler.CosineScheduler(updates + 1, base_lr=args.lr)
    options = {"learning_rate": args.lr, "lr_scheduler": schedule}
    if args.optimizer in WITH_MOMENTUM:
        options["momentum"] = 0.9
    common = (net.collect_params(), args.optimizer, options)
    if args.mode == "async":
        return hg.AsyncTrainer(*common, max_staleness=args.max_staleness, store=args.store)
    if args.mode == "easgd":
        return hg.ElasticTrainer(*common, period=args.period, alpha=0.9 / hg.init().size)
    return hg.Trainer(*common, accumulate=args.accumulate, compression=args.compression)


def resume(folder: str, net: gluon.Block, trainer: Any, loader: Any, settings: dict) -> int:
    """Returns the number of batches that are done."""
    try:
        saved = hg.load_checkpoint(folder, net, trainer, loader)
    except FileNotFoundError:
        return 0
    shown = "that Redis checkpoint" if "://" in folder else folder  # a URL may hold a password
    if not isinstance(saved, dict) or not saved.keys() >= {"steps", *settings}:
        sys.exit(f"error: Another program saved {shown}. Choose another --checkpoint.")
    for name, value in settings.items():
        if saved[name] != value:  # the saved schedule would silently win
            sys.exit(
                f"error: {shown} holds a run whose --{name.replace('_', '-')} was "
                f"{saved[name]}, not {value}. Repeat that, or choose another --checkpoint."
            )
    say(f"resumed after batch {saved['steps']}")
    return saved["steps"]


def say(text: str) -> None:
    if hg.init().rank == 0:
        print(text)


class TensorBoard:
    """Logs this rank's means over the latest batches. It does nothing until it is opened."""

    writer: Any = None

    def open(self, folder: str, trainer: Any, steps: int) -> None:
        from tensorboardX import SummaryWriter

        # purge_step hides what an earlier run logged after the batch that this one starts from.
        self.writer = SummaryWriter(os.path.abspath(folder), purge_step=steps + 1)
        self.trainer, self.loss, self.accuracy = trainer, mx.metric.Loss(), mx.metric.Accuracy()
        self.written_steps, self.written_seconds = steps, self.seconds()

    def seconds(self) -> dict[str, float]:
        stats = self.trainer.stats
        parts = {key: stats[f"{key}_seconds"] for key in ("data", "wait", "communicate", "update")}
        return parts | {"total": time.perf_counter()}

    def add_batch(self, steps: int, loss: Any, labels: Any, scores: Any) -> None:
        if self.writer:
            self.loss.update(None, loss)
            self.accuracy.update([labels], [scores])
            if steps % LOG_EVERY == 0:
                self.write_batches(steps)

    def write_batches(self, steps: int) -> None:
        if self.writer and (batches := steps - self.written_steps):
            values = {"train/loss": self.loss.get()[1], "train/accuracy": self.accuracy.get()[1]}
            seconds = self.seconds()
            for key, before in self.written_seconds.items():
                values[f"step_ms/{key}"] = 1000 * (seconds[key] - before) / batches
            self.write(steps, values)
            self.written_steps, self.written_seconds = steps, seconds
            self.loss.reset()
            self.accuracy.reset()

    def write(self, steps: int, values: dict[str, float]) -> None:
        if self.writer:
            for tag, value in values.items():
                self.writer.add_scalar(tag, value, steps)

    def close(self) -> None:
        if self.writer:
            self.writer.close()


class LogBar(tqdm):
    """A log cannot redraw a line, so there the bar is a new line every ten seconds."""

    disable: bool

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.n > self.initial:
            print(self, file=sys.stderr, flush=True)

    def close(self) -> None:
        if not self.disable:
            self.display()
        self.disable = True  # tqdm's own would add an empty line


def progress_bar(done: int, total: int, hidden: bool) -> tqdm:
    options: dict[str, Any] = {"initial": done, "total": total, "disable": hidden, "unit": "batch"}
    # Under hvdgluon's launcher stderr is a pipe, and HVDGLUON_TTY says where it leads.
    if sys.stderr.isatty() or os.environ.get("HVDGLUON_TTY") == "1":
        return tqdm(**options)
    return LogBar(**options, mininterval=10, maxinterval=60)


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
    add("--sync-batch-norm", action="store_true", help="normalise over the global batch")
    add("--lr", type=float, help="where cosine decay starts (default: 0.002; sgd and nag: 0.05)")
    add("--seed", type=int, default=0, help="fixes the weights and the shuffle (default: 0)")
    add("--checkpoint", metavar="DIR", help="save here, and resume from here")
    add("--save-every", type=int, default=500, help="batches between saves (default: 500)")
    add("--tensorboard", metavar="DIR", help="log loss, accuracy and the step's times here")
    add("--mode", choices=("sync", "async", "easgd"), default="sync", help="default: sync")
    add("--max-staleness", type=int, help="async: drop older gradients (default: none)")
    add("--store", metavar="URL", help="async: go through the Redis that `hvdgluon serve` serves")
    add("--period", type=int, default=4, help="easgd: steps between exchanges (default: 4)")
    args = parser.parse_args()
    for name, mode in ONLY_IN_MODE.items():
        if args.mode != mode and getattr(args, name) != parser.get_default(name):
            sys.exit(f"error: --{name.replace('_', '-')} needs --mode {mode}.")
    if args.store and args.checkpoint:
        sys.exit("error: With --store, give --checkpoint to `hvdgluon serve` instead.")
    if args.tensorboard and not find_spec("tensorboardX"):
        sys.exit("error: --tensorboard needs tensorboardX. Run `pip install tensorboardX`.")
    if args.tensorboard and os.path.isfile(args.tensorboard):
        sys.exit(f"error: --tensorboard takes a folder, and {args.tensorboard} is a file.")
    if args.lr is None:
        args.lr = 0.05 if args.optimizer in WITH_MOMENTUM else 0.002
    for name in ("epochs", "batch_size", "accumulate", "lr", "save_every"):
        value = getattr(args, name)
        if not 0 < value < math.inf:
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
    except (HvdgluonError, OSError) as error:
        sys.exit(f"error: {error}")
