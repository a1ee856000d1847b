"""Unchanged stock scripts under `--drop-in`, and the one-line port."""

import subprocess
import sys
from pathlib import Path

import horovod.mxnet as real_hvd
import mxnet as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripts import write

import hvdgluon as hg
import hvdgluon.horovod as hvd
from hvdgluon.launch.python_command import split_command, under_module

pytestmark = pytest.mark.system

MODULE = """
import sys
import mxnet as mx, numpy as np
if sys.argv[2] == "horovod":
    import horovod.mxnet as hvd
    hvd.init()
    rank, store = hvd.rank(), None
    optimizer = mx.optimizer.SGD(0.9, learning_rate=0.1, rescale_grad=1 / 8)
    optimizer = hvd.DistributedOptimizer(optimizer)
else:
    store = mx.kv.create("dist_sync")
    rank, optimizer = store.rank, "sgd"
x = np.random.RandomState(rank).randn(32, 4)
data = mx.io.NDArrayIter(x, x.argmax(1), 8)
scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=4)
module = mx.mod.Module(mx.sym.SoftmaxOutput(scores, name="softmax"))
module.bind(data.provide_data, data.provide_label)
mx.random.seed(rank)
module.init_params(mx.init.Xavier())
if store is None:
    arguments, auxiliary = module.get_params()
    hvd.broadcast_parameters(arguments)
    module.set_params(arguments, auxiliary)
module.fit(data, kvstore=store, optimizer=optimizer, num_epoch=2)
np.save(f"{sys.argv[1]}-{rank}", module.get_params()[0]["fullyconnected0_weight"].asnumpy())
"""

SYNC_BATCH_NORM = """
import horovod.mxnet as hvd, mxnet as mx, numpy as np
hvd.init()
net = mx.gluon.nn.HybridSequential()
net.add(mx.gluon.contrib.nn.SyncBatchNorm(1, num_devices=hvd.size(), momentum=0))
net.initialize()
net.hybridize()
x = mx.nd.array([[0], [2]]) + 10 * hvd.rank()
with mx.autograd.train_mode():
    net(x).wait_to_read()
trainer = hvd.DistributedTrainer(net.collect_params(), "sgd")
with mx.autograd.record():
    y = net(x)
y.backward()
trainer.step(2)
np.save(f"out-{hvd.rank()}", net[0].running_var.data().asnumpy())
"""

KVSTORE_INSIDES = """
import mxnet as mx
from mxnet import gluon, nd
store = mx.kv.create("dist_sync")
weight = gluon.Parameter("w", shape=(1,))
weight.initialize("ones")
optimizer = mx.optimizer.SGD(0.5, learning_rate=1)
trainer = gluon.Trainer([weight], optimizer, kvstore=store, update_on_kvstore=False)
for _ in range(2):
    with mx.autograd.record():
        loss = weight.data() * (store.rank + 1)
    loss.backward()
    trainer.step(1)
    assert weight.grad() == 3 == -trainer._updaters[0].states[0]
    trainer._updaters[0].states[0][:] = 0
assert weight.data() == -5 and trainer._kvstore.num_workers == 2

own = {"a": nd.ones(2), "b": nd.full(2, 10)}
keys = sorted(own, reverse=store.rank == 1)
store.init(["a", "b"], [nd.zeros(2), nd.zeros(2)])
store.pushpull(keys, [own[key] for key in keys])
assert [own[key][0].asscalar() for key in "ab"] == [2, 20]

store.init("table", nd.ones((2, 1)).tostype("row_sparse"))
store.set_optimizer(mx.optimizer.SGD(learning_rate=1, wd=0.5))
store.push("table", nd.sparse.row_sparse_array(([[0]], [1]), shape=(2, 1)))
table = nd.sparse.zeros("row_sparse", (2, 1))
store.row_sparse_pull("table", table, row_ids=nd.arange(2))
assert table.asnumpy().tolist() == [[1], [0.5]]

try:
    store.push("a", nd.ones(1))
except mx.MXNetError as error:
    assert "expected [2], got [1]" in str(error)
else:
    raise AssertionError("a push of another shape was taken")
"""

