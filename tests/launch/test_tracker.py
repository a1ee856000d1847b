"""A tracker that is not ours sets only the DMLC_* variables, and runs one script in every role."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

SCRIPT = """
import json, pathlib, sys, time
import mxnet as mx  # the server and the scheduler stay in here
import numpy as np
import hvdgluon as hg

job = hg.init()
inputs = mx.nd.array(np.random.RandomState(0).randn(8, 3))

def train(make_trainer, x):
    net = mx.gluon.nn.Dense(2, in_units=3)
    net.initialize(mx.init.One())
    trainer = make_trainer(net.collect_params(), "sgd", {"learning_rate": 0.05, "momentum": 0.9})
    for _ in range(4):
        with mx.autograd.record():
            loss = net(x).square()
        loss.backward()
        trainer.step(len(x))
    return net.weight.data().asnumpy().tolist(), trainer

share = inputs[:2] if job.rank == 0 else inputs[2:]
report = {"place": [job.backend, job.rank, job.local_rank, job.local_size]}
report["reference"], _ = train(lambda *a: mx.gluon.Trainer(*a, kvstore=None), inputs)
report["weights"], trainer = train(lambda *a: hg.Trainer(*a, shared_memory=False), share)
report["path"] = trainer.stats["path"]
try:
    train(lambda *a: hg.Trainer(*a, update_on_kvstore=True), share)
except ValueError as error:
    report["refusal"] = str(error)
pathlib.Path(f"rank{job.rank}.json").write_text(json.dumps(report))
job.barrier()
if job.rank == 1:
    raise RuntimeError("rank 1 gives up")
time.sleep(600)  # so nobody meets rank 1 at the exit barrier
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def first_exit(processes, seconds):
    for _ in range(seconds * 10 // len(processes)):
        for process in processes:
            try:
                return process.wait(0.1)
            except subprocess.TimeoutExpired:
                continue
    return None


@pytest.fixture(scope="module")
def tracked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tracker")
    (folder / "script.py").write_text(SCRIPT)
    env = os.environ | {
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(free_port()),
        "DMLC_NODE_HOST": "127.0.0.1",
        "DMLC_NUM_WORKER": "2",
        "DMLC_NUM_SERVER": "1",
        "OMP_NUM_THREADS": "1",
    }
    processes = []
    with open(folder / "log", "a") as log:
        try:
            for role in ("scheduler", "server", "worker", "worker"):
                command, own = [sys.executable, "script.py"], env | {"DMLC_ROLE": role}
                processes.append(
                    subprocess.Popen(command, cwd=folder, env=own, stdout=log, stderr=log)
                )
            status = first_exit(processes, seconds=150)
        finally:
            for process in processes:
                process.kill()
                process.wait()
    output = (folder / "log").read_text()
    reports = [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]
    assert len(reports) == 2, output
    return reports, status, output


def test_each_worker_knows_its_place(tracked):
    assert [report["place"] for report in tracked[0]] == [
        ["kvstore", 0, 0, 2],
        ["kvstore", 1, 1, 2],
    ]


def test_stock_servers_give_the_references_weights(tracked):
    first, second = tracked[0]
    assert first["path"] in ("kvstore", "kvstore+fused")  # which needs a compiler
    assert first["weights"] == second["weights"]
    np.testing.assert_allclose(first["weights"], first["reference"], atol=1e-5)
    assert np.abs(np.array(first["weights"]) - 1).max() > 0.1


def test_what_needs_our_servers_says_so(tracked):
    for report in tracked[0]:
        assert "update_on_kvstore=True needs hvdgluon's own servers" in report["refusal"]


def test_a_worker_that_raises_does_not_wait_for_the_others(tracked):
    _, status, output = tracked
    assert status == 1, output
    assert "rank 1 gives up" in output
