import io
import json
import math
import signal
import subprocess
import sys
from dataclasses import replace

import needs
import pytest
from paths import SAMPLES
from rich.console import Console

from hvdgluon.cli.compare import compare as compare_here
from hvdgluon.errors import UsageError
from hvdgluon.launch.lab.link import Link
from hvdgluon.tools.measure.compare import earlier
from hvdgluon.tools.measure.compare.built_in import BuiltInWorkload, defaults_of
from hvdgluon.tools.measure.compare.comparison import run_comparison
from hvdgluon.tools.measure.compare.heats import Limits
from hvdgluon.tools.measure.compare.results import read_results, write_results
from hvdgluon.tools.measure.compare.settings import (
    Training,
    evaluated_steps,
    parse_modes,
    plan_runs,
)
from hvdgluon.tools.measure.compare.table import print_table
from hvdgluon.tools.measure.compare.workload import ProgressListener

SAMPLE = SAMPLES / "results-1.json"
ENGINE_RUNS = ["stock-horovod", "stock-kvstore", "hvdgluon-horovod", "hvdgluon-kvstore"]
NAMES = ["reference", *ENGINE_RUNS, "hvdgluon-shared"]
TRAINING = Training("mlp", "digits", epochs=1, batch_size=64, learning_rate=0.03, seed=0)

