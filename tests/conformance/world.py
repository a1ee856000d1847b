"""What a case sees: the reference process, or one rank of a job."""

import contextlib

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import hvdgluon as hg

FEATURES, CLASSES = 6, 3
SGD = ("sgd", {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.01})
ADAM = ("adam", {"learning_rate": 0.01, "epsilon": 1e-4})
LOSS = gluon.loss.SoftmaxCrossEntropyLoss()


def batches(sizes=(12, 12, 12, 12), shape=(FEATURES,)):
    random = np.random.RandomState(1)
    return [
        (random.randn(size, *shape).astype("float32"), random.randint(CLASSES, size=size))
        for size in sizes
    ]


def mlp(deferred=False, hidden=(10, 7)):
    net = nn.HybridSequential(prefix="net_")
    with net.name_scope():
        for inputs, units in zip((FEATURES, *hidden), (*hidden, CLASSES), strict=True):
            activation = None if units == CLASSES else "tanh"
            net.add(nn.Dense(units, activation, in_units=0 if deferred else inputs))
    return net


def weights(net):
    return [p.list_data()[-1].asnumpy() for p in net.collect_params().values()]


def backward(net, x, y, ctx=None):
    with autograd.record():
        loss = LOSS(
            net(nd.array(x, ctx=ctx, dtype=x.dtype)).astype("float32"), nd.array(y, ctx=ctx)
        )
    loss.backward()


class ReferenceTrainer(gluon.Trainer):
    """gluon.Trainer, with accumulation and clipping as a user writes them by hand."""

    def __init__(self, params, *args, accumulate=1, clip_norm=None):
        super().__init__(params, *args)
        self.accumulate, self.clip_norm, self.counts = accumulate, clip_norm, []
        self.sparse_sums = {}  # MXNet's sparse backward refuses to add
        for parameter in self.trainable() if accumulate > 1 else ():
            parameter.grad_req = "add" if parameter._grad_stype == "default" else "write"

    def trainable(self):
        return [p for p in self._params if p.grad_req != "null"]

    def step(self, batch_size, ignore_stale_grad=False):
        self.counts.append(batch_size)
        self.ignore_stale_grad = ignore_stale_grad
        for p in self.trainable() if self.accumulate > 1 else ():
            if p.grad_req == "write" and p._grad_stype != "default":
                before = self.sparse_sums.get(p)
                self.sparse_sums[p] = p.grad().copy() if before is None else before + p.grad()
        if len(self.counts) == self.accumulate:
            self.flush()

    def flush(self):
        total, self.counts = sum(self.counts), []
        if not total:
            return
        while self.sparse_sums:
            parameter, summed = self.sparse_sums.popitem()
            summed.copyto(parameter.grad())
        if self.clip_norm:
            gradients = [p.grad() for p in self.trainable()]
            assert gluon.utils.clip_global_norm(gradients, self.clip_norm * total) > 0
        super().step(total, self.ignore_stale_grad)
        for parameter in self.trainable() if self.accumulate > 1 else ():
            parameter.zero_grad()

    def join(self):
        return contextlib.nullcontext()


class World:
    """With `options` None, the reference. `size` is the job's, whose global batches it takes."""

    def __init__(self, size, folder, options=None):
        self.is_reference = options is None
        self.size, self.folder, self.options = size, folder, options
        self.job = None if self.is_reference else hg.init()
        self.rank = 0 if self.is_reference else self.job.rank
        self.initial = []

    def initialize(self, net, ctx=None):
        """Only rank 0 gets the reference's values: the trainer must do the rest."""
        net.initialize(ctx=ctx)
        random = np.random.RandomState(self.rank)
        for p in net.collect_params().values():
            if p.grad_req != "null":
                p.set_data(nd.array(random.uniform(-0.5, 0.5, p.shape), dtype=p.dtype))
        self.initial += weights(net)
        return net

    def trainer(self, params, optimizer=SGD, kind="Trainer", **extra):
        params = params.collect_params() if isinstance(params, gluon.Block) else params
        if self.is_reference:
            return ReferenceTrainer(params, *optimizer, **extra)
        return getattr(hg, kind)(params, *optimizer, **self.options, **extra)

    def share(self, batch, cuts=None):
        if self.is_reference:
            return batch
        return [np.array_split(part, cuts or self.size)[self.rank] for part in batch]

    def backward(self, net, batch, cuts=None):
        """Returns this rank's number of samples."""
        x, y = self.share(batch, cuts)
        if len(x):
            backward(net, x, y)
        return len(x)

    def train(self, net, trainer, data=None, between=lambda step: None):
        for step, batch in enumerate(batches() if data is None else data):
            trainer.step(self.backward(net, batch))
            between(step)
        return weights(net)

    def fit(self, optimizer=SGD, data=None, **extra):
        net = self.initialize(mlp())
        return self.train(net, self.trainer(net, optimizer, **extra), data)

    def path(self, name):
        return f"{self.folder}/{name}"

    def barrier(self):
        if self.job:
            self.job.barrier()


class Cases(dict):
    """Named cases. `tolerance` is for float types other than float32."""

    def add(self, function=None, *, name=None, when=lambda setting: True, tolerance=1e-5):
        def register(function):
            self[name or function.__name__] = (function, when, tolerance)
            return function

        return register(function) if function else register


PARITY = Cases()
"""Each returns weights, which must equal the reference's and be identical on all ranks."""
CHECKS = Cases()
"""Each asserts on every rank of the job."""


def several_ranks(setting):
    return setting.workers > 1


def on_servers(setting):
    return setting.backend == "kvstore" and setting.options.get("update_on_kvstore")


def cosine(**arguments):
    return mx.lr_scheduler.CosineScheduler(8, base_lr=0.1, warmup_steps=2, **arguments)
