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
from hvdgluon.tools.measure.compare.results import Results, RunResult
from hvdgluon.tools.measure.compare.settings import Script, Training
from hvdgluon.tools.planner import measured
from hvdgluon.tools.planner.model import Engines, Problem, predict, scaling_stops_at, servers_needed
from hvdgluon.tools.planner.plan import make_plan
from hvdgluon.tools.planner.prices import Prices, judge_gpu_servers, rank_by_cost
from hvdgluon.tools.planner.tables import Tables

EXAMPLE = ["--params", "250M", "--step-time", "1s", "--workers", "40", "--bandwidth", "1GB/s"]
# A gigabyte in one layer, a second of compute, a gigabyte a second, and engines without loss.
IDEAL = Problem(250_000_000, 1.0, 1e9, latency=0, engines=Engines(1, 1, 1), largest_layer=1)
CLUSTER = ["--workers", "2", "--bandwidth", "1Gbit"]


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
        ({"latency": 1}, ("allreduce", 4), 1 + 1.5 + 2 * 3 * 3, "latency"),  # it blocks
        ({"latency": 1, "step_seconds": 20}, ("allreduce", 4), 20 + 1.5 + 2 * 3 * 3, "latency"),
        ({"latency": 0.01, "step_seconds": 9}, ("dedicated", 8, 8), 10.03, "compute"),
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


@pytest.mark.parametrize(
    ("changes", "seconds", "bottleneck"),
    [
        ({}, 0.704, "worker link"),
        ({"data_seconds": 0.3}, 0.704, "worker link"),
        ({"data_seconds": 0.9}, 1.1, "data loading"),
        ({"largest_layer": 0.5}, 0.929, "worker link"),
        ({"link": 1e10}, 0.6 + 0.0629 / 8, "compute"),
        ({"link": 1e10, "data_seconds": 0.5}, 0.7, "compute"),
    ],
)
def test_overlapped_steps_worked_by_hand(changes, seconds, bottleneck):
    # Eight equal layers, 200 ms forward, 400 ms backward and 629 ms on the wire.
    paced = replace(IDEAL, parameters=157_250_000, step_seconds=0.6, largest_layer=1 / 8)
    found = predict(replace(paced, **changes), "allreduce", 2)
    assert (found.step_seconds, found.bottleneck) == (pytest.approx(seconds), bottleneck)


def test_forward_waits_for_all_weights_only_where_servers_update_them():
    options = [*EXAMPLE, "--data-time", "300ms", "--largest-layer", "25%", "--latency", "0"]
    ring, *others = planned(*options, "--update-on-kvstore")["predictions"]
    assert ring["step_seconds"] == pytest.approx(ring["exchange_seconds"] + 0.25)
    for found in others:
        assert found["step_seconds"] == pytest.approx(found["exchange_seconds"] + 0.5)


def test_slow_loading_needs_fewer_servers():
    found = planned(*EXAMPLE, "--step-time", "3s", "--data-time", "9s")
    assert (found["servers_needed"], found["worker_bytes_per_second"]) == (4, 1e8)
    assert found["predictions"][0]["efficiency"] == 1


@st.composite
def problems(draw):
    weights = draw(st.integers(64, 10**10))
    tables = st.builds(
        Tables, st.integers(64, weights), st.integers(1, 10**6), st.integers(1, 64), st.booleans()
    )
    return Problem(
        weights,
        step_seconds=draw(st.floats(1e-4, 10)),
        link=draw(st.floats(1e5, 1e11)),
        latency=draw(st.floats(0, 0.01)),
        data_seconds=draw(st.floats(0, 10)),
        largest_layer=draw(st.floats(0.001, 1)),
        update_on_servers=draw(st.booleans()),
        tables=draw(st.none() | tables),
    )


SETTINGS = st.tuples(
    st.sampled_from(["allreduce", "dedicated", "colocated"]),
    st.integers(1, 300),
    st.integers(1, 50),
)
ROUNDING = 1 + 1e-12


@given(problems(), SETTINGS)
def test_a_step_lies_between_its_longest_part_and_the_sum_of_its_parts(problem, setting):
    found = predict(problem, *setting)
    parts = problem.step_seconds + problem.data_seconds + found.exchange_seconds
    assert max(found.exchange_seconds, *found.seconds.values()) <= found.step_seconds
    assert found.step_seconds <= (parts + found.seconds["latency"]) * ROUNDING
    assert 0 < found.efficiency <= 1


