"""Users' training scripts, for each engine and with planted mistakes, as source text."""

HEADS = {
    "horovod": "import horovod.mxnet as hvd\nhvd.init()\nrank, size = hvd.rank(), hvd.size()",
    "ported": "import hvdgluon.horovod as hvd\nhvd.init()\nrank, size = hvd.rank(), hvd.size()",
    "kvstore": 'store = mx.kv.create("dist_sync")\nrank, size = store.rank, store.num_workers',
    "async": 'store = mx.kv.create("dist_async")\nrank, size = store.rank, store.num_workers',
    "hvdgluon": "import hvdgluon as hg\njob = hg.init()\nrank, size = job.rank, job.size",
    "plain": "rank, size = 0, 1",
}
HOROVOD = (
    "hvd.broadcast_parameters(params, root_rank=0)\ntrainer = hvd.DistributedTrainer(params, {})"
)
KVSTORE = "trainer = gluon.Trainer(params, {}, kvstore=store)"
TRAINERS = {
    "horovod": HOROVOD,
    "ported": HOROVOD,
    "kvstore": KVSTORE,
    "async": KVSTORE,
    "hvdgluon": "trainer = hg.Trainer(params, {})",
    "plain": "trainer = gluon.Trainer(params, {})",
}

TEMPLATE = """\
import sys
import time

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

{head}
mx.random.seed({seed})
random = np.random.RandomState(0)
features = random.randn(128, 6).astype("float32")
labels = (features[:, :3].argmax(axis=1)).astype("float32")
dataset = gluon.data.ArrayDataset(features, labels)
loader = gluon.data.DataLoader({dataset}, {batch})
net = nn.HybridSequential()
net.add({layers}, nn.Dense(3))
net.initialize(mx.init.Xavier())
net.hybridize()
params = net.collect_params()
loss_function = gluon.loss.SoftmaxCrossEntropyLoss()
{before}
{trainer}
for epoch in range({epochs}):
    for i, (x, y) in enumerate(loader):
        {each}
        with autograd.record():
            loss = {loss}
        loss.backward()
        {step}
    {after_epoch}
if sys.argv[1:]:
    weights = np.concatenate([p.data().asnumpy().ravel() for p in params.values()])
    np.save(f"{{sys.argv[1]}}-{{rank}}", weights)
"""


def script(kind, **changes):
    """A correct script with deferred shapes, unless `changes` replace some part of it."""
    count = "len(x) * store.num_workers" if kind == "kvstore" else "len(x)"
    optimizer = changes.pop("optimizer", '"sgd", {"learning_rate": 0.1, "momentum": 0.9}')
    parts = {
        "head": HEADS[kind],
        "seed": 1,
        "dataset": "dataset.shard(size, rank)",
        "batch": 8,
        "layers": 'nn.Dense(10, "tanh")',
        "before": "",
        "trainer": TRAINERS[kind].format(optimizer),
        "epochs": 2,
        "each": "",
        "loss": "loss_function(net(x), y)",
        "step": f"trainer.step({changes.pop('count', count)})",
        "after_epoch": "",
    }
    assert changes.keys() <= parts.keys()
    return TEMPLATE.format(**parts | changes)


def write(folder, kind, **changes):
    path = folder / "train.py"
    path.write_text(script(kind, **changes))
    return path


def line_of(path, text):
    """The number of the one line that holds `text`."""
    (number,) = (n for n, line in enumerate(path.read_text().splitlines(), 1) if text in line)
    return number
