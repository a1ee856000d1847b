"""The run behind tests/samples/<release>/: two ranks that stop inside a window and an epoch.

With a release's own hvdgluon on the path, `write(folder)` on two ranks makes its samples.
"""

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from mxnet.gluon import nn

import hvdgluon as hg

SAVED_AT, EPOCHS = 7, 3
COMPRESSED = {"compression": {"type": "powersgd", "rank": 1}}


def build(max_update=8, **options):
    net = nn.Sequential(prefix="net_")
    with net.name_scope():
        net.add(nn.Embedding(9, 8, sparse_grad=True), nn.Dense(20, "tanh", in_units=16))
        net.add(nn.BatchNorm(in_channels=20), nn.Dense(3, in_units=20))
    net.initialize()
    random = np.random.RandomState(0)
    for weight in net.collect_params(".*weight").values():
        weight.set_data(mx.nd.array(random.uniform(-0.5, 0.5, weight.shape)))
    schedule = mx.lr_scheduler.CosineScheduler(max_update, base_lr=0.1)
    settings = {"learning_rate": 0.1, "momentum": 0.9, "lr_scheduler": schedule}
    trainer = hg.Trainer(net.collect_params(), "sgd", settings, accumulate=2, **options)
    rows = random.randint(9, size=(40, 3)).astype("float32")
    data = gluon.data.ArrayDataset(rows[:, :2], rows[:, 2] % 3)
    return net, trainer, hg.DataLoader(data, global_batch_size=8, shuffle=True)


def train(net, trainer, loader, after_step=lambda: None):
    """Returns the trained weights, as one vector."""
    for _ in range(loader.epoch, EPOCHS):
        for x, y in loader:
            with autograd.record():
                loss = gluon.loss.SoftmaxCrossEntropyLoss()(net(x), y)
            loss.backward()
            trainer.step(len(x))
            after_step()
    trainer.flush()
    trained = [p for p in net.collect_params().values() if p.grad_req != "null"]
    return np.concatenate([p.data().asnumpy().ravel() for p in trained])


def write(folder):
    for name, options in {"plain": {}, "compressed": COMPRESSED}.items():
        parts, steps = build(**options), []

        def save(name=name, parts=parts, steps=steps):
            steps.append(None)
            if len(steps) == SAVED_AT:
                hg.save_checkpoint(f"{folder}/{name}", *parts, extra={"step": SAVED_AT})
                if hg.init().rank == 0 and name == "plain":
                    parts[1].save_states(f"{folder}/plain.states")

        final = train(*parts, save)
        if hg.init().rank == 0:
            np.save(f"{folder}/{name}-final-weights.npy", final)
