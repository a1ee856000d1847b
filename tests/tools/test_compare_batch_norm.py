"""`compare --sync-batch-norm`."""

import json
import subprocess

import pytest

from hvdgluon.errors import UsageError
from hvdgluon.tools.measure.compare.bottleneck import _explain
from hvdgluon.tools.measure.compare.settings import plan_runs

MODEL = """
from mxnet.gluon import nn
def model(classes):
    net = nn.HybridSequential()
    net.add(nn.Dense(8), nn.BatchNorm(), nn.Dense(classes))
    return net
"""


def test_each_synchronous_run_of_several_workers_gets_a_twin():
    runs = plan_runs([1, 2], [1], [1e8], ["sync", "async"], sync_batch_norm=True)
    twins = [run.name for run in runs if run.sync_batch_norm]
    assert twins == ["hvdgluon-horovod-syncbn w2", "hvdgluon-kvstore-syncbn w2"]
    with pytest.raises(UsageError, match="two or more --workers"):
        plan_runs([1], [1], sync_batch_norm=True)


def test_the_verdict_does_not_take_the_exchanges_for_plain_compute():
    twin = plan_runs([2], [1], sync_batch_norm=True)[-1]
    evidence, cure = _explain("compute", twin, None)
    assert "batch norm's exchanges" in evidence
    assert "Another engine would gain little" not in cure


@pytest.mark.system
def test_only_the_twin_matches_the_reference_and_the_report_gives_its_cost(tmp_path):
    (tmp_path / "mine.py").write_text(MODEL)
    options = ["--model", "mine:model", "--epochs", "1", "--modes", "server-update"]
    command = ["hvdgluon", "compare", *options, "--sync-batch-norm"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=200)
    _, plain, twin = json.loads((tmp_path / "results/results.json").read_text())["runs"]
    assert twin["max_weight_error"] < 1e-5 < 1e-3 < plain["max_weight_error"]
    cost = plain["samples_per_second"] / twin["samples_per_second"]
    assert f"takes {cost:.2f} times as long" in (tmp_path / "results/report.html").read_text()
