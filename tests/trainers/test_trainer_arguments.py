"""What a trainer refuses when it is built or stepped, and the stock arguments that it takes."""

import horovod.mxnet as hvd
import mxnet as mx
import pytest
from conformance.world import mlp
from mxnet import gluon

import hvdgluon as hg


def params():
    net = mlp()
    net.initialize()
    return net.collect_params()


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("Trainer", {"accumulate": 0}, "accumulate must be"),
        ("Trainer", {"accumulate": 1.5}, "accumulate must be"),
        ("Trainer", {"clip_norm": -1}, "clip_norm must be"),
        ("Trainer", {"update_on_kvstore": True, "shared_memory": True}, "Leave one of them out"),
        ("Trainer", {"update_on_kvstore": True, "compression": "fp16"}, "update_on_kvstore=False"),
        ("KVStoreTrainer", {"kvstore": "dist_async"}, "synchronous"),
        ("Trainer", {"kvstore": "dist_async"}, "AsyncTrainer"),
        ("Trainer", {"compression": "fp16", "compression_params": {"type": "2bit"}}, "not both"),
        ("HorovodTrainer", {"process_set": hvd.ProcessSet([0])}, "whole job"),
    ],
)
def test_wrong_arguments_are_refused(kind, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(hg, kind)(params(), "sgd", **arguments)


def test_wrong_parameters_are_refused():
    sparse = gluon.contrib.nn.SparseEmbedding(4, 2)
    sparse.initialize()
    for given, message in [
        (mlp(), r"net\.collect_params"),
        ([], "no parameters"),
        (mlp().collect_params(), r"net\.initialize"),
    ]:
        with pytest.raises(ValueError, match=message):
            hg.Trainer(given, "sgd")
    with pytest.raises(ValueError, match="sparse_grad=True"):
        hg.AsyncTrainer(sparse.collect_params(), "sgd")


@pytest.mark.parametrize("count", [-1, float("nan"), "many", None, mx.nd.ones(2)])
def test_a_count_that_is_no_weight_is_refused(count):
    with pytest.raises(ValueError, match="number of samples"):
        hg.Trainer(params(), "sgd").step(count)


def test_the_stock_trainers_arguments_are_taken():
    trainers = [
        hg.HorovodTrainer(
            params(), "sgd", {"learning_rate": 2}, hvd.Compression.none, 2.0, "prefix", 3
        ),
        hg.KVStoreTrainer(params(), "sgd", {"learning_rate": 2}, mx.kv.create("local"), None, True),
        hg.Trainer(params(), "sgd", {"learning_rate": 2}, "device", {"type": "2bit"}, False),
    ]
    assert all(isinstance(t, gluon.Trainer) and t.learning_rate == 2 for t in trainers)


@pytest.mark.parametrize(
    "arguments", [{"kvstore": "device"}, {"timeout": 0}, {"timeout": "1"}, {"ctx": "gpu"}]
)
def test_wrong_init_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        hg.init(**arguments)
