"""Train a small GluonCV SSD on generated shapes or on a VOC folder, alone or as a job:

python experiments/detect.py
hvdgluon run -n 2 -- python experiments/detect.py --voc VOCdevkit/VOC2007 --size 256
"""

import argparse
import math
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import mxnet as mx
import numpy as np
from detection_data import Shapes, read_voc
from gluoncv.data import batchify
from gluoncv.loss import SSDMultiBoxLoss
from gluoncv.model_zoo.ssd import SSD
from gluoncv.model_zoo.ssd.target import SSDTargetGenerator
from gluoncv.utils.metrics import VOCMApMetric
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import hvdgluon as hg
from hvdgluon.errors import HvdgluonError, UsageError

MATCH = SSDTargetGenerator(negative_mining_ratio=-1)  # the loss picks the negatives


class Backbone(gluon.HybridBlock):
    """Halves the image in each stage, and returns the last two maps: 8 by 8, and 4 by 4."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.stages = nn.HybridSequential()
        for depth in range(int(math.log2(size // 4))):
            stage = nn.HybridSequential()
            for stride in (2, 1) if depth else (2,):
                stage.add(nn.Conv2D(width * min(2**depth, 4), 3, stride, 1, use_bias=False))
                stage.add(nn.BatchNorm(), nn.Activation("relu"))
            self.stages.add(stage)

    def hybrid_forward(self, F: Any, x: Any) -> list:
        maps = [x := stage(x) for stage in self.stages]
        return maps[-2:]


def build_ssd(classes: Sequence[str], size: int, width: int) -> SSD:
    return SSD(
        network=None,
        base_size=size,
        features=lambda **_: Backbone(size, width),
        num_filters=None,
        sizes=[0.25 * size, 0.45 * size, 0.9 * size],
        ratios=[[1, 2, 0.5]] * 2,
        steps=[size / 8, size / 4],
        classes=classes,
        anchor_alloc_size=8,
    )


def prepare(image: nd.NDArray, label: np.ndarray, size: int, flip: bool) -> tuple:
    height, width, _ = image.shape
    pixels = mx.image.imresize(image, size, size, interp=3).asnumpy()
    label = label * np.array([size / width, size / height] * 2 + [1, 1], np.float32)
    if flip and np.random.rand() < 0.5:
        pixels = pixels[:, ::-1]
        label[:, [0, 2]] = size - label[:, [2, 0]]
    if not len(label):
        label = np.full((1, 6), -1, np.float32)  # the padding row
    return pixels.transpose(2, 0, 1).astype(np.float32) / 127.5 - 1, label


def make_loader(data: Any, args: argparse.Namespace, training: bool) -> hg.DataLoader:
    return hg.DataLoader(
        data.transform(partial(prepare, size=args.size, flip=training and args.flip)),
        batchify_fn=batchify.Tuple(batchify.Stack(), batchify.Pad(pad_val=-1)),
        global_batch_size=args.batch_size,
        shuffle=training,
        seed=args.seed,
    )


def make_targets(anchors: nd.NDArray, labels: nd.NDArray) -> tuple[nd.NDArray, nd.NDArray]:
    """Each anchor's class, which is 0 for the background, and its box's offsets."""
    classes, offsets, _ = MATCH(anchors, None, labels[:, :, :4], labels[:, :, 4:5])
    # In an image without objects the padding row is matched, and its offsets are infinite.
    is_positive = (classes > 0).expand_dims(2).broadcast_like(offsets)
    return classes, nd.where(is_positive, offsets, offsets.zeros_like())


def train(args: argparse.Namespace) -> SSD:
    shapes = Shapes(range(500, 500 + args.shapes)), Shapes(range(min(500, args.shapes)))
    data, held_out = read_voc(args.voc.expanduser()) if args.voc else shapes
    job = hg.init()
    if len(data) < job.size:
        raise UsageError(f"{len(data)} images cannot feed {job.size} workers. Use fewer.")
    say(f"{len(data)} images, and {len(held_out)} held out, of {', '.join(data.classes)}")
    loader = make_loader(data, args, training=True)

    np.random.seed(args.seed)  # the loader gives each rank its own flips
    mx.random.seed(args.seed)
    net = build_ssd(data.classes, args.size, args.width)
    net.initialize(mx.init.Xavier(), ctx=job.ctx)
    net(nd.zeros((1, 3, args.size, args.size), job.ctx))  # fixes the shapes, and draws the weights
    hg.sync_batch_norm(net)
    schedule = mx.lr_scheduler.CosineScheduler(args.epochs * len(loader) + 1, base_lr=args.lr)
    options = {"learning_rate": args.lr, "lr_scheduler": schedule, "momentum": 0.9, "wd": 5e-4}
    trainer = hg.Trainer(net.collect_params(), "sgd", options)
    loss_function = SSDMultiBoxLoss()

    for epoch in range(1, args.epochs + 1):
        net.hybridize()  # SSD has one graph for training and another for inference
        for batch, (images, labels) in enumerate(loader):
            labels = labels.as_in_context(job.ctx)
            with autograd.record():
                scores, offsets, anchors = net(images.as_in_context(job.ctx))
                with autograd.pause():
                    true_classes, true_offsets = make_targets(anchors, labels)
                    positives = int((true_classes > 0).sum().asscalar())
                (loss,), _, _ = loss_function(scores, offsets, true_classes, true_offsets)
                # SSD's loss has divided by this rank's positives, where one process divides by
                # the whole batch's. So undo that, and let step() divide by all ranks' positives.
                if not args.step_one:
                    loss = loss * positives
            loss.backward()
            trainer.step(1 if args.step_one else positives)
            if (epoch, batch) == (1, 0) and job.size > 1:
                explain_step_one(job.allgather(positives))
            if trainer.should_stop:  # SIGTERM
                break
        if args.save and job.rank == 0:
            net.save_parameters(str(args.save))
        if trainer.should_stop:
            break
        mean_precision = evaluate(net, make_loader(held_out, args, training=False))
        say(f"epoch {epoch}: held-out mAP {mean_precision:.4f}")
    return net


def evaluate(net: SSD, loader: hg.DataLoader) -> float:
    net.hybridize()
    metric = VOCMApMetric(iou_thresh=0.5)
    for images, labels in loader:
        classes, scores, boxes = net(images.as_in_context(hg.init().ctx))
        metric.update(boxes, classes, scores, labels[:, :, :4], labels[:, :, 4], labels[:, :, 5])
    return hg.reduce_metric(metric).get()[1]  # not the mean of the ranks' own mAPs


def explain_step_one(positives: list[int]) -> None:
    weights = [f"{np.mean(positives) / count:.2f}" if count else "-" for count in positives]
    say(
        f"The ranks' first batches have {', '.join(map(str, positives))} positives. step(1) gives "
        f"each of these {', '.join(weights)} times the weight that one process gives it."
    )


def say(text: str) -> None:
    if hg.init().rank == 0:
        print(text, flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a detector, alone or as a job.")
    add = parser.add_argument
    add("--voc", type=Path, metavar="DIR", help="a folder with Annotations and JPEGImages")
    add("--shapes", type=int, default=2000, help="images to generate without --voc (default: 2000)")
    add("--size", type=int, default=64, choices=(32, 64, 128, 256, 512), help="default: 64 pixels")
    add("--width", type=int, default=16, help="channels of the first layer (default: 16)")
    add("--epochs", type=int, default=5, help="default: 5")
    add("--batch-size", type=int, default=32, help="over all ranks (default: 32)")
    add("--lr", type=float, default=0.02, help="where cosine decay starts (default: 0.02)")
    add("--seed", type=int, default=0, help="default: 0")
    add("--no-flip", dest="flip", action="store_false", help="train without augmentation")
    add("--step-one", action="store_true", help="the usual mistake: step(1) after SSD's loss")
    add("--save", type=Path, metavar="FILE", help="write the weights here after each epoch")
    args = parser.parse_args()
    for name in ("shapes", "width", "epochs", "batch_size", "lr"):
        if not 0 < (value := getattr(args, name)) < math.inf:
            raise UsageError(f"--{name.replace('_', '-')} must be positive, not {value}.")
    if not 0 <= args.seed < 2**30:
        raise UsageError(f"--seed must be from 0 to {2**30 - 1}, not {args.seed}.")
    if args.save and (args.save.is_dir() or not args.save.parent.is_dir()):
        raise UsageError(f"--save must name a file in a folder that exists, not {args.save}.")
    return args


if __name__ == "__main__":
    try:
        train(parse_arguments())
    except (HvdgluonError, OSError) as error:
        sys.exit(f"error: {error}")
