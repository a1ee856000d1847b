"""An ordinary Gluon script for one process, with no line of hvdgluon. `make compare` runs it.

It trains a small CNN on handwritten digits, which it enlarges and straightens as it loads them.
"""

from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from mxnet.gluon import nn
from PIL import Image

DIGITS = Path(__file__).parents[1] / "hvdgluon/data/datasets/digits.npz"
EPOCHS, BATCH_SIZE, SIDE, HELD_OUT = 40, 128, 28, 389


def straighten(pixels: np.ndarray) -> np.ndarray:
    side = 4 * SIDE
    image = Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC)
    (rows, slant), _ = np.cov(np.indices(pixels.shape).reshape(2, -1), aweights=pixels.ravel())
    shear = (1, slant / rows, -slant / rows * side / 2, 0, 1, 0)
    image = image.transform(image.size, Image.Transform.AFFINE, shear, Image.Resampling.BICUBIC)
    return np.asarray(image.reduce(4), "float32")[None] / 255


def main() -> None:
    with np.load(DIGITS) as digits:
        images, labels = 15 * digits["images"], digits["labels"].astype("float32")
    train = gluon.data.ArrayDataset(images[HELD_OUT:], labels[HELD_OUT:]).transform_first(
        straighten
    )
    test = gluon.data.ArrayDataset(images[:HELD_OUT], labels[:HELD_OUT]).transform_first(straighten)
    loader = gluon.data.DataLoader(train, BATCH_SIZE, shuffle=True)

    net = nn.HybridSequential()
    for channels in (16, 32):
        net.add(nn.Conv2D(channels, 3, activation="relu"), nn.MaxPool2D())
    net.add(nn.Dense(64, "relu"), nn.Dense(10))
    net.initialize(mx.init.Xavier())
    net.hybridize()
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 2e-3})
    loss_function = gluon.loss.SoftmaxCrossEntropyLoss()

    for epoch in range(EPOCHS):
        total = 0.0
        for x, y in loader:
            with autograd.record():
                loss = loss_function(net(x), y)
            loss.backward()
            trainer.step(len(x))
            total += loss.sum().asscalar()
        print(f"epoch {epoch + 1}: loss {total / len(train):.4f}")

    accuracy = mx.metric.Accuracy()
    for x, y in gluon.data.DataLoader(test, BATCH_SIZE):
        accuracy.update(y, net(x))
    print(f"accuracy {accuracy.get()[1]:.1%}")


if __name__ == "__main__":
    main()