IMPORT_HOOK = """
import importlib.util, sys
class Finder:
    def find_spec(self, name, path, target=None):
        if name not in ("mxnet", "horovod"):
            return None
        sys.meta_path.remove(self)
        try:
            return importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(3, self)
sys.meta_path.insert(0, Finder())
"""
APART = "--env", "HVDGLUON_SHARED_MEMORY=0"


def run(folder, backend, *options, command=("train.py", "out")):
    words = ["hvdgluon", "run", "-n", "2", "--backend", backend, *options, "--", "python", *command]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=120)


def weights(folder, backend, *options, **how):
    done = run(folder, backend, *options, **how)
    assert done.returncode == 0, done.stderr
    first, second = (np.load(folder / f"out-{rank}.npy") for rank in range(2))
    np.testing.assert_array_equal(first, second)
    for path in folder.glob("out-*"):
        path.unlink()
    return first


def stock_weights(folder, kind, **how):
    return weights(folder, kind, *["--stock-servers"] * (kind == "kvstore"), **how)


@pytest.mark.parametrize("kind", ["horovod", "kvstore"])
def test_a_stock_script_ends_at_the_stock_weights_on_each_engine(kind, tmp_path):
    """Shapes are deferred. Horovod's ranks have two seeds, and the kvstore's step is mistaken."""
    changes = {"seed": "rank"} if kind == "horovod" else {"count": "len(x)"}
    changes["after_epoch"] = "assert loss.mean() < 1 and isinstance(trainer, gluon.Trainer)"
    write(tmp_path, kind, **changes)
    expected = stock_weights(tmp_path, kind)
    changes["after_epoch"] += " and trainer.stats['steps'] == 8 * (epoch + 1)"
    write(tmp_path, kind, **changes)
    for backend, command in (("horovod", ["train.py"]), ("kvstore", ["-u", "-m", "train"])):
        ours = weights(tmp_path, backend, "--drop-in", command=[*command, "out"])
        np.testing.assert_allclose(ours, expected, atol=1e-5)
    if kind == "horovod":
        write(tmp_path, "ported", **changes)
        np.testing.assert_allclose(weights(tmp_path, "kvstore"), expected, atol=1e-5)


@pytest.mark.parametrize(("kind", "other"), [("horovod", "kvstore"), ("kvstore", "horovod")])
def test_a_module_script_ends_at_the_stock_weights_on_the_other_engine(kind, other, tmp_path):
    (tmp_path / "train.py").write_text(MODULE)
    command = ["train.py", "out", kind]
    ours = weights(tmp_path, other, "--drop-in", command=command)
    np.testing.assert_allclose(ours, stock_weights(tmp_path, kind, command=command), atol=1e-5)


def test_an_asynchronous_script_gets_the_asynchronous_trainer(tmp_path):
    write(tmp_path, "async", after_epoch="print(trainer.stats['path'], trainer.stats['accepted'])")
    assert run(tmp_path, "kvstore", "--drop-in").stdout.count("kvstore-async 16") == 2
    assert "Launch it with --backend kvstore" in run(tmp_path, "horovod", "--drop-in").stderr


def test_gluons_sync_batch_norm_spans_the_job(tmp_path):
    (tmp_path / "train.py").write_text(SYNC_BATCH_NORM)
    assert weights(tmp_path, "kvstore", "--drop-in") == pytest.approx(np.var([0, 2, 10, 12]))


@pytest.mark.parametrize(
    "how", [["horovod"], ["horovod", "--drop-in"], ["kvstore", "--drop-in", *APART]]
)
def test_stock_programs_keep_their_meaning(how, tmp_path):
    cases = Path(__file__).with_name("stock_cases.py")
    done = run(tmp_path, *how, command=[cases])
    assert done.stdout.count("passed") == 2 * cases.read_text().count("@case"), done.stderr


