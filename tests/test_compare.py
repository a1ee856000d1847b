import io
import json
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from rich.console import Console

from hvdgluon.compare.comparison import run_comparison
from hvdgluon.compare.measure import median_step_seconds
from hvdgluon.compare.results import read_results, write_results
from hvdgluon.compare.settings import Training, standard_runs
from hvdgluon.compare.table import print_table
from hvdgluon.errors import UsageError

SAMPLE = Path(__file__).parent / "samples" / "results-1.json"
ENGINE_RUNS = ["stock-horovod", "stock-kvstore", "hvdgluon-horovod", "hvdgluon-kvstore"]
NAMES = ["reference", *ENGINE_RUNS, "hvdgluon-shared"]
TRAINING = Training("mlp", "digits", epochs=1, batch_size=64, learning_rate=0.03, seed=0)

USER_CODE = """
import os
import numpy as np
from mxnet.gluon import nn
def data():
    x = np.random.normal(size=(200, 5))
    return x, x[:, 0] > 0
def model(classes):
    if os.environ.get("HOROVOD_SIZE") == "1":
        raise RuntimeError("[bold]no ring[/bold]")
    net = nn.HybridSequential()
    net.add(nn.Dense(8), nn.BatchNorm(), nn.Dense(classes))
    return net
"""


def compare(*options, cwd):
    command = ["hvdgluon", "compare", *options]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=280)


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    """Two workers cannot halve a batch of 63, so every trainer must weight its ranks rightly."""
    folder = tmp_path_factory.mktemp("compare")
    done = compare("--epochs", "6", "--batch-size", "63", "--out", "out[x]", cwd=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout, json.loads((folder / "out[x]" / "results.json").read_text())


def test_the_table_and_the_file_list_every_run(comparison):
    printed, results = comparison
    assert results["format"] == 1
    assert [run["name"] for run in results["runs"]] == NAMES
    assert [(r["backend"], r["stock"], r["workers"], r["servers"]) for r in results["runs"]] == [
        ("local", True, 1, 0),
        ("horovod", True, 2, 0),
        ("kvstore", True, 2, 1),
        ("horovod", False, 2, 0),
        ("kvstore", False, 2, 1),
        ("horovod", False, 2, 0),
    ]
    assert all(name in printed for name in [*NAMES, "out[x]"])


def test_only_the_shared_memory_row_bypasses_the_engines(comparison):
    *stock, horovod, kvstore, shared = (run["path"] for run in comparison[1]["runs"])
    assert stock == [None] * 3
    assert ["shared" in path for path in (horovod, kvstore, shared)] == [False, False, True]


def test_separate_hosts_have_no_shared_memory_row():
    assert [run.name for run in standard_runs(2, 1, one_host=False)] == ENGINE_RUNS


@pytest.mark.parametrize("name", NAMES)
def test_each_run_learns_what_the_reference_learns(comparison, name):
    runs = {run["name"]: run for run in comparison[1]["runs"]}
    run, history = runs[name], runs[name]["history"]
    assert run["error"] is None
    assert run["accuracy"] >= 0.95
    assert run["max_weight_error"] < 1e-5
    assert (run["max_weight_error"] > 0) == (name != "reference")  # rounding proves a real sum
    assert run["samples_per_second"] == pytest.approx(63_000 / run["step_ms"])
    assert [epoch["samples"] for epoch in history] == [22 * 63 * n for n in range(1, 7)]
    assert 0 < history[0]["elapsed_seconds"] < history[-1]["elapsed_seconds"]
    assert history[0]["loss"] == pytest.approx(runs["reference"]["history"][0]["loss"], rel=1e-3)
    assert history[-1]["loss"] < history[0]["loss"] / 5


def test_a_failed_run_is_a_row_and_the_next_one_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    code = tmp_path / "own_comparison.py"
    code.write_text(USER_CODE)
    training = replace(TRAINING, model=f"{code}:model", data=f"{code}:data")

    runs = [standard_runs(1, 1)[0], replace(standard_runs(2, 1)[0], name="next")]

    results = run_comparison(training, runs, tmp_path)

    _, failed, following = results.runs
    assert failed.step_ms is None
    assert following.error is None
    assert following.max_weight_error > 1e-5  # batch norm
    assert read_results(tmp_path / "results.json") == results
    console = Console(file=io.StringIO(), markup=False)
    print_table(results, console)
    for text in ("stock-horovod failed", "[bold]no ring[/bold]", "has batch norm"):
        assert text in console.file.getvalue()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--data", "digit"], "Did you mean digits"),
        (["--model", "absent:net"], "no module 'absent'"),
        (["--workers", "0"], "--workers must be at least 1"),
        (["--workers", "3", "--batch-size", "2"], "Raise --batch-size"),
        (["--bandwidth", "fast"], "100Mbit"),
        (["--lr", "nan"], "--lr must be a positive number"),
    ],
)
def test_bad_input_fails_before_any_run(tmp_path, options, message):
    done = compare(*options, cwd=tmp_path)
    assert done.returncode != 0
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_an_unusable_folder_or_batch_fails_before_any_run(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="Choose another --out"):
        run_comparison(TRAINING, [], tmp_path / "file", progress=pytest.fail)
    with pytest.raises(UsageError, match="Lower --batch-size"):
        run_comparison(replace(TRAINING, batch_size=5000), [], tmp_path, progress=pytest.fail)


def test_warm_up_is_left_out_of_the_step_time():
    assert median_step_seconds([9.0] * 10 + [1.0, 2.0, 3.0] * 4) == 2.0
    assert median_step_seconds([9.0]) == 9.0


def test_format_1_is_read_and_written_with_only_fields_added(tmp_path):
    results = read_results(SAMPLE)
    assert [run.name for run in results.runs] == ["reference", *ENGINE_RUNS]
    write_results(results, tmp_path / "results.json")
    expected = json.loads(SAMPLE.read_text()) | {"bandwidth": None}
    expected["runs"] = [run | {"shared_memory": False, "path": None} for run in expected["runs"]]
    assert json.loads((tmp_path / "results.json").read_text()) == expected
    assert [path.name for path in tmp_path.iterdir()] == ["results.json"]


def test_a_non_finite_figure_is_written_as_null(tmp_path):
    results = read_results(SAMPLE)
    results.runs[0] = replace(results.runs[0], accuracy=math.nan, max_weight_error=math.inf)
    write_results(results, tmp_path / "results.json")
    run = json.loads((tmp_path / "results.json").read_text())["runs"][0]
    assert (run["accuracy"], run["max_weight_error"]) == (None, None)


@pytest.mark.parametrize(("text", "message"), [('{"format": 2}', "format 2"), ("[", "Cannot read")])
def test_another_file_is_refused(tmp_path, text, message):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_results(tmp_path / "results.json")
