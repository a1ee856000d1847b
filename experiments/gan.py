"""Train a DCGAN on images of 32 by 32 pixels, alone or as a job:

python experiments/gan.py --data fashion-mnist --epochs 1
hvdgluon run -n 2 -- python experiments/gan.py --data fashion-mnist --epochs 1
"""

import argparse
import math
import sys
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn
from PIL import Image

import hvdgluon as hg
from hvdgluon.data.datasets import load_data
from hvdgluon.errors import HvdgluonError, UsageError

NOISE = (64, 1, 1)


def build_nets(width: int) -> tuple[gluon.Block, gluon.Block]:
    generator, discriminator = nn.HybridSequential(), nn.HybridSequential()
    for filters, stride, padding in ((4 * width, 1, 0), (2 * width, 2, 1), (width, 2, 1)):
        generator.add(nn.Conv2DTranspose(filters, 4, stride, padding, use_bias=False))
        generator.add(nn.BatchNorm(), nn.Activation("relu"))
    # Grey images get three channels too: with a single one, this layer fails in oneDNN.
    generator.add(nn.Conv2DTranspose(3, 4, 2, 1, use_bias=False), nn.Activation("tanh"))
    discriminator.add(nn.Conv2D(width, 4, 2, 1, use_bias=False), nn.LeakyReLU(0.2))
    for filters in (2 * width, 4 * width):
        discriminator.add(nn.Conv2D(filters, 4, 2, 1, use_bias=False))
        discriminator.add(nn.BatchNorm(), nn.LeakyReLU(0.2))
    discriminator.add(nn.Dense(1))
    return generator, discriminator


def train(args: argparse.Namespace) -> tuple[gluon.Block, gluon.Block]:
    job = hg.init()
    np.random.seed(args.seed)  # every rank must load the same data, even if it is drawn at random
    data = load_data(args.data)
    if len(data.shape) != 3 or data.shape[0] not in (1, 3):
        raise UsageError(f"--data must hold grey or RGB images, not samples of shape {data.shape}.")
    if len(data.train) < args.batch_size:
        raise UsageError(f"{len(data.train)} images do not fill a batch. Lower --batch-size.")
    order = {"shuffle": True, "seed": args.seed, "last_batch": "discard"}
    loader = hg.DataLoader(data.train, global_batch_size=args.batch_size, **order)
    # The generator ends in tanh, so each channel of the real images must span -1 to 1 too.
    some = nd.array([data.train[i][0] for i in np.random.permutation(len(data.train))[:256]])
    low = some.min((0, 2, 3), keepdims=True)
    span = nd.maximum(some.max((0, 2, 3), keepdims=True) - low, 1e-6)
    args.out.mkdir(parents=True, exist_ok=True)

    mx.random.seed(args.seed)
    generator, discriminator = build_nets(args.width)
    generator.initialize(mx.init.Normal(0.02), ctx=job.ctx)
    discriminator.initialize(mx.init.Normal(0.02), ctx=job.ctx)
    discriminator(generator(nd.zeros((1, *NOISE), job.ctx)))  # fixes the shapes, draws the weights
    hg.sync_batch_norm(generator).hybridize()
    hg.sync_batch_norm(discriminator).hybridize()
    options = {"learning_rate": args.lr, "beta1": 0.5}
    generator_trainer = hg.Trainer(generator.collect_params(), "adam", options)
    discriminator_trainer = hg.Trainer(discriminator.collect_params(), "adam", options)
    loss_function = gluon.loss.LogisticLoss()  # its labels are 1 for real and -1 for fake
    random = np.random.default_rng(args.seed)
    preview_noise = nd.array(random.standard_normal((64, *NOISE)), job.ctx)

    for epoch in range(1, args.epochs + 1):
        metrics = mx.metric.Loss(), mx.metric.Loss()
        for images, _ in loader:
            images = (2 * (images - low) / span - 1).clip(-1, 1).as_in_context(job.ctx)
            real = nd.contrib.BilinearResize2D(images, height=32, width=32)
            real = real.broadcast_to((len(real), 3, 32, 32))
            # Each rank takes its rows of the global batch's noise, so any job size gives one run.
            noise = random.standard_normal((args.batch_size, *NOISE))
            noise = nd.array(np.array_split(noise, job.size)[job.rank], job.ctx)
            ones = nd.ones(len(real), job.ctx)

            with autograd.record():
                fake = generator(noise)
                on_real, on_fake = discriminator(real), discriminator(fake.detach())
                discriminator_loss = loss_function(on_real, ones) + loss_function(on_fake, -ones)
            discriminator_loss.backward()
            discriminator_trainer.step(len(real))

            with autograd.record():
                generator_loss = loss_function(discriminator(fake), ones)
            generator_loss.backward()
            generator_trainer.step(len(real))
            metrics[0].update(None, discriminator_loss)
            metrics[1].update(None, generator_loss)
            if generator_trainer.should_stop:  # SIGTERM
                break

        means = [hg.reduce_metric(metric).get()[1] for metric in metrics]
        if job.rank == 0:
            report = f"discriminator loss {means[0]:.3f}, generator loss {means[1]:.3f}"
            print(f"epoch {epoch}: {report}", flush=True)
            save_grid(generator(preview_noise).asnumpy(), args.out / "samples.png")
            generator.save_parameters(str(args.out / "generator.params"))
        if generator_trainer.should_stop:
            break
    return generator, discriminator


def save_grid(images: np.ndarray, path: Path) -> None:
    grid = images.reshape(8, 8, 3, 32, 32).transpose(0, 3, 1, 4, 2).reshape(256, 256, 3)
    Image.fromarray(((grid + 1) * 127.5).astype(np.uint8)).save(path)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a DCGAN, alone or as a job.")
    add = parser.add_argument
    add("--data", default="digits", help="images, named as for train.py (default: digits)")
    add("--epochs", type=int, default=40, help="default: 40")
    add("--batch-size", type=int, default=64, help="over all ranks (default: 64)")
    add("--width", type=int, default=16, help="channels of the narrowest layers (default: 16)")
    add("--lr", type=float, default=0.001, help="default: 0.001")
    add("--seed", type=int, default=0, help="default: 0")
    add("--out", type=Path, default="results/gan", metavar="DIR", help="default: results/gan")
    args = parser.parse_args()
    for name in ("epochs", "batch_size", "width", "lr"):
        if not 0 < (value := getattr(args, name)) < math.inf:
            raise UsageError(f"--{name.replace('_', '-')} must be positive, not {value}.")
    if not 0 <= args.seed < 2**30:
        raise UsageError(f"--seed must be from 0 to {2**30 - 1}, not {args.seed}.")
    return args


if __name__ == "__main__":
    try:
        train(parse_arguments())
    except (HvdgluonError, OSError) as error:
        sys.exit(f"error: {error}")
