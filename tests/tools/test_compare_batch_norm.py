"""`compare --sync-batch-norm`."""

import subprocess

import pytest

from hvdgluon.errors import UsageError
from hvdgluon.launch.lab.link import Link
from hvdgluon.tools.measure.compare.bottleneck import split_step
from hvdgluon.tools.measure.compare.results import read_results
from hvdgluon.tools.measure.compare.settings import plan_runs

MODEL = """
from mxnet.gluon import nn
def model(classes):
    net = nn.HybridSequential()
    net.add(nn.Dense(8), nn.BatchNorm(), nn.Dense(classes))
    return net
"""


def test_each_synchronous_run_of_several_workers_gets_a_twin():
    runs = plan_runs([1, 2], [1], [Link(1e8)], ["sync", "async"], sync_batch_norm=True)
    twins = [run.name for run in runs if run.sync_batch_norm]
    assert twins == ["hvdgluon-horovod-syncbn w2", "hvdgluon-kvstore-syncbn w2"]
    with pytest.raises(UsageError, match="two or more --workers"):
        plan_runs([1], [1], sync_batch_norm=True)


@pytest.mark.system
def test_only_the_twin_matches_the_reference(tmp_path):
    (tmp_path / "mine.py").write_text(MODEL)
    options = ["--model", "mine:model", "--epochs", "1", "--modes", "server-update"]
    command = ["hvdgluon", "compare", *options, "--sync-batch-norm", "--budget=0"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=200)
    results = read_results(tmp_path / "results/results.json")
    assert results.runs[2].max_weight_error < 1e-5 < 1e-3 < results.runs[1].max_weight_error
    assert "compute and its exchanges" in split_step(results.runs[2], results)