@given(problems(), SETTINGS, st.floats(1, 100))
def test_more_of_any_work_never_shortens_a_step(problem, setting, factor):
    changes = {
        "step_seconds": problem.step_seconds * factor,
        "data_seconds": problem.data_seconds * factor,
        "latency": problem.latency * factor,
        "link": problem.link / factor,
        "parameters": int(problem.parameters * factor),
        "largest_layer": min(1, problem.largest_layer * factor),
        "update_on_servers": True,
    }
    if tables := problem.tables:
        changes["tables"] = replace(tables, touched_rows=tables.touched_rows * factor)
    before = predict(problem, *setting).step_seconds
    for name, value in changes.items():
        assert (
            before <= predict(replace(problem, **{name: value}), *setting).step_seconds * ROUNDING
        )


@pytest.mark.parametrize(
    ("rows", "sparse_weights", "setting", "link", "size", "latencies"),
    [
        (32, False, ("allreduce", 4), "worker link", 1.5 * (400 + 128 * (64 + 8)), 54),
        (32, True, ("allreduce", 4), "worker link", 1.5 * (400 + 128 * (64 + 8)), 54),
        (32, False, ("dedicated", 4, 2), "worker link", 400 + 128 * (64 + 8), 7),
        (32, True, ("dedicated", 4, 2), "worker link", 400 + 32 * (64 + 16), 7),
        (32, True, ("dedicated", 4, 2), "server link", 2 * (400 + 32 * (64 + 16)), 7),
        (32, True, ("colocated", 4), "worker link", 1.5 * (400 + 32 * (64 + 16)), 7),
        (500, False, ("dedicated", 4, 2), "worker link", 400 + 1000 * 64 + 2000 * 8, 7),
    ],
)
def test_sparse_traffic_worked_by_hand(rows, sparse_weights, setting, link, size, latencies):
    # 100 dense weights and a table of 1000 x 16. At a byte a second, times are sizes.
    tables = Tables(16_000, rows, 16, sparse_weights)
    found = predict(replace(IDEAL, parameters=16_100, tables=tables, link=1, latency=1), *setting)
    assert (found.seconds[link], found.seconds["latency"]) == (size, latencies)
    assert found.step_seconds == 1 + found.exchange_seconds + latencies


@pytest.mark.parametrize("kind", [[], ["--sparse-weights"]])
def test_a_plan_follows_the_touched_rows_and_not_the_table(kind):
    options = ["--step-time", "1ms", "--touched-rows", 32, "--worker-price", 1, *CLUSTER, *kind]
    small, large = (planned("--params", n, "--sparse-params", n, *options) for n in ("16M", "160M"))
    assert (small["predictions"], small["costs"]) == (large["predictions"], large["costs"])
    assert small["worker_bytes_per_second"] == 1000 * 32 * (80 if kind else 2 * 72)
    assert (large["model_bytes"], large["servers_needed"]) == (640e6, 1)


def test_the_text_tells_what_was_assumed():
    dense = " ".join(plan(*EXAMPLE, "--largest-layer", "0.4", "--data-time", "0.3s").split())
    assert "largest layer has 40% of them. A batch takes 300 ms to load." in dense
    sparse = plan(*EXAMPLE, "--sparse-params", "16M", "--row-width", 64, "--touched-rows", "1M")
    assert "in rows of 64. A worker touches 250,000 of" in " ".join(sparse.split())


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
    detector = planned("--model", "ssd_300_mobilenet0.25_voc", "--step-time", "1s", *CLUSTER)
    assert detector["parameters"] == 3_254_078
    (tmp_path / "own_language_model.py").write_text(LANGUAGE_MODEL)
    own = planned("--model", f"{tmp_path}/own_language_model.py:model", "--shape", "5", *CLUSTER)
    assert own["parameters"] == 50 * 8 + 16 * (8 + 4 + 2) + 50 * (4 + 1)
    (tmp_path / "bare.py").write_text(LANGUAGE_MODEL.replace("def begin_state", "def unused"))
    bare = planned("--model", f"{tmp_path}/bare.py:model", "--shape", "5", *CLUSTER)
    assert bare["parameters"] == own["parameters"]


def test_a_model_is_counted_and_timed():
    found = planned("--model", "mlp", "--workers", "2", "--bandwidth", "1Gbit")
    assert found["parameters"] == 785 * 256 + 257 * 128 + 129 * 100 + 101 * 10
    assert found["inputs"]["step_seconds"] > 0
    assert found["inputs"]["largest_layer"] == 784 * 256 / found["parameters"]
    assert found["inputs"]["tables"] is None


