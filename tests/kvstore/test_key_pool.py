"""A dropped trainer's keys, and with them its buffers on the worker and the server, are reused."""

import gc

import pytest
from async_models import seeded_mlp
from conformance.world import ADAM, backward, batches, weights
from mxnet import gluon
from numpy.testing import assert_allclose

import hvdgluon as hg
from hvdgluon.comm.job import current_group


def trained(kind, **options):
    net = seeded_mlp()
    trainer = kind(net.collect_params(), *ADAM, **options)
    for x, y in batches([4, 4]):
        backward(net, x, y)
        trainer.step(4)
    return weights(net)


def keys_after_each_trainer(store, kind, options):
    hg.init(kvstore=store)
    expected, counts = trained(gluon.Trainer), []
    for _ in range(5):
        for ours, theirs in zip(trained(getattr(hg, kind), **options), expected, strict=True):
            assert_allclose(ours, theirs, atol=1e-5)
        gc.collect()
        counts.append(len(current_group().backend.servers("test").keys._forms))
    return counts


@pytest.mark.parametrize(
    ("workers", "arguments"),
    [
        (2, ("dist_sync", "Trainer", {"shared_memory": False})),
        (2, ("dist_sync", "Trainer", {"update_on_kvstore": True})),
        (1, ("dist_async", "AsyncTrainer", {})),
    ],
)
def test_later_trainers_take_no_new_keys(workers, arguments):
    for counts in hg.spawn(keys_after_each_trainer, workers, "kvstore", args=arguments, timeout=90):
        assert len(set(counts[1:])) == 1
