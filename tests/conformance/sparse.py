"""Sparse gradients, and row_sparse weights."""

import copy
import functools
import warnings

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon, nd
from mxnet.gluon import nn
from mxnet.gluon.contrib.nn import SparseEmbedding

import hvdgluon as hg

from .world import ADAM, CHECKS, CLASSES, PARITY, SGD, batches, cosine

ROWS = 40


class Recommender(gluon.Block):
    """Gluon can do little with row_sparse weights, so the reference has them only if `in_stock`."""

    def __init__(self, world, sparse_weight, rows=ROWS, in_stock=False):
        super().__init__(prefix="recommender_")
        with self.name_scope():
            self.users = nn.Embedding(rows, 4, sparse_grad=True, prefix="users_")
            self.items = (
                SparseEmbedding(rows, 3, prefix="items_")
                if sparse_weight and (in_stock or not world.is_reference)
                else nn.Embedding(rows, 3, sparse_grad=True, prefix="items_")
            )
            self.out = nn.Dense(CLASSES, in_units=7)
        self.initialize()
        random = np.random.RandomState(world.rank)
        for parameter in self.collect_params().values():
            values = random.uniform(-0.5, 0.5, parameter.shape).astype("float32")
            values[1] *= in_stock  # a row_sparse array may leave a row of zeros out
            parameter.set_data(nd.array(values))
            world.initial.append(values)

    def forward(self, x):
        return self.out(nd.concat(self.users(x[:, 0]), self.items(x[:, 1])))


def weights(net):
    return [p._reduce().asnumpy() for p in net.collect_params().values()]


def clicks(sizes=(8,) * 6, rows=30):
    random = np.random.RandomState(2)
    return [(random.randint(rows, size=(len(y), 2)).astype("f"), y) for _, y in batches(sizes)]


def train(world, net, trainer, data, between=lambda step: None):
    for step, batch in enumerate(data):
        trainer.step(world.backward(net, batch))
        between(step)
    return weights(net)


def fit(world, sparse_weight, optimizer, accumulate=1, in_stock=True):
    net = Recommender(world, sparse_weight, in_stock=in_stock)
    data = clicks([8, 8, 8, 1, 8, 5])
    if world.is_reference:  # Gluon cannot add sparse gradients up, so it takes whole windows
        windows = [data[start : start + accumulate] for start in range(0, 6, accumulate)]
        data = [[np.concatenate(parts) for parts in zip(*w, strict=True)] for w in windows]
        accumulate = 1
    return train(world, net, world.trainer(net, optimizer, accumulate=accumulate), data)


def many_rows(world, sparse_weight):
    """Too many for one round."""
    net = Recommender(world, sparse_weight, rows=5000)
    return train(world, net, world.trainer(net, ADAM), clicks([3000] * 3, rows=5000))


def clipped(world, sparse_weight):
    net = Recommender(world, sparse_weight)
    if not world.is_reference:
        return train(world, net, world.trainer(net, clip_norm=0.05), clicks())
    trainer = world.trainer(net)
    for batch in clicks():
        count = world.backward(net, batch)
        norm = np.sqrt(sum((p.grad().asnumpy() ** 2).sum() for p in trainer.trainable()))
        trainer.step(max(count, norm / 0.05))
    return weights(net)


def summed_first(world, sparse_weight):
    net, sums = Recommender(world, sparse_weight), []
    trainer = world.trainer(net, ADAM)
    for batch in clicks():
        count = world.backward(net, batch)
        trainer.allreduce_grads()
        sums.append(net.items.weight.grad().asnumpy())
        trainer.update(count)
    return weights(net) + sums


def with_a_nan(world, sparse_weight):
    net = Recommender(world, sparse_weight)
    trainer = world.trainer(net, ADAM)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step, batch in enumerate(clicks()):
            if step == 2 and world.is_reference:
                continue
            count = world.backward(net, batch)
            if step == 2 and world.rank == world.size - 1:
                gradient = net.items.weight.grad()
                nd.sparse.row_sparse_array(([[0, np.nan, 0]], [35]), gradient.shape).copyto(
                    gradient
                )
            trainer.step(count)
    assert sum("non-finite" in str(w.message) for w in caught) == (not world.is_reference)
    return weights(net)


def meddled_with(world, sparse_weight):
    net = Recommender(world, sparse_weight)
    net.users.weight.grad_req = "null"
    trainer, table = world.trainer(net, ADAM), net.items.weight
    saved = world.path(f"recommender-{world.rank}.params")

    def meddle(step):
        trainer.set_learning_rate(0.02 / (step + 1))
        table.lr_mult = 1 + step % 2
        if step == 0:
            net.save_parameters(saved)
            table.set_data(table._reduce().tostype("default") * 0.5)
        elif step == 2:
            net.users.weight.grad_req = "write"
        elif step == 3:
            net.load_parameters(saved)
        elif step in (5, 6):
            table.grad_req = "null" if step == 5 else "write"

    train(world, net, trainer, clicks([8] * 9), meddle)
    twin = copy.deepcopy(net)
    return train(world, net, world.trainer(net), clicks()) + weights(twin)


