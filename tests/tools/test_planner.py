import json
import math
import reprlib
import subprocess
import sys
from dataclasses import asdict, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from paths import SAMPLES
from typer.testing import CliRunner

from hvdgluon.cli.application import app
from hvdgluon.errors import UsageError
from hvdgluon.tools.measure.compare.results import Results, RunResult, write_results
from hvdgluon.tools.measure.compare.settings import Training
from hvdgluon.tools.planner.model import Engines, Problem, predict, scaling_stops_at, servers_needed
from hvdgluon.tools.planner.prices import Prices, judge_gpu_servers, rank_by_cost

EXAMPLE = ["--params", "250M", "--step-time", "1s", "--workers", "40", "--bandwidth", "1GB/s"]
# A gigabyte, a second of compute, a gigabyte a second, and engines without loss.
IDEAL = Problem(250_000_000, 1.0, 1e9, latency=0, engines=Engines(1, 1, 1))


def plan(*options):
    return CliRunner().invoke(app, ["plan", *map(str, options)], catch_exceptions=False).stdout


def planned(*options):
    return json.loads(plan(*options, "--json"))


def test_the_worked_example_needs_neither_mxnet_nor_matplotlib():
    command = [sys.executable, "-X", "importtime", "-m", "hvdgluon", "plan", *EXAMPLE, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    found = json.loads(done.stdout)
    assert found["servers_needed"] == 40
    assert (found["worker_bytes_per_second"], found["fabric_bytes_per_second"]) == (1e9, 80e9)
    assert [(p["architecture"], p["curve"][-1][0]) for p in found["predictions"]] == [
        ("allreduce", 1024),
        ("dedicated", 1024),
        ("colocated", 1024),
    ]
    assert "mxnet" not in done.stderr
    assert "matplotlib" not in done.stderr


@pytest.mark.parametrize(
    ("changes", "setting", "seconds", "bottleneck"),
    [
        ({}, ("allreduce", 1), 1, "compute"),
        ({}, ("allreduce", 4), 2.5, "worker link"),
        ({}, ("colocated", 4), 2.5, "worker link"),
        ({}, ("dedicated", 8, 2), 5, "server link"),
        ({"step_seconds": 0.5}, ("dedicated", 8, 8), 1.5, "worker link"),
        ({"step_seconds": 0.5}, ("dedicated", 8, 16), 1.5, "worker link"),
        ({"step_seconds": 9}, ("dedicated", 8, 8), 10, "compute"),
        ({"fabric": 2e9}, ("dedicated", 8, 8), 9, "fabric"),
        ({"fabric": 2e9}, ("allreduce", 8), 8, "fabric"),
        ({"latency": 1}, ("allreduce", 4), 8.5, "latency"),
        ({"update_rate": 25e6, "sum_rate": 1e9}, ("dedicated", 8, 2), 7, "server update"),
    ],
)
def test_steps_worked_by_hand(changes, setting, seconds, bottleneck):
    found = predict(replace(IDEAL, **changes), *setting)
    assert (found.step_seconds, found.bottleneck) == (pytest.approx(seconds), bottleneck)
    assert found.samples_per_second == pytest.approx(32 * setting[1] / seconds)


@given(st.integers(1, 10**10), st.integers(1, 5000), st.integers(1, 1000), st.integers(1, 1024))
def test_the_servers_needed_keep_up_and_one_fewer_does_not(weights, ms, megabytes, workers):
    needed = servers_needed(Problem(weights, ms / 1000, megabytes * 1e6), workers)
    one_link = megabytes * 1000 * ms
    assert (needed - 1) * one_link < 4 * weights * workers <= needed * one_link * (1 + 1e-11)


@given(st.integers(1, 10**10), st.integers(1, 300), st.integers(1, 300))
def test_one_more_server_never_slows_a_step(weights, workers, servers):
    problem = Problem(weights, 0.1, 1e9)
    fewer, more = (predict(problem, "dedicated", workers, n) for n in (servers, servers + 1))
    assert problem.step_seconds < more.step_seconds <= fewer.step_seconds


def test_scaling_stops_where_doubling_gains_less_than_a_quarter():
    # N workers take 1 + N / 9 seconds, so doubling gains a quarter at N = 13.5.
    assert scaling_stops_at(IDEAL, "dedicated", 9) == 14
    assert scaling_stops_at(IDEAL, "allreduce") is None
    assert scaling_stops_at(replace(IDEAL, fabric=20e9), "allreduce") < 30


def test_prices_rank_the_settings():
    cheap = rank_by_cost(IDEAL, 40, Prices(3, 0.3, 3))
    assert (cheap[0].architecture, cheap[0].servers, cheap[0].per_hour) == ("dedicated", 40, 132)
    assert cheap[0].per_million_samples == pytest.approx(132 / 3600 / 640 * 1e6)
    assert cheap == sorted(cheap, key=lambda cost: cost.per_million_samples)
    assert rank_by_cost(IDEAL, 40, Prices(3, 3, 3))[0].architecture == "allreduce"


def test_a_gpu_pays_only_if_the_update_is_slow_and_servers_are_dear():
    slow = replace(IDEAL, update_rate=1e6)
    assert not judge_gpu_servers(IDEAL, 40, Prices(3, 1, 0)).justified
    assert judge_gpu_servers(slow, 40, Prices(3, 1, 3)).justified
    assert not judge_gpu_servers(slow, 40, Prices(3, 0.01, 3)).justified
    assert "Give prices" in judge_gpu_servers(slow, 40, None).reason


def test_the_text_and_the_plot(tmp_path):
    text = plan(*EXAMPLE, "--worker-price", "$3/h", "--plot", tmp_path / "plan.png")
    for part in ("Servers needed: 40", "80 GB/s", "1,024", "a million samples", "servers? No."):
        assert part in text
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_the_text_at_the_edges():
    text = plan(*EXAMPLE, "--workers", 1, "--batch-size", "1M", "--step-time", "1ms")
    assert text.startswith("1 worker with 1,000,000 samples")
    assert "under" in text
    even = replace(IDEAL, sum_rate=500e6, update_rate=500e6)
    assert "take 100% of" in judge_gpu_servers(even, 1, None).reason


LANGUAGE_MODEL = """
from mxnet import gluon
class Model(gluon.Block):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = gluon.nn.Embedding(50, 8), gluon.rnn.LSTM(4)
        self.decode = gluon.nn.Dense(50, flatten=False)
    def begin_state(self, **options):
        return self.lstm.begin_state(**options)
    def forward(self, tokens, state):
        hidden, state = self.lstm(self.embed(tokens), state)
        return self.decode(hidden), state
def model():
    return Model()
"""


def test_a_detector_and_a_language_model_are_counted(tmp_path):
    cluster = ["--workers", "2", "--bandwidth", "1Gbit"]
    detector = planned("--model", "ssd_300_mobilenet0.25_voc", "--step-time", "1s", *cluster)
    assert detector["parameters"] == 3_254_078
    (tmp_path / "own_language_model.py").write_text(LANGUAGE_MODEL)
    own = planned("--model", f"{tmp_path}/own_language_model.py:model", "--shape", "5", *cluster)
    assert own["parameters"] == 50 * 8 + 16 * (8 + 4 + 2) + 50 * (4 + 1)
    (tmp_path / "bare.py").write_text(LANGUAGE_MODEL.replace("def begin_state", "def unused"))
    bare = planned("--model", f"{tmp_path}/bare.py:model", "--shape", "5", *cluster)
    assert bare["parameters"] == own["parameters"]


def test_a_model_is_counted_and_timed():
    found = planned("--model", "mlp", "--workers", "2", "--bandwidth", "1Gbit")
    assert found["parameters"] == 785 * 256 + 257 * 128 + 129 * 100 + 101 * 10
    assert found["inputs"]["step_seconds"] > 0


def test_results_calibrate_an_engine_whose_runs_were_held_back_by_a_link(tmp_path):
    def run(backend, servers, bits, step_ms):
        return RunResult(
            "", backend, False, 2, servers, bandwidth=bits, step_ms=step_ms, compute_ms=9
        )

    training = Training("mlp", "digits", 1, 64, 0.1, 0)
    runs = [run("horovod", 0, 8e6, 9.1 + 2000), run("kvstore", 1, 8e9, 500)]
    write_results(Results(training, 250_000, 2, 1, 10, runs=runs), tmp_path / "results.json")
    found = planned("--from", tmp_path, "--bandwidth", "2MB/s")
    assert found["inputs"]["engines"]["allreduce_efficiency"] == pytest.approx(0.5)
    assert found["predictions"][0]["step_seconds"] == pytest.approx(1.0091)
    assert "kvstore is not calibrated" in found["notes"][1]
    assert planned("--from", tmp_path, "--batch-size", 64)["inputs"]["step_seconds"] == 0.018


@pytest.mark.parametrize(
    "value", [None, "x", [], -1, 0, 1e-320, 1e308, 10**400, math.nan], ids=reprlib.repr
)
@pytest.mark.parametrize(
    "place",
    [
        "parameters",
        "cores",
        "training batch_size",
        *(f"runs 0 {key}" for key in ("workers", "servers", "bandwidth", "step_ms", "compute_ms")),
        "runs 0 time_ms",
        "runs 0 time_ms update",
    ],
)
def test_damaged_results_give_a_sane_plan_or_one_line(place, value, tmp_path):
    run = RunResult("", "kvstore", False, 2, 1, bandwidth=8e6, step_ms=3000, compute_ms=9)
    results = Results(Training("mlp", "digits", 1, 64, 0.1, 0), 250_000, 2, 1, 10, runs=[run])
    document = holder = {"format": 1, **asdict(results)}
    *parents, last = place.split()
    for key in parents:
        holder = holder[int(key) if key.isdigit() else key]
    holder[last] = value
    (tmp_path / "results.json").write_text(json.dumps(document))
    try:
        found = planned("--from", tmp_path)
    except UsageError as error:
        assert "\n" not in str(error)
    else:
        assert all(0 < option["efficiency"] <= 1 for option in found["predictions"])


def test_results_without_a_breakdown_give_the_references_step():
    found = planned("--from", SAMPLES / "results-1.json", "--bandwidth", "1Gbit")
    assert (found["parameters"], found["workers"], found["inputs"]["batch_size"]) == (63446, 2, 64)
    assert found["inputs"]["step_seconds"] == pytest.approx(0.001455, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "Give one of"),
        ([*EXAMPLE, "--model", "mlp"], "Give one of"),
        (["--model", "", *EXAMPLE[2:]], "Give one of"),
        (["--model", "mlp", "--batch-size", "1e12", *EXAMPLE[4:]], "^Cannot time .*--batch-size.$"),
        (EXAMPLE[:-2], "needs --bandwidth"),
        ([*EXAMPLE[:2], *EXAMPLE[4:]], "needs --step-time"),
        ([*EXAMPLE, "--bandwidth", "10gb"], "--bandwidth: .*10Gbit .* 10GB/s"),
        ([*EXAMPLE, "--step-time", "10"], "--step-time: .*10s .* 10ms"),
        ([*EXAMPLE, "--workers", "0"], "--workers: "),
        ([*EXAMPLE, "--server-price", "1"], "--worker-price"),
        ([*EXAMPLE, "--plot", "plan.doc"], "ends in"),
        ([*EXAMPLE, "--plot", "/proc/none/plan.png"], "Choose another --plot"),
        (["--from", "absent.json"], "Cannot read"),
        (["--from", "long" * 100], "Cannot read"),
    ],
)
def test_bad_input_names_its_cure(options, message):
    with pytest.raises(UsageError, match=message):
        plan(*options)
