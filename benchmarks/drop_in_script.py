"""A training script for `drop_in.py`: `python drop_in_script.py MODEL plain|ported STEPS`."""

import itertools
import statistics
import sys
import time

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from mxnet.gluon import nn
from mxnet.gluon.data.vision import transforms

IMAGES = {"cifar_resnet20_v1": (32, 128), "mobilenet1.0": (224, 16)}  # the side, and the batch
WORDS, LENGTH, STREAMS, WIDTH = 33_278, 35, 20, 200  # MXNet's example on WikiText-2
WARM_UP = 4


def classifier(model: str, steps: int) -> tuple[gluon.Block, gluon.data.Dataset, int]:
    from gluoncv.model_zoo import get_model

    side, batch = IMAGES[model]
    images = np.random.randint(255, size=(steps * batch, side + 8, side + 8, 3), dtype="uint8")
    labels = np.random.randint(10, size=len(images))
    crop, flip = transforms.RandomResizedCrop(side), transforms.RandomFlipLeftRight()
    augment = transforms.Compose([crop, flip, transforms.ToTensor()])
    samples = gluon.data.ArrayDataset(mx.nd.array(images, dtype="uint8"), labels)
    net = get_model(model)
    net.hybridize()
    return net, samples.transform_first(augment), batch


def language_model(steps: int) -> tuple[gluon.Block, gluon.data.Dataset, int]:
    net = nn.Sequential()
    lstm = gluon.rnn.LSTM(WIDTH, 2, layout="NTC")
    net.add(nn.Embedding(WORDS, WIDTH), lstm, nn.Dense(WORDS, flatten=False))
    text = np.random.randint(WORDS, size=(steps * STREAMS, LENGTH + 1)).astype("float32")
    return net, gluon.data.ArrayDataset(text[:, :-1], text[:, 1:]), STREAMS


def main() -> None:
    model, form, steps = sys.argv[1], sys.argv[2], WARM_UP + int(sys.argv[3])
    np.random.seed(0)
    net, dataset, batch = classifier(model, steps) if model in IMAGES else language_model(steps)
    net.initialize(mx.init.Xavier())
    optimizer = "sgd", {"learning_rate": 0.001, "momentum": 0.9}
    if form == "ported":
        import hvdgluon as hg

        trainer = hg.Trainer(hg.sync_batch_norm(net).collect_params(), *optimizer)
        loader = hg.DataLoader(dataset, global_batch_size=batch, shuffle=True)
    else:
        trainer = gluon.Trainer(net.collect_params(), *optimizer)
        loader = gluon.data.DataLoader(dataset, batch, shuffle=True)
    loss_function, ends = gluon.loss.SoftmaxCrossEntropyLoss(), []
    for x, y in loader:
        with autograd.record():
            loss = loss_function(net(x), y)
        loss.backward()
        trainer.step(len(x))
        loss.sum().asscalar()
        ends.append(time.perf_counter())
    print("SECONDS", statistics.median(b - a for a, b in itertools.pairwise(ends[WARM_UP - 1 :])))


if __name__ == "__main__":
    main()
