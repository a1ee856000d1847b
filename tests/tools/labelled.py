"""Small scripts, with what `hvdgluon check` must say of each. The labels are model-labelled.

A wrong script lists its findings: the kind, a text on the accused line, and a text in the mend, or
None if there is no mend to expect.
"""

from typing import NamedTuple

from scripts import HEADS, script


class Case(NamedTuple):
    text: str
    findings: tuple = ()
    step_scale: float | None = 1


BY_HAND = """\
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd

{head}
X = np.random.RandomState(0).randn({length}, 4).astype("float32")
Y = X.sum(axis=1)
Path("train.log").write_text("started")
nd.save("best.params", nd.zeros(1))
net = gluon.nn.Dense(1, in_units=4)
net.initialize()
params = net.collect_params()
{trainer}
for epoch in range(100):
    own = {own}
    {loop}
        with autograd.record():
            loss = gluon.loss.L2Loss()(net(x), y)
        loss.backward()
        trainer.step(len(x))
        {after}
"""
IN_A_LOADER = "for i, (x, y) in enumerate(gluon.data.DataLoader(gluon.data.ArrayDataset(X, Y), 8, sampler=own.tolist())):"
IN_SLICES = "for i in range(0, len(own), 8):\n        x, y = nd.array(X[own[i : i + 8]]), nd.array(Y[own[i : i + 8]])"
BROADCAST = "hvd.broadcast_parameters(params, root_rank=0)\n"
AVERAGE = "if i % 2: [hvd.allreduce_(p.data(), name=name) for name, p in params.items()]"


def by_hand(**changes):
    parts = {
        "head": HEADS["horovod"],
        "length": 64,
        "trainer": BROADCAST + 'trainer = hvd.DistributedTrainer(params, "sgd")',
        "own": "np.random.RandomState(epoch).permutation(len(X))[rank::size]",
        "loop": IN_A_LOADER,
        "after": "",
    }
    return BY_HAND.format(**parts | changes)


MODULE = """\
import mxnet as mx
import numpy as np

{head}
X = np.random.RandomState(0).randn(64, 4).astype("float32")
Y = X.sum(axis=1)
output = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1, name="dense")
module = mx.mod.Module(mx.sym.LinearRegressionOutput(output, name="softmax"))
batches = mx.io.NDArrayIter({data}, 8)
optimizer = mx.optimizer.SGD(learning_rate=0.05, rescale_grad={rescale})
module.fit(batches, eval_metric="mse", {engine}, initializer=mx.init.Zero(), num_epoch=100)
"""


def module(kind, **changes):
    parts = {
        "head": HEADS[kind],
        "data": "X[rank::size], Y[rank::size]",
        "rescale": "1 / 8" if kind == "horovod" else "1 / (8 * size)",
        "engine": "kvstore=None, optimizer=hvd.DistributedOptimizer(optimizer)"
        if kind == "horovod"
        else "kvstore=store, optimizer=optimizer",
    }
    return MODULE.format(**parts | changes)


MEAN = "loss_function(net(x), y).mean()"
MASKED = "(loss_function(net(x), y) * (y > 0)).sum() / ((y > 0).sum() + 1e-6)"
DROPOUT = 'nn.Dense(10, "tanh"), nn.Dropout(0.5)'
OWN_LOSS = """
class Own(nn.HybridBlock):
    def hybrid_forward(self, F, scores, y):
        return -F.mean(F.pick(F.log_softmax(scores), y))
loss_function = Own()
loss_function.hybridize()"""
GAN = """
generator = nn.Dense(6)
generator.initialize()
hvd.broadcast_parameters(generator.collect_params(), root_rank=0, prefix="g")
second = hvd.DistributedTrainer(generator.collect_params(), "adam", prefix="g")
def train_generator(n):
    with autograd.record():
        loss = loss_function(net(generator(nd.random.normal(shape=(n, 4)))), nd.zeros(n))
    loss.backward()
    second.step(n * hvd.size())"""
OWN_HEAD = """
head = nn.Dense(3)
head.initialize()
local = gluon.Trainer(head.collect_params(), "sgd")"""
OWN_LOADER = """
class Loader:
    def __init__(self, dataset):
        self.dataset = dataset
        self.batches = gluon.data.BatchSampler(gluon.data.RandomSampler(len(dataset)), 8)
    def __iter__(self):
        for batch in self.batches:
            x, y = map(nd.array, zip(*(self.dataset[i] for i in batch)))
            yield x + np.random.rand() / 9, y
loader = Loader(dataset)"""
VALIDATE = "[net(x) for x, _ in gluon.data.DataLoader(dataset, 32)]"
COSINE = '"sgd", {{"lr_scheduler": mx.lr_scheduler.CosineScheduler(max_update={})}}'

