"""Ranks with different device ids. CPU contexts stand in for the devices."""

from unittest import mock

import mxnet as mx
import numpy as np
import pytest

import hvdgluon as hg
from hvdgluon.errors import UsageError
from hvdgluon.tensors.randomness import derive_seed, seeded


@pytest.fixture(scope="module")
def ranks():
    def work():
        import os

        import hvdgluon.horovod as hvd

        rank = int(os.environ["HVDGLUON_RANK"])
        job, other = hg.init(ctx=mx.cpu(rank + 1)), mx.cpu(rank + 5)
        on_device, elsewhere = (mx.nd.full(2, rank + 1, ctx) for ctx in (job.ctx, other))
        mixed = {"a": (on_device, [mx.nd.ones(1)]), 2: on_device.tostype("row_sparse")}
        only_root = mixed if rank == 0 else None
        ring = [on_device]
        ring.append(ring)
        copy, pickled = job.broadcast(only_root), hvd.broadcast_object(only_root)
        arrays = {
            "device to a rank that passed nothing": [copy["a"][0], copy[2], pickled["a"][0]],
            "host": [copy["a"][1][0], pickled["a"][1][0]],
            "own": [
                job.broadcast(elsewhere),
                job.allreduce(elsewhere),
                *job.allgather(elsewhere),
                *job.allgather(elsewhere.as_np_ndarray()),
                job.allreduce(elsewhere.as_np_ndarray()),
                *hvd.allgather_object(elsewhere),
                hvd.allreduce(elsewhere),
                hvd.allgather(elsewhere),
                hvd.broadcast(elsewhere, 0),
            ],
            "ring": [part[1][0] for part in hvd.allgather_object(ring)],
        }
        found = {name: {array.ctx.device_id for array in held} for name, held in arrays.items()}
        found["sum"] = sum(job.allgather(elsewhere)).asnumpy().tolist()
        found["stype"] = copy[2].stype

        mx.random.seed(rank)
        net = mx.gluon.nn.Dense(3)
        net.initialize(ctx=job.ctx)
        trainer = hg.Trainer(net.collect_params(), "sgld")
        found["weights"] = []
        for _ in range(3):
            with mx.autograd.record():
                loss = net(mx.nd.full((2, 4), rank, job.ctx))
            found["weights"].append(net.weight.data().asnumpy())
            loss.backward()
            trainer.step(2)
        return found

    return hg.spawn(work, 2, timeout=100)


def test_arrays_arrive_on_the_receivers_own_device(ranks):
    for rank, found in enumerate(ranks):
        assert found["device to a rank that passed nothing"] == found["ring"] == {rank + 1}
        assert found["host"] == {0}
        assert found["own"] == {rank + 5}
        assert (found["sum"], found["stype"]) == ([3, 3], "row_sparse")


def test_deferred_weights_and_sgld_agree(ranks):
    first, second = (found["weights"] for found in ranks)
    np.testing.assert_array_equal(first, second)
    assert (first[0] != first[-1]).all()


def test_an_error_names_the_place_in_the_users_value():
    with pytest.raises(UsageError, match="value/odd is a set"):
        hg.init().allgather({"odd": set()})


def draw(ctx):
    uniform = mx.nd.random.uniform(shape=4, ctx=ctx)
    choices = mx.nd.random.multinomial(mx.nd.full(256, 1 / 256, ctx), shape=4)  # another generator
    return uniform.asnumpy().tolist(), choices.asnumpy().tolist()


@pytest.mark.parametrize("ctx", [None, mx.cpu(0), mx.cpu(3)], ids=str)
def test_every_cpu_context_draws_the_numbers_of_a_plain_seed(ctx):
    mx.random.seed(derive_seed(4, 2) % (2**31 - 1))
    expected = draw(mx.cpu())
    with seeded(4, 2, ctx=ctx):
        assert draw(ctx) == expected


def test_a_gpu_is_seeded_by_name():
    """Without `ctx=`, MXNet mixes the GPU's id into the seed."""
    gpu = mx.gpu(1)
    with mock.patch("mxnet.random.seed", wraps=mx.random.seed) as seed, seeded(4, 2, ctx=gpu):
        assert seed.call_args == mock.call(derive_seed(4, 2) % (2**31 - 1), ctx=gpu)