def test_a_kvstore_scripts_store_states_and_sparse_rows(tmp_path):
    (tmp_path / "train.py").write_text(KVSTORE_INSIDES)
    done = run(tmp_path, "horovod", "--drop-in")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("backend", ["horovod", "kvstore"])
@pytest.mark.parametrize("after_epoch", ["", "assert hvd.allreduce(nd.ones(1) * epoch) == epoch"])
def test_shards_may_differ_by_a_batch(backend, after_epoch, tmp_path):
    dataset = "dataset.take(32 - 8 * rank)"
    ending = "\nif rank == 0:\n    assert trainer.stats['steps'] == 8"
    write(tmp_path, "horovod", dataset=dataset, after_epoch=after_epoch + ending)
    done = run(tmp_path, backend, "--drop-in")
    assert done.returncode == 0, done.stderr


def test_a_rank_that_leaves_long_before_the_others_ends_the_job(tmp_path):
    write(tmp_path, "horovod", each="rank and i == 2 and sys.exit()")
    assert "The script ended on rank 1" in run(tmp_path, "horovod", "--drop-in").stderr


def test_replicas_that_part_are_reported(tmp_path):
    write(tmp_path, "horovod", each="i == 6 and net[1].bias.data().__iadd__(rank)")
    assert "The replicas have drifted" in run(tmp_path, "horovod", "--drop-in", *APART).stderr


def test_names_that_never_match_end_the_job(tmp_path):
    write(tmp_path, "horovod", before="hvd.allreduce(nd.ones(1), name=str(rank)).asnumpy()")
    done = run(tmp_path, "horovod", "--drop-in", "--env", "HVDGLUON_TIMEOUT_SECONDS=15")
    assert "different names (rank 0: ['0'], rank 1: ['1'])" in done.stderr


