"""What our servers accept, and what is refused where the servers are missing or stock."""

import base64
import pickle
import sys

import numpy as np
import pytest

import hvdgluon as hg
from hvdgluon.launch import JobSpec, run_job
from kvstore import commands, native


def refusal_of_server_updates():
    from conformance.world import mlp

    net = mlp()
    net.initialize()
    with pytest.raises(ValueError) as caught:
        hg.KVStoreTrainer(net.collect_params(), "sgd", update_on_kvstore=True)
    return str(caught.value)


def test_server_updates_need_our_servers():
    assert "--backend kvstore" in hg.spawn(refusal_of_server_updates, 1, "horovod", timeout=60)[0]
    stock = hg.spawn(refusal_of_server_updates, 1, "kvstore", stock_servers=True, timeout=60)
    assert "stock" in stock[0]


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def send_unsigned_commands(path):
    import mxnet as mx

    store = mx.kv.create("dist_sync")  # as a script that is half moved over does
    job = hg.init()
    assert mx.kv.create("dist") is store
    native.send_command(store, pickle.dumps(Touch(path), 0).decode())
    native.send_command(store, base64.b64encode(commands.sign(b"other", Touch(path))).decode())
    with pytest.raises(RuntimeError, match="KVStoreTrainer"):
        store.set_optimizer(mx.optimizer.SGD())
    return job.allreduce(np.ones(1, "float32")).tolist()


def test_servers_ignore_commands_without_the_jobs_signature(tmp_path):
    path = tmp_path / "touched"
    assert hg.spawn(send_unsigned_commands, 2, "kvstore", args=[str(path)], timeout=60) == [[2]] * 2
    assert not path.exists()


def test_a_stock_trainer_is_told_to_use_stock_servers():
    script = "import mxnet as mx; mx.kv.create('dist_sync').set_optimizer(mx.optimizer.SGD())"
    with pytest.raises(RuntimeError, match="--stock-servers"):
        run_job(JobSpec([sys.executable, "-c", script], 1, "kvstore"), output=print, timeout=60)