NO_EXTRA_TURNS = Limits(budget=0)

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
    command = ["hvdgluon", "compare", "--budget=0", *options]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=280)


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    """Two workers cannot halve a batch of 63, so every trainer must weight its ranks rightly."""
    folder = tmp_path_factory.mktemp("compare")
    done = compare("--epochs", "6", "--batch-size", "63", "--out", "out[x]", cwd=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout, json.loads((folder / "out[x]" / "results.json").read_text())


@pytest.mark.system
def test_the_table_and_the_file_list_every_run(comparison):
    printed, results = comparison
    assert (results["format"], results["sparse_bytes"], results["touched_bytes"]) == (2, 0, 0)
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
    assert printed.splitlines()[-1].startswith("hvdgluon run -n ")


@pytest.mark.system
def test_only_the_shared_memory_row_bypasses_the_engines(comparison):
    *stock, horovod, kvstore, shared = (run["path"] for run in comparison[1]["runs"])
    assert stock == [None] * 3
    assert ["shared" in path for path in (horovod, kvstore, shared)] == [False, False, True]


def test_separate_hosts_have_no_shared_memory_row():
    assert [run.name for run in plan_runs([2], [1], [Link(1e8)])] == ENGINE_RUNS


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.system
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
    assert len(turns := run["turns"] + run["disturbed_turns"]) >= 5
    assert min(turns) <= run["samples_per_second"] <= max(turns)
    assert min(run["time_ms"].values()) >= 0
    assert ("communicate" in run["time_ms"]) == (name != "reference")


@pytest.mark.system
def test_the_kernel_counts_each_runs_bytes(comparison):
    size = 4 * comparison[1]["parameters"]
    runs = {run["name"]: run for run in comparison[1]["runs"]}
    for name in ENGINE_RUNS:
        for direction in ("bytes_sent", "bytes_received"):
            assert runs[name][direction] == pytest.approx(size, rel=0.1), name
        loads = [2 * size] * runs[name]["servers"]
        assert runs[name]["server_bytes"] == pytest.approx(loads, rel=0.1)
    assert runs["hvdgluon-shared"]["bytes_sent"] < size / 20


@pytest.mark.system
def test_the_stock_trainers_take_the_reference_s_steps_on_the_recommender(tmp_path):
    training = replace(TRAINING, model="recommender", batch_size=256, **defaults_of("recommender"))
    runs = [run for run in plan_runs([2], [2]) if run.stock]
    results = run_comparison(BuiltInWorkload(training, runs), tmp_path, limits=NO_EXTRA_TURNS)
    reference, dense, by_rows = results.runs
    assert reference.accuracy > 0.6
    assert all(0 < run.max_weight_error < 1e-5 for run in (dense, by_rows))
    assert (results.sparse_bytes, results.touched_bytes) == (2 * 100_000 * 64, 2 * 64)
    assert (
        by_rows.bytes_sent < 256 * results.touched_bytes < results.sparse_bytes < dense.bytes_sent
    )
    assert "as recommender-100K-dense" in results.notes[0]
    assert read_results(tmp_path / "results.json") == results


def test_ids_beyond_the_tables_fail_before_any_run(tmp_path):
    training = replace(TRAINING, model="recommender-1K", data="ratings")
    with pytest.raises(UsageError, match=r"ids from 0 to 999.*Name larger tables"):
        run_comparison(BuiltInWorkload(training, []), tmp_path, observer=pytest.fail)


@pytest.mark.system
def test_the_other_modes_learn_behind_links_and_beside_a_straggler(tmp_path):
    needs.need_lab()
    modes = "server-update,fp16,async,EASGD,redis"
    options = ["--servers=2", "--bandwidth=1Gbit", "--straggler=3", "--epochs=3", "--modes", modes]
    done = compare(*options, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    results = read_results(tmp_path / "results" / "results.json")
    runs, size = {run.mode: run for run in results.runs}, 4 * results.parameters
    assert min(run.accuracy for run in results.runs) > 0.85
    assert runs["server-update"].path.startswith("kvstore-servers")
    assert runs["server-update"].max_weight_error < 1e-5 < runs["async"].max_weight_error
    assert runs["server-update"].server_bytes == pytest.approx([size, size], rel=0.1)
    assert runs["fp16"].bytes_sent == pytest.approx(size / 2, rel=0.1)
    assert runs["easgd"].bytes_sent == pytest.approx(size / 4, rel=0.25)
    assert runs["redis"].server_bytes == pytest.approx([2 * size], rel=0.1)
    for mode in ("async", "redis"):  # each share of each batch was pushed once
        assert sum(runs[mode].staleness.values()) == 3 * 22 * 2
    assert "On 1Gbit links" in (tmp_path / "results" / "report.html").read_text()


@pytest.mark.system
def test_an_interrupted_comparison_goes_on_from_its_finished_runs(tmp_path):
    options, path = ["--epochs=1", "--modes=server-update"], tmp_path / "results" / "results.json"
    command = ["hvdgluon", "compare", "--budget=0", *options]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as first:
        assert any(line.startswith("[2/2]") for line in first.stderr)
        first.send_signal(signal.SIGINT)
        assert "The same command goes on" in (said := first.stderr.read())
    assert (first.returncode, "Traceback" in said) == (130, False)
    before = read_results(path)
    assert (len(before.runs), before.unfinished) == (1, 2)
    assert "Unfinished" in path.with_name("report.html").read_text()

    assert "Kept 1 finished" in compare(*options, cwd=tmp_path).stderr
    after = read_results(path)
    assert (after.runs[0].history, after.unfinished) == (before.runs[0].history, 0)
    assert 0 < after.runs[1].max_weight_error < 1e-5
    assert sorted(file.name for file in path.parent.iterdir()) == ["report.html", "results.json"]


def test_runs_of_other_conditions_are_set_aside_and_not_reused(tmp_path):
    path, results = tmp_path / "results.json", read_results(SAMPLE)
    results.runs[2] = replace(results.runs[2], error="failed")
    write_results(results, path)
    runs = plan_runs([2, 4], [1])
    kept = earlier.finished_runs(path, results, runs)
    assert [run.name for run in kept.values()] == [f"{ENGINE_RUNS[n]} w2" for n in (0, 2, 3)]
    for change in ({"fingerprint": "other"}, {"cores": 9}, {"training": replace(TRAINING, seed=1)}):
        assert earlier.finished_runs(path, replace(results, **change), runs) == {}
    assert earlier.set_aside(path, kept=4) is None
    (tmp_path / "report.html").write_text("earlier")
    assert earlier.set_aside(path, kept=3).read_bytes() == path.read_bytes()
    assert (tmp_path / "report.1.html").read_text() == "earlier"
    path.write_text('{"format": 3}')
    assert earlier.set_aside(path, kept=0).name == "results.2.json"


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ({"samples_per_second": "fast"}, "runs[1].samples_per_second"),
        ({"step_ms": math.nan}, "runs[1].step_ms"),
        ({"workers": [2]}, "runs[1].workers"),
        ({"backend": "mpi"}, "runs[1].backend"),
        ({"history": [{"epoch": 1, "loss": "low"}]}, "runs[1].history[0]"),
        ({"staleness": {"old": 1}}, "runs[1].staleness"),
        ({"samples_per_second": None}, None),
        ({"samples_per_second_range": [2, 1]}, None),
        ({"time_ms": {"other": 1}}, None),
    ],
)
def test_an_edited_run_is_measured_again(tmp_path, edit, reason):
    path, planned = tmp_path / "results.json", read_results(SAMPLE)
    document = json.loads(SAMPLE.read_text())
    document["runs"][1] |= edit
    path.write_text(json.dumps(document))
    kept = earlier.finished_runs(path, planned, plan_runs([2], [1]))
    assert len(kept) == (0 if reason else 3)
    obstacle = earlier.obstacle(path, planned)
    assert reason in obstacle if reason else obstacle is None
    assert earlier.set_aside(path, kept=1 + len(kept) if kept else 0)


def test_it_says_why_earlier_runs_are_not_kept():
    planned = replace(read_results(SAMPLE), threads_per_rank=7)
    assert earlier.obstacle(SAMPLE, planned) == "threads_per_rank was 1 and is now 7"


def test_a_hang_up_of_a_short_fresh_comparison_leaves_a_report(tmp_path, monkeypatch, capsys):
    def launch(workload, run, trace, original=BuiltInWorkload.launch):
        if run.backend != "local":
            assert callable(signal.getsignal(signal.SIGHUP))
            signal.raise_signal(signal.SIGHUP)
        return original(workload, run, trace)

    monkeypatch.setattr(BuiltInWorkload, "launch", launch)
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match="129"):
            compare_here(epochs=1, batch_size=500, out=tmp_path, fresh=True)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert "goes on if you leave out --fresh" in capsys.readouterr().err
    assert "Unfinished" in (tmp_path / "report.html").read_text()