def resumed(world, sparse_weight):
    optimizer = ("adam", {**ADAM[1], "lr_scheduler": cosine()})
    net = Recommender(world, sparse_weight)
    trainer = world.trainer(net, optimizer)
    train(world, net, trainer, clicks()[:3])
    if not world.is_reference:
        # The other kind of table must read it too.
        for kind in (not sparse_weight, sparse_weight):
            folder = world.path(f"recommender-{sparse_weight}-{kind}")
            hg.save_checkpoint(folder, net, trainer)
            net = Recommender(world, kind)
            trainer = world.trainer(net, ("adam", {**ADAM[1], "lr_scheduler": cosine()}))
            hg.load_checkpoint(folder, net, trainer)
    return train(world, net, trainer, clicks()[3:])


def joined(world, sparse_weight):
    net = Recommender(world, sparse_weight)
    trainer = world.trainer(net, ADAM)
    with trainer.join():
        for batch in clicks() if world.is_reference or world.rank == world.size - 1 else ():
            trainer.step(world.backward(net, batch, cuts=[0] * (world.size - 1) or 1))
    return weights(net)


SCENARIOS = {
    "sgd": lambda world, sparse_weight: fit(world, sparse_weight, SGD),
    "adam": lambda world, sparse_weight: fit(world, sparse_weight, ADAM),
    "adagrad": lambda world, sparse_weight: fit(world, sparse_weight, ("adagrad", {"eps": 1e-4})),
    "not_lazy": lambda world, sparse_weight: fit(
        world, sparse_weight, ("sgd", {**SGD[1], "lazy_update": False})
    ),
    "rmsprop": lambda world, sparse_weight: fit(
        world, sparse_weight, ("rmsprop", {"epsilon": 1e-4}), in_stock=False
    ),
    "ftrl": lambda world, sparse_weight: fit(world, sparse_weight, ("ftrl", {"lamda1": 0.001})),
    "many_rows": many_rows,
    "nadam": lambda world, sparse_weight: fit(
        world, sparse_weight, ("nadam", ADAM[1]), in_stock=False
    ),
    "accumulated": lambda world, sparse_weight: fit(world, sparse_weight, SGD, accumulate=2),
    "clipped": clipped,
    "summed_first": summed_first,
    "with_a_nan": with_a_nan,
    "meddled_with": meddled_with,
    "checkpoint": resumed,
    "joined": joined,
}
ON_EVERY_PATH = (
    "sgd",
    "adam",
    "accumulated",
    "clipped",
    "summed_first",
    "with_a_nan",
    "checkpoint",
)


def is_main_setting(setting):
    """Sparse steps always block, so the settings that queue would only repeat these."""
    return setting.backend == "local" or setting.env.get("HVDGLUON_OVERLAP") == "0"


for name, scenario in SCENARIOS.items():
    for kind in ("embedding", "weight"):
        PARITY.add(
            functools.partial(scenario, sparse_weight=kind == "weight"),
            name=f"sparse_{kind}_{name}",
            when=(lambda setting: True) if name in ON_EVERY_PATH else is_main_setting,
        )


@CHECKS.add
def sparse_bytes_follow_the_rows(world):
    for sparse_weight in (False, True):
        sent = []
        for rows in (ROWS, 1000 * ROWS):
            net = Recommender(world, sparse_weight, rows)
            trainer = world.trainer(net)
            trainer.step(world.backward(net, clicks()[0]))
            before = trainer.stats
            trainer.step(world.backward(net, clicks()[1]))
            sent.append(
                [trainer.stats[key] - before[key] for key in ("bytes_sent", "bytes_received")]
            )
        assert sent[0] == sent[1] and max(sent[0]) < 2000


@CHECKS.add
def a_worker_holds_only_the_rows_that_it_asks_for(world):
    net = Recommender(world, sparse_weight=True)
    trainer = world.trainer(net)
    whole = train(world, net, trainer, clicks())[1]
    rows = net.items.weight.row_sparse_data(nd.array([38, 2, 2]))
    assert rows.indices.asnumpy().tolist() == [2, 38]
    assert np.array_equal(rows.data.asnumpy(), whole[[2, 38]])
    has_servers = hg.comm.job.current_group().backend.own_servers is not None
    assert trainer.stats["path"].endswith("+tables") == has_servers
    assert (net.items.weight._trainer._whole is None) == has_servers


@CHECKS.add
def a_sparse_weight_with_a_dense_gradient_is_refused(world):
    weight = gluon.Parameter("table", shape=(4, 2), stype="row_sparse")
    weight.initialize(mx.init.One())
    with pytest.raises(ValueError, match=r"table has a row_sparse weight.*grad_stype"):
        world.trainer([weight])