RIGHT = {
    "shards of one shuffle": Case(by_hand()),
    "shards sliced by hand": Case(by_hand(loop=IN_SLICES)),
    "local SGD": Case(
        by_hand(trainer=BROADCAST + 'trainer = gluon.Trainer(params, "sgd")', after=AVERAGE)
    ),
    "a Module on Horovod": Case(module("horovod")),
    "a Module on the kvstore": Case(module("kvstore")),
    "a summed loss, a rate scaled on purpose, and validation on all the data": Case(
        script(
            "horovod",
            loss="loss_function(net(x), y).sum()",
            optimizer='"sgd", {"learning_rate": .01 * size}',
            after_epoch=VALIDATE,
        )
    ),
    "a hybridized mean loss of a fixed global batch": Case(
        script("horovod", before=OWN_LOSS, count=1, batch="16 // size")
    ),
    "a masked loss on Horovod": Case(script("horovod", loss=MASKED, count=1)),
    "a masked loss and the workers": Case(script("kvstore", loss=MASKED, count="size")),
    "a sum that nothing divides": Case(script("kvstore", count=1, optimizer='"sgd"')),
    "a loss divided by the workers": Case(script("kvstore", loss=f"{MEAN} / size", count=1)),
    "a rate that makes up for the sum": Case(
        script("kvstore", count="len(x)", optimizer='"sgd", {"learning_rate": 0.1 / size}')
    ),
    "a total that is written in": Case(script("kvstore", count=16)),
    "time-major batches": Case(
        script(
            "kvstore",
            layers="gluon.rnn.LSTM(4), nn.HybridLambda(lambda F, h: F.mean(h, axis=0))",
            each="x = x.T.expand_dims(2)",
            count="x.shape[1] * size",
        )
    ),
    "accumulation by hand": Case(
        script(
            "kvstore",
            before='params.setattr("grad_req", "add")',
            step="if i % 2: trainer.step(2 * len(x) * size); params.zero_grad()",
        )
    ),
    "gradients summed by hand": Case(
        script(
            "horovod",
            trainer=BROADCAST + 'trainer = gluon.Trainer(params, "sgd")',
            step="[hvd.allreduce_(p.grad(), name=n) for n, p in params.items()]; trainer.step(8)",
        )
    ),
    "our accumulation, uneven batches, join and dropout": Case(
        script(
            "hvdgluon",
            trainer='trainer = hg.Trainer(params, "adam", accumulate=2)\n'
            "joined = trainer.join()\njoined.__enter__()",
            batch="4 + 4 * rank",
            layers=DROPOUT,
            after_epoch="epoch == 1 and joined.__exit__(None, None, None)",
        )
    ),
    "our loader, and a schedule of its length": Case(
        script(
            "hvdgluon",
            before="loader = hg.DataLoader(dataset, 8, shuffle=True)",
            optimizer=COSINE.format("2 * len(loader)"),
        )
    ),
    "global batches, cut by rank": Case(
        script(
            "horovod",
            dataset="dataset",
            each="x, y = (x + nd.random.normal(shape=x.shape))[rank::size], y[rank::size]",
        )
    ),
    "a head for each rank's classes": Case(
        script(
            "horovod",
            before=OWN_HEAD,
            loss="loss_function(head(net(x)), y)",
            step="trainer.step(len(x)); local.step(len(x))",
        )
    ),
    "a script that insists on learning": Case(
        script("horovod", epochs=3, after_epoch="assert epoch < 2 or loss.mean() < 0.35")
    ),
}

