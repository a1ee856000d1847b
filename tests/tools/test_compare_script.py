"""`hvdgluon compare -- python train.py`."""

import json
import re
import subprocess

import pytest
from labelled import module
from scripts import write

from hvdgluon.tools.measure.compare.results import read_results
from hvdgluon.tools.measure.compare.scripted import _suitable
from hvdgluon.tools.measure.compare.settings import plan_runs
from hvdgluon.tools.measure.script.protocol import About

pytestmark = pytest.mark.system

OURS = ["hvdgluon-horovod", "hvdgluon-kvstore", "hvdgluon-shared"]
WEIGHTS = 6 * 10 + 10 + 10 * 3 + 3


def compare(folder, *options, status=0):
    command = ["hvdgluon", "compare", "--steps=8", "--warm-up=2", "--budget=0", *options]
    command += ["--", "python", "train.py", "saved"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=280)
    assert done.returncode == status, done.stdout + done.stderr
    return done, read_results(folder / "results" / "results.json")


def test_a_stock_script_is_checked_timed_and_planned_for(tmp_path):
    write(tmp_path, "kvstore", count="len(x)", epochs=10**6, after_epoch="net(x)")
    done, results = compare(tmp_path, "--servers=2")
    assert [run.name for run in results.runs] == ["reference", "stock-kvstore", *OURS]
    assert [run.error for run in results.runs] == [None] * 5
    assert [run.samples_per_step for run in results.runs] == [8, 16, 16, 16, 16]
    assert [run.path for run in results.runs[1:]] == [
        None,
        "horovod+fused",
        "kvstore+fused",
        "shared-memory+fused",
    ]
    assert all("data" in run.time_ms for run in results.runs)
    assert (results.parameters, results.script.device) == (WEIGHTS, "cpu(0)")
    assert min(results.runs[3].server_bytes) > 4 * WEIGHTS  # half the model, from both workers
    assert done.stdout.index("[step-size] train.py:") < done.stdout.index("Mend the mistakes")
    assert "first axis of the net's input" in done.stdout
    assert not list(tmp_path.glob("saved*"))
    assert re.fullmatch(
        "hvdgluon run -n . .*-- python train.py saved", done.stdout.splitlines()[-1]
    )

    plan = "hvdgluon plan --from results --workers 4 --bandwidth 1Gbit --json"
    planned = json.loads(subprocess.check_output(plan.split(), cwd=tmp_path))
    assert (planned["parameters"], planned["inputs"]["batch_size"]) == (WEIGHTS, 8)


def test_other_modes_replace_the_trainer_and_each_part_gets_its_own_time(tmp_path):
    """The script is so short that it has to start again."""
    write(tmp_path, "hvdgluon", each="time.sleep(0.08)", step="trainer.step(8); time.sleep(0.04)")
    _, results = compare(tmp_path, "--modes=easgd", "--samples=100")
    assert [(run.path, run.samples_per_step) for run in results.runs[1:]] == [
        ("kvstore-async", 200)
    ]
    for run in results.runs:
        assert run.time_ms["data"] >= 80 and run.time_ms["other"] >= 40


def test_a_plain_script_runs_on_each_engine_with_its_own_batch(tmp_path):
    write(tmp_path, "plain", epochs=100)
    done, results = compare(tmp_path, "--modes=sync,easgd")
    assert [(run.name, run.samples_per_step) for run in results.runs[1:]] == [(n, 8) for n in OURS]
    assert "written for one process" in done.stdout


def test_a_module_is_timed(tmp_path):
    (tmp_path / "train.py").write_text(module("horovod"))
    _, results = compare(tmp_path)
    assert [run.name for run in results.runs] == ["reference", "stock-horovod", *OURS]
    assert [run.samples_per_step for run in results.runs] == [8, 16, 16, 16, 16]


def test_a_script_that_ends_early_or_crashes_is_a_row_with_the_reason(tmp_path):
    write(tmp_path, "hvdgluon", epochs=1, batch=32, each="assert rank == 0, '[b]mine[/b]'")
    _, results = compare(tmp_path, "--modes=server-update", status=1)
    early, crashed = (run.error for run in results.runs)
    assert "ended early, after 4 of 2 + 8 updates" in early
    assert "worker 1 exited" in crashed and "AssertionError: [b]mine[/b]" in crashed
    assert "At two ranks" in results.check.error


@pytest.mark.parametrize(
    ("about", "names"),
    [
        (About("horovod"), ["stock-horovod", *OURS]),
        (About("hvdgluon"), OURS),
        (About("kvstore", "async"), ["stock-kvstore", "hvdgluon-async"]),
        (About("hvdgluon", "easgd"), ["hvdgluon-easgd"]),
    ],
)
def test_a_script_gets_the_rows_that_it_can_run_in(about, names):
    assert [run.name for run in _suitable(plan_runs([2], [1]), about)] == names


def test_a_script_with_a_row_sparse_weight_is_checked_and_timed(tmp_path):
    before = """
net = nn.Sequential()
net.add(gluon.contrib.nn.SparseEmbedding(9, 4), nn.Dense(3))
net.initialize()
params = net.collect_params()"""
    write(tmp_path, "hvdgluon", before=before, each="x = x.abs().clip(0, 8)", epochs=10**6)
    done, results = compare(tmp_path)
    assert [run.error for run in results.runs] == [None] * len(results.runs)
    assert "kvstore+fused+tables" in [run.path for run in results.runs]
    assert results.parameters == 9 * 4 + 24 * 3 + 3
    assert "found no mistake" in done.stdout