MODELS_WITH_TABLES = """
from mxnet import gluon
from mxnet.gluon import nn
def ending(net, table):
    net.add(table, nn.Dense(3))
    net.hybridize()
    return net
def dense_weights():
    return ending(nn.HybridSequential(), nn.Embedding(1000, 8, sparse_grad=True))
def sparse_weights():
    return ending(nn.Sequential(), gluon.contrib.nn.SparseEmbedding(1000, 8))
class Own(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.table = self.params.get("table", shape=(1000, 8), grad_stype="row_sparse")
    def hybrid_forward(self, F, x, table):
        return F.Embedding(x, table, 1000, 8, sparse_grad=True)
def own_lookup():
    return Own()
"""


@pytest.mark.filterwarnings("ignore:All children of this Sequential")
@pytest.mark.parametrize("kind", ["dense_weights", "sparse_weights"])
def test_a_named_models_tables_are_found(kind, tmp_path):
    (tmp_path / f"{kind}.py").write_text(MODELS_WITH_TABLES)
    found = planned("--model", f"{tmp_path}/{kind}.py:{kind}", "--shape", 5, *CLUSTER)
    assert found["parameters"] == 8000 + 41 * 3
    assert found["inputs"]["tables"] == asdict(Tables(8000, 32 * 5, 8, kind == "sparse_weights"))


def test_lookups_that_cannot_be_counted_are_asked_for(tmp_path):
    (tmp_path / "own_lookup.py").write_text(MODELS_WITH_TABLES)
    options = ["--model", f"{tmp_path}/own_lookup.py:own_lookup", "--step-time", "1ms", *CLUSTER]
    with pytest.raises(UsageError, match="needs --touched-rows"):
        plan(*options)
    assert planned(*options, "--touched-rows", 7)["inputs"]["tables"] == asdict(Tables(8000, 7, 8))


def write_format_1(results, path):
    path.write_text(json.dumps({"format": 1, **asdict(results)}))


def test_results_calibrate_an_engine_whose_runs_were_held_back_by_a_link(tmp_path):
    def run(backend, servers, bits, step_ms):
        return RunResult(
            "", backend, False, 2, servers, bandwidth=bits, step_ms=step_ms, compute_ms=9
        )

    training = Training("mlp", "digits", 1, 64, 0.1, 0)
    # The link idles in forward, in the last of eight layers' backward, and for the latency.
    runs = [run("horovod", 0, 8e6, 3 + 6 / 8 + 0.6 + 2000), run("kvstore", 1, 8e9, 500)]
    write_format_1(Results(training, 250_000, 2, 1, 10, runs=runs), tmp_path / "results.json")
    found = planned("--from", tmp_path, "--bandwidth", "2MB/s")
    assert found["inputs"]["engines"]["allreduce_efficiency"] == pytest.approx(0.5)
    assert found["predictions"][0]["step_seconds"] == pytest.approx(1.0003 + 0.009 / 8)
    assert "kvstore is not calibrated" in found["notes"][1]
    assert planned("--from", tmp_path, "--batch-size", 64)["inputs"]["step_seconds"] == 0.018


@pytest.mark.parametrize(
    ("step_ms", "compute_ms", "wait_ms"),
    [(100 + 80 + 20 + 2000.6, 240, 1860), (30 + 2000.3, 1930, 0), (30 + 2000.3, 0, 1930)],
    ids=["blocking", "link taken for compute", "compute hidden by the link"],
)
def test_a_script_calibrates_alike_whether_or_not_its_steps_blocked(
    step_ms, compute_ms, wait_ms, tmp_path
):
    alone = RunResult("", "local", True, samples_per_step=8, step_ms=340, time_ms={"data": 100})
    times = {
        "step_ms": step_ms,
        "compute_ms": compute_ms,
        "time_ms": {"data": 100, "wait": wait_ms},
    }
    run = RunResult("", "horovod", False, 2, bandwidth=8e6, samples_per_step=16, **times)
    results = Results(None, 250_000, 2, 1, 10, runs=[alone, run], script=Script(["train"]))
    write_format_1(results, tmp_path / "results.json")
    inputs = planned("--from", tmp_path, "--batch-size", 16)["inputs"]
    assert (inputs["step_seconds"], inputs["data_seconds"]) == pytest.approx((0.48, 0.2))
    assert inputs["engines"]["allreduce_efficiency"] == pytest.approx(0.5)
    assert planned("--from", tmp_path, "--data-time", 0)["inputs"]["data_seconds"] == 0