UNEVEN = ("uneven-epochs", "for i, ", "[: len(")
WRONG = {
    "shards by the local rank": Case(
        by_hand(own="np.random.RandomState(epoch).permutation(len(X))[hvd.local_rank() :: size]"),
        [("same-data", "DataLoader", "[hvd.rank() :: size]")],
    ),
    "slices of shuffles of their own": Case(
        by_hand(own="np.random.permutation(len(X))[rank::size]"),
        [("same-data", "DataLoader", None)],
    ),
    "shuffling by hand, with no sharding": Case(
        by_hand(own="np.random.permutation(len(X))", loop=IN_SLICES),
        [("same-data", "net(x)", None)],
    ),
    "a batch more": Case(by_hand(length=65), [UNEVEN]),
    "sharding twice": Case(
        by_hand(own="np.arange(len(X))[rank::size][rank::size]"),
        [("unused-data", "DataLoader", None)],
    ),
    "early stopping on each rank's own loss": Case(
        by_hand(after="if i == 3 and loss.mean() < 0.5 - 0.4 * rank: exit()"),
        [("uneven-epochs", "for i, ", None)],
    ),
    "local SGD that sums the weights": Case(
        by_hand(
            trainer=BROADCAST + 'trainer = gluon.Trainer(params, "sgd")',
            after=AVERAGE.replace("name=name", "name=name, average=False"),
        ),
        [("replicas-differ", "gluon.Trainer", None)],
    ),
    "step() after allreduce_grads()": Case(
        script("horovod", step="trainer.allreduce_grads(); trainer.step(8)"),
        [("step-size", "trainer.step", "trainer.update(8)")],
        2,
    ),
    "a trainer for one rank": Case(
        by_hand(trainer=BROADCAST + 'trainer = gluon.Trainer(params, "sgd")'),
        [("replicas-differ", "gluon.Trainer", "hvd.DistributedTrainer(params")],
        None,
    ),
    "a Module with the total on Horovod": Case(
        module("horovod", rescale="1 / (8 * size)"),
        [("step-size", "module.fit", "* hvd.size()")],
        0.5,
    ),
    "a Module with one worker's batch on the kvstore": Case(
        module("kvstore", rescale="1 / 8"), [("step-size", "module.fit", "/ store.num_workers")], 2
    ),
    "a Module on all the data": Case(
        module("horovod", data="X, Y"), [("same-data", "NDArrayIter", "X[hvd.rank()::hvd.size()]")]
    ),
    "a Module with a plain optimizer": Case(
        module("horovod", engine="optimizer=optimizer"),
        [("replicas-differ", "module.fit", None)],
        None,
    ),
    "the total on Horovod, without a broadcast": Case(
        script(
            "horovod",
            count="len(x) * hvd.size()",
            seed="rank",
            trainer='trainer = hvd.DistributedTrainer(params, "sgd")',
        ),
        [
            ("replicas-differ", "DistributedTrainer", "hvd.broadcast_parameters("),
            ("step-size", "trainer.step", "+ trainer.step(len(x))"),
        ],
        0.5,
    ),
    "equal seeds in place of a broadcast, with dropout": Case(
        script(
            "horovod", layers=DROPOUT, trainer='trainer = hvd.DistributedTrainer(params, "sgd")'
        ),
        [("same-noise", "net(x)", "hvd.broadcast_parameters(")],
    ),
    "settings that the servers ignore": Case(
        script(
            "kvstore",
            before="net[0].bias.lr_mult = 2",
            epochs=20,
            after_epoch="epoch == 9 and trainer.set_learning_rate(0.01)",
        ),
        [("ignored-setting", "lr_mult", None), ("ignored-setting", "set_learning_rate", None)],
    ),
    "a masked loss on the kvstore": Case(
        script("kvstore", loss=MASKED, count=1),
        [("step-size", "trainer.step", "+ trainer.step(store.num_workers)")],
        2,
    ),
    "a hybridized mean loss on a store without a name": Case(
        script(
            "kvstore",
            head='import os\nrank, size = int(os.environ["HVDGLUON_RANK"]), 2',
            before=OWN_LOSS,
            trainer='trainer = gluon.Trainer(params, "sgd", kvstore="dist_sync")',
            count=1,
        ),
        [("step-size", "trainer.step", None)],
        2,
    ),
    "a trainer that was not given the store": Case(
        script("kvstore", trainer='trainer = gluon.Trainer(params, "sgd")'),
        [("replicas-differ", "gluon.Trainer", "kvstore=store")],
        None,
    ),
    "a fixed total in our trainer, and no sharding": Case(
        script("hvdgluon", batch="16 // size", count=16, dataset="dataset"),
        [
            ("step-size", "trainer.step", "+ trainer.step(16 / job.size)"),
            ("same-data", "DataLoader", "hg.DataLoader(dataset, 16 // size)"),
        ],
        0.5,
    ),
    "a batch more in our trainer": Case(
        script("hvdgluon", dataset="dataset.take(113).shard(size, rank)"),
        [("uneven-epochs", "for i, ", "with trainer.join():")],
    ),
    "equal batches behind augmentation, and a rate on rank 0": Case(
        script(
            "horovod",
            dataset="dataset.transform_first(lambda x: x + np.float32(rank / 9))",
            each="i == 2 and rank == 0 and trainer.set_learning_rate(0.01)",
        ),
        [
            ("replicas-differ", "trainer.step", None),
            ("same-data", "DataLoader", ".shard(hvd.size(), hvd.rank()).take("),
        ],
    ),
    "a loader of its own that shuffles all the data": Case(
        script("horovod", before=OWN_LOADER), [("same-data", "BatchSampler", None)]
    ),
    "a GAN's second trainer, and its noise": Case(
        script("horovod", before=GAN, step="trainer.step(8); train_generator(8)"),
        [
            ("step-size", "second.step", "+ second.step(n)"),
            ("same-noise", "nd.random.normal", "mx.random.seed(1 + hvd.rank())"),
        ],
        0.5,
    ),
    "the schedule of one process": Case(
        script("horovod", optimizer=COSINE.format("2 * len(dataset) // 8")),
        [("schedule", "CosineScheduler", "// hvd.size()")],
    ),
}