def test_lists_make_one_run_for_each_setting_that_differs():
    runs = plan_runs([4, 1, 4], [1, 2], [Link(), Link(1e8)], parse_modes(["all"]))
    assert len({run.name for run in runs}) == len({run.setting for run in runs}) == len(runs) == 78
    assert {"hvdgluon-kvstore w4 s2 100Mbit", "hvdgluon-redis w1"} < {run.name for run in runs}
    assert not any(run.stock for run in plan_runs([2], [1], stock=False))
    delayed = plan_runs([2], [1], [Link(1e8, 0.002, loss=0.001), Link(1e8, 0.02)], ["async"])
    assert [run.name for run in delayed] == ["hvdgluon-async 2ms 0.1%", "hvdgluon-async 20ms"]
    assert parse_modes(["Server-side update", "compression", "FP16"]) == [
        "server-update",
        "fp16",
        "powersgd",
    ]


def test_a_few_long_epochs_are_also_evaluated_within():
    assert evaluated_steps(2, 100) == [33, 66, 100, 133, 166, 200]
    assert evaluated_steps(2, 22) == [22, 44]
    assert evaluated_steps(7, 1000) == list(range(1000, 7001, 1000))


@pytest.mark.system
def test_runs_that_do_not_fit_into_memory_together_run_in_heats(tmp_path):
    class Counting(BuiltInWorkload):
        jobs, most_alive = [], 0

        def launch(self, run, trace):
            self.jobs.append(super().launch(run, trace))
            alive = sum(job._launcher.is_alive() for job in self.jobs)
            self.most_alive = max(self.most_alive, alive)
            return self.jobs[-1]

    workload = Counting(TRAINING, plan_runs([2], [1], stock=False)[::2])
    results = run_comparison(workload, tmp_path, limits=Limits(0, memory=0.001))
    assert (workload.most_alive, results.unfinished) == (1, 0)
    assert [run.max_weight_error < 1e-5 for run in results.runs] == [True] * 3


@pytest.mark.system
def test_a_failed_run_is_a_row_and_the_next_one_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    code = tmp_path / "own_comparison.py"
    code.write_text(USER_CODE)
    training = replace(TRAINING, model=f"{code}:model", data=f"{code}:data")

    runs = [plan_runs([1], [1])[0], replace(plan_runs([2], [1])[0], name="next")]

    results = run_comparison(BuiltInWorkload(training, runs), tmp_path, limits=NO_EXTRA_TURNS)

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
        (["--workers", "0"], "--workers takes whole numbers from 1"),
        (["--servers", "1,,2"], "--servers takes whole numbers"),
        (["--modes", "sync,asink"], "There is no mode 'asink'"),
        (["--straggler", "0.5"], "how many times slower"),
        (["--workers", "3", "--batch-size", "2"], "Raise --batch-size"),
        (["--bandwidth", "fast"], "100Mbit"),
        (["--latency", "1ms,20"], "20ms for milliseconds"),
        (["--loss", "0.1"], "Write 0.1%, or 10"),
        (["--jitter", "1ms"], "Raise --latency"),
        (["--budget", "-1"], "--budget must be"),
        (["--memory", "0"], "--memory must be"),
        (["--steps", "5"], "--steps is for a script"),
        (["--epochs", "1", "--", "python", "train.py"], "--epochs is for built-in models"),
        (["--", "python", "absent.py"], "There is no script absent.py"),
        (["--", "bash", "train.sh"], "There is no Python script"),
        (["--steps", "0", "--", "python", "-c", "pass"], "--steps must be from 1"),
        (["-H", "a:2", "--modes", "redis"], "without a password"),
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
        run_comparison(BuiltInWorkload(TRAINING, []), tmp_path / "file", observer=pytest.fail)
    (tmp_path / "report.html").mkdir()
    with pytest.raises(UsageError, match="is not a file"):
        run_comparison(BuiltInWorkload(TRAINING, []), tmp_path, observer=pytest.fail)
    with pytest.raises(UsageError, match="Lower --batch-size"):
        run_comparison(
            BuiltInWorkload(replace(TRAINING, batch_size=5000), []), tmp_path, observer=pytest.fail
        )


@pytest.mark.system
def test_one_process_alone_gets_all_the_cores(comparison):
    results = comparison[1]
    threads = [run["threads"] for run in results["runs"]]
    assert threads == [results["cores"]] + [max(1, results["cores"] // 2)] * 5


def test_a_second_comparison_is_kept_out_of_a_folder_in_use(tmp_path):
    class Intruder(ProgressListener):
        def start(self, *_):
            second = compare("--epochs=1", "--out", str(tmp_path), cwd=tmp_path)
            assert (second.returncode, "Another comparison is writing" in second.stderr) == (
                2,
                True,
            )
            raise InterruptedError

    with pytest.raises(InterruptedError):
        run_comparison(BuiltInWorkload(TRAINING, []), tmp_path, observer=Intruder())