@pytest.mark.parametrize(
    ("time_ms", "step_ms", "efficiency"),
    [({}, 80 + 20 + 2000.6, 0.5), ({"data": 100}, 30 + 2000.3, 0.5), ({}, 900, 1)],
    ids=["blocking", "overlapping", "faster than its link"],
)
def test_a_built_in_run_is_read_according_to_its_loop(time_ms, step_ms, efficiency, tmp_path):
    times = {"step_ms": step_ms, "compute_ms": 240, "time_ms": time_ms}
    run = RunResult("", "horovod", False, 2, bandwidth=8e6, **times)
    results = Results(Training("mlp", "digits", 1, 64, 0.1, 0), 250_000, 2, 1, 10, runs=[run])
    write_format_1(results, tmp_path / "results.json")
    found = planned("--from", tmp_path)
    assert found["inputs"]["engines"]["allreduce_efficiency"] == pytest.approx(efficiency)
    assert found["predictions"][0]["step_seconds"] == pytest.approx(1 / efficiency + 0.0303)


def test_results_tell_the_tables_and_calibrate_on_the_rows(monkeypatch):
    # Two workers touch 64 rows each, of 64 + 8 bytes, and the link carries that in 100 ms.
    run = RunResult(
        "", "horovod", False, 2, bandwidth=80 * 128 * 72, step_ms=200 + 9 / 8 + 0.9, compute_ms=9
    )
    results = Results(Training("any", "any", 1, 64, 0.1, 0), 16_000_000, 2, 1, 10, runs=[run])
    results.sparse_bytes, results.touched_bytes = 64_000_000, 128
    monkeypatch.setattr(measured, "read_results", lambda path: results)
    inputs = planned("--from", "results.json", "--batch-size", 100)["inputs"]
    assert inputs["tables"] == asdict(Tables(16_000_000, 200, 16))
    assert inputs["engines"]["allreduce_efficiency"] == pytest.approx(0.5)
    assert planned("--from", "results.json", "--row-width", 32)["inputs"]["tables"] == asdict(
        Tables(16_000_000, 32, 32)
    )
    results.training = replace(results.training, model="recommender-1M-row-sparse")
    assert planned("--from", "results.json")["inputs"]["tables"]["sparse_weights"]
    results.touched_bytes = 0
    with pytest.raises(UsageError, match="needs --touched-rows"):
        plan("--from", "results.json")
    found = planned("--from", "results.json", "--touched-rows", 64)
    assert "Horovod is not calibrated" in found["notes"][0]
    results.sparse_bytes += 4
    with pytest.raises(UsageError, match=r"damaged: .*sparse_bytes"):
        plan("--from", "results.json")


@pytest.mark.parametrize(
    ("name", "compute_ms", "data_ms"), [("sweep", 0.822 + 0.167, 0), ("script", 1.577, 0.524)]
)
def test_released_results_give_their_times(name, compute_ms, data_ms):
    found = planned("--from", SAMPLES / f"results-1-{name}.json", "--bandwidth", "1Gbit")
    times = [1000 * found["inputs"][key] for key in ("step_seconds", "data_seconds")]
    assert times == pytest.approx([compute_ms, data_ms], rel=1e-3)
    assert all(0 < option["efficiency"] <= 1 for option in found["predictions"])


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
        "runs 0 time_ms data",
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
        ([*EXAMPLE, "--data-time", "300"], "--data-time: .*300s .* 300ms"),
        *(
            ([*EXAMPLE, "--largest-layer", share], "--largest-layer: .*40% or 0.4")
            for share in ("40", "0", "nan", "half", "")
        ),
        ([*EXAMPLE, "--touched-rows", "32"], "--sparse-params 16M"),
        ([*EXAMPLE, "--sparse-weights"], "--sparse-params 16M"),
        ([*EXAMPLE, "--sparse-params", "16M"], "needs --touched-rows"),
        ([*EXAMPLE, "--sparse-params", "1B"], "count them in --params"),
        ([*EXAMPLE, "--sparse-params", "8"], "smaller --row-width"),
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


def test_it_says_where_shared_cores_are_the_limit():
    problem = Problem(250_000, 0.005, 125e6, cores=2)
    assert "2 shared cores are the limit for allreduce" in make_plan(problem, 4).notes[-1]
    assert not predict(replace(problem, link=5e6), "allreduce", 4).cores_are_the_limit
    assert not predict(replace(problem, cores=None), "allreduce", 4).cores_are_the_limit