def test_another_import_hook_does_not_recurse(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(IMPORT_HOOK)
    write(tmp_path, "horovod")
    assert weights(tmp_path, "horovod", "--drop-in", "--env", f"PYTHONPATH={tmp_path}").any()


@pytest.mark.parametrize(("kind", "backend"), [("horovod", "kvstore"), ("kvstore", "horovod")])
def test_a_stock_script_on_the_wrong_backend_fails_with_the_cure(kind, backend, tmp_path):
    write(tmp_path, kind)
    done = run(tmp_path, backend)
    assert (done.returncode, "Add --drop-in" in done.stderr) == (1, True)
    assert not list(tmp_path.glob("out*"))


def test_a_kvstore_script_that_raises_ends_its_job(tmp_path):
    write(tmp_path, "kvstore", each="assert not (rank and i == 3)")
    assert "worker 1 exited with status 1" in run(tmp_path, "kvstore", "--drop-in").stderr


def test_the_runner_behaves_like_python(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "beside.py").write_text("")
    (tmp_path / "folder" / "train.py").write_text(
        "import sys, beside\nprint(__name__, sys.argv, 'mxnet' in sys.modules)\nraise SystemExit(7)"
    )
    runner = [sys.executable, "-m", "hvdgluon.drop_in"]
    done = subprocess.run([*runner, "folder/train.py", "-h"], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout) == (7, b"__main__ ['folder/train.py', '-h'] False\n")
    for words in (["absent.py"], ["-m", "absent"], []):
        done = subprocess.run([*runner, *words], cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)


@given(
    st.sampled_from([["python"], ["/env/bin/python3.11"], ["env", "A=1", "python3"]]),
    st.lists(st.sampled_from([["-u"], ["-X", "importtime"], ["-Wmodule"], ["-OO"]])),
    st.sampled_from([["train.py"], ["-m", "pkg.train"], ["-c", "pass"]]),
    st.lists(st.text()),
)
def test_a_command_splits_after_pythons_own_options(python, options, program, arguments):
    interpreter = [*python, *(word for option in options for word in option)]
    assert split_command([*interpreter, *program, *arguments]) == (interpreter, program + arguments)


def test_joined_options_and_bare_scripts():
    assert under_module(["python", "-umpkg", "x"], "m") == [
        "python",
        "-u",
        "-m",
        "m",
        "-m",
        "pkg",
        "x",
    ]
    assert under_module(["./train.py"], "m") == ["python", "-m", "m", "./train.py"]


def collective_calls(module_name):
    import argparse
    import importlib

    hvd = importlib.import_module(module_name)
    hvd.init()
    rank = hvd.rank()
    results = [rank, hvd.size(), hvd.local_rank(), hvd.local_size(), hvd.cross_size()]
    for dtype in ("float32", "float64", "int32"):
        own = mx.nd.array([1 + 2 * rank, 4, -3 * rank], dtype=dtype)
        ops = [{"op": op} for op in (hvd.Sum, hvd.Min, hvd.Max, hvd.Product)]
        scaled = {"average": False, "prescale_factor": 2, "postscale_factor": 3}
        for number, options in enumerate([{}, scaled, *ops]):
            results.append(hvd.allreduce(own, name=f"{dtype}{number}", **options).asnumpy())
        results.append(hvd.allgather(own[: rank + 1], name=f"g{dtype}").asnumpy())
        results.append(hvd.broadcast(own, 1, name=f"b{dtype}").asnumpy())
        assert hvd.allreduce_(own, False, f"r{dtype}") is own
        results.append(hvd.broadcast_(own + rank, root_rank=0, name=f"i{dtype}").asnumpy())
    settings = argparse.Namespace(rank=rank)
    results += [hvd.broadcast_object(settings, 1, "o"), hvd.allgather_object(settings, "a")]
    hvd.shutdown()
    return repr(results)


def test_the_collective_calls_give_what_horovod_gives():
    expected = hg.spawn(collective_calls, 2, args=["horovod.mxnet"], timeout=60)
    for backend in ("horovod", "kvstore"):
        ours = hg.spawn(collective_calls, 2, backend, args=["hvdgluon.horovod"], timeout=60)
        assert ours == expected


def test_what_is_left_out_is_refused_by_name():
    assert not hasattr(hvd, "start_timeline")
    for name, call in {
        "process sets": lambda: hvd.add_process_set([0]),
        "Adasum": lambda: hvd.allreduce(mx.nd.ones(2), op=real_hvd.Adasum),
        "process_set": lambda: hvd.allgather(mx.nd.ones(2), process_set=real_hvd.ProcessSet([0])),
        "comm": lambda: hvd.init([0, 1]),
    }.items():
        with pytest.raises(ValueError, match=name):
            call()


def moves_with_a_wrapped_optimizer():
    import horovod.mxnet as real_hvd

    hg.init()
    moves = []
    for wrap in (real_hvd.DistributedOptimizer, hvd.DistributedOptimizer):
        for kind, options in [(hg.Trainer, {}), (hg.ElasticTrainer, {"period": 9, "alpha": 0.1})]:
            net = mx.gluon.nn.Dense(1, in_units=1, use_bias=False)
            net.initialize("zeros")
            optimizer = wrap(mx.optimizer.SGD(learning_rate=1), gradient_predivide_factor=4.0)
            trainer = kind(net.collect_params(), optimizer, **options)
            with mx.autograd.record():
                loss = net(mx.nd.ones((3, 1)))
            loss.backward()
            trainer.step(3)
            moves.append(float(net.weight.data().asscalar()))
    return moves


def test_our_trainers_unwrap_a_distributed_optimizer():
    assert hg.spawn(moves_with_a_wrapped_optimizer, 2, timeout=60) == [[-1] * 4] * 2
