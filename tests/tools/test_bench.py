import json
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from typer.testing import CliRunner

from hvdgluon.cli.application import app
from hvdgluon.errors import UsageError
from hvdgluon.launch.channel import SOCKET_VARIABLE
from hvdgluon.tools.measure.bench.contenders import choose_trainers, start
from hvdgluon.tools.measure.bench.memory import measure_memory
from hvdgluon.tools.measure.bench.settings import SWEEP_SIZES, Settings, parse_sizes
from hvdgluon.tools.measure.bench.training import summarize
from hvdgluon.tools.measure.bench.turns import Arena, Spread, Timing, Turn, take_turn
from hvdgluon.tools.measure.bench.worker import _draw_inputs

SETTINGS = Settings(workers=2, rounds=2, steps=3, seconds=1, warm_up=1, timeout=100)
MIB = 1 << 20

# An external contender that starts quickly. Each step leaks a MiB, and each turn is logged.
LEAKING = """
import json, os, socket, sys, time
connection, kept = socket.socket(socket.AF_UNIX), []
connection.connect(os.environ["HVDGLUON_BENCH_SOCKET"])
for order in map(json.loads, connection.makefile()):
    if order.get("model") == "unknown":
        sys.exit("[bold]no such model[/bold]")
    seconds = []
    for _ in range(order.get("steps", 0)):
        began = time.perf_counter()
        kept.append(os.urandom(1 << 20))
        seconds.append(time.perf_counter() - began)
    if seconds and os.environ["HVDGLUON_RANK"] == "0":
        with open(sys.argv[1], "a") as log:
            print(order["contender"]["name"], file=log)
    connection.sendall(json.dumps({"seconds": seconds}).encode() + b"\\n")
"""


def leaking(name, folder):
    return f"{name}={shlex.join([sys.executable, '-c', LEAKING, str(folder / 'turns')])}"


def externals(*texts):
    return choose_trainers(["floor"], [1], texts)[1:]


def bench(folder, *options):
    command = ["hvdgluon", "bench", "--rounds", "2", "--steps", "3", "--json", "out.json", *options]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout, json.loads((folder / "out.json").read_text())


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.system
def test_trainers_are_timed_on_each_model_and_a_failure_is_a_row(tmp_path):
    broken = shlex.join([sys.executable, "-c", "raise SystemExit('[bold]broken[/bold]')"])
    printed, results = bench(
        tmp_path,
        *("--model", "mlp,deep", "--contenders", "stock-horovod-grouped,hvdgluon"),
        *("--external", f"other={broken}"),
    )
    assert [case["model"] for case in results["cases"]] == ["mlp", "deep"]
    for case in results["cases"]:
        stock, ours, other = case["rows"]
        assert case["fastest_stock"] == stock["name"]
        assert [turn["steps"] for turn in stock["rounds"] + ours["rounds"]] == [3] * 4
        pairs = zip(stock["rounds"], ours["rounds"], strict=True)
        ratios = [theirs["median_ms"] / own["median_ms"] for theirs, own in pairs]
        assert ours["speed_up"]["fastest-stock"]["median"] == pytest.approx(sum(ratios) / 2)
        assert stock["path"] is None and "shared" in ours["path"]
        assert other["step_ms"] is None and "[bold]broken[/bold]" in other["error"]
    assert "other failed" in printed and "[bold]broken[/bold]" in printed


@pytest.mark.system
def test_the_stock_trainers_bytes_follow_the_rows_or_the_table(tmp_path):
    printed, results = bench(
        tmp_path,
        *("--model", "recommender-20K", "--contenders", "stock-kvstore,stock-horovod"),
        *("--wait", "loss", "--load-ms", "2", "--warm-up", "1"),
    )
    by_rows, whole = results["cases"][0]["rows"]
    assert (by_rows["model"], whole["model"]) == (
        "recommender-20K-row-sparse",
        "recommender-20K-dense",
    )
    for direction in ("bytes_sent", "bytes_received"):
        assert [32 * 64 < size < 6000 for size in by_rows[direction]] == [True, True]
        assert whole[direction] == pytest.approx([20_000 * 64] * 2, rel=0.05)
        assert f"{max(by_rows[direction]):,.0f}" in printed
    assert whole["step_ms"]["low"] == min(turn["mean_ms"] for turn in whole["rounds"])
    assert "so it got recommender-20K-dense" in printed


def test_a_batch_touches_as_many_rows_as_it_has_samples():
    order = {"model": "recommender-40", "batch_size": 32, "shape": [2]}
    ids = _draw_inputs(order, np.random.default_rng(0))
    assert [len(set(column)) for column in ids.T] == [32, 32]
    assert ids.max() < 40


def test_a_turn_leaves_out_the_lead_in_s_time_but_spreads_its_bytes_over_all_steps():
    answers = [
        {"seconds": [9, 1, 1, 4], "rank": 1, "bytes_sent": 80},
        {"seconds": [9, 1, 1, 1], "rank": 0, "bytes_sent": 40},
    ]
    turn, _ = take_turn(SimpleNamespace(ask=lambda _: answers), SETTINGS, 3, lead_in=1)
    assert turn == Turn(3, median_ms=1000, mean_ms=2000, bytes_sent=[10, 20])
    assert (Timing([turn]).figures, Timing([turn], overlaps=True).figures) == ([1000], [2000])


def test_an_external_contender_that_skips_the_loading_fails(tmp_path):
    settings = replace(SETTINGS, load_ms=1)
    with closing(Arena(externals(leaking("a", tmp_path)), settings)) as arena:
        assert 'repeat "load_ms"' in arena.time({"do": "train"})["a"].error


@pytest.mark.system
def test_the_sweep_gives_latency_and_bandwidths_on_both_engines(tmp_path):
    printed, results = bench(tmp_path, "--sweep", "--sizes", "1KB,1MB")
    expected = [(name, size) for size in (1024, MIB) for name in ("horovod", "kvstore")]
    assert [(point["name"], point["bytes"]) for point in results["sweep"]] == expected
    for point in results["sweep"]:
        rate = point["bytes"] / (point["latency_ms"]["median"] / 1000)
        assert point["algorithm_bytes_per_second"] == pytest.approx(rate)
        assert point["bus_bytes_per_second"] == pytest.approx(rate)  # for two workers
    assert "1,048,576" in printed


def test_turns_alternate_and_failed_jobs_start_again_for_the_next_model(tmp_path):
    contenders = externals(leaking("a", tmp_path), leaking("b", tmp_path))
    with closing(Arena(contenders, SETTINGS)) as arena:
        failed = arena.time({"do": "train", "model": "unknown"})
        timed = arena.time({"do": "train"})
    assert all("no such model" in timing.error for timing in failed.values())
    assert [len(timing.rounds) for timing in timed.values()] == [2, 2]
    assert (tmp_path / "turns").read_text().split() == [*"ab", *"ab", *"ba"]  # warm-up first


def test_a_job_is_frozen_between_turns_and_ends_from_there(tmp_path):
    with closing(start(*externals(leaking("a", tmp_path)), SETTINGS)) as job:
        job.ask({"do": "train"})
        ranks = job.channel.processes()
        assert len(ranks) == 2
        wait_until(lambda: all(rank.status() == psutil.STATUS_STOPPED for rank in ranks))
        assert [len(answer["seconds"]) for answer in job.ask({"do": "run", "steps": 2})] == [2, 2]
    assert not any(rank.is_running() for rank in ranks)


def test_frozen_jobs_do_not_outlive_a_killed_benchmark(tmp_path):
    script = (
        "import sys; from hvdgluon.tools.measure.bench import contenders, settings\n"
        "chosen = contenders.choose_trainers([], [1], sys.argv[1:])[-1]\n"
        "job = contenders.start(chosen, settings.Settings(2, 1, 1, 1, 1, 100))\n"
        "job.ask({'do': 'train'}); ranks = job.channel.processes()\n"
        "print(*(rank.pid for rank in ranks), flush=True); input()"
    )
    command = [sys.executable, "-c", script, leaking("a", tmp_path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as benchmark:
        ranks = [psutil.Process(int(pid)) for pid in benchmark.stdout.readline().split()]
        benchmark_folder = Path(ranks[0].environ()[SOCKET_VARIABLE]).parent.resolve()
        benchmark.kill()
    shutil.rmtree(benchmark_folder, ignore_errors=True)
    assert len(ranks) == 2
    wait_until(lambda: not any(rank.is_running() for rank in ranks))


def test_memory_is_summed_over_ranks_and_shows_a_leak(tmp_path):
    memory = measure_memory(*externals(leaking("a", tmp_path)), {"do": "train"}, SETTINGS, 20)
    assert memory.workers.end - memory.workers.start == pytest.approx(2 * 20 * MIB, rel=0.1)
    assert memory.workers.peak >= memory.workers.end
    assert memory.servers is None


def test_ratios_are_paired_by_round_against_the_fastest_stock_trainer():
    contenders = choose_trainers(["floor", "stock-horovod", "stock-kvstore", "hvdgluon"], [1], [])
    milliseconds = [(1, 1, 1), (9, 30, 30), (4, 6, 20), (1, 3, 2)]
    timings = {
        contender.name: Timing([Turn(3, ms, ms) for ms in rounds])
        for contender, rounds in zip(contenders, milliseconds, strict=True)
    }
    workload = {"model": "mlp", "optimizer": "sgd", "shape": [784], "batch_size": 32}
    case = summarize(workload, contenders, timings, ["fastest-stock", "floor"])
    assert case.fastest_stock == "stock-kvstore"
    assert case.rows[-1].speed_up == {
        "fastest-stock": Spread(4, 2, 10),
        "floor": Spread(1 / 2, 1 / 3, 1),
    }


def test_lists_of_servers_and_sizes():
    chosen = choose_trainers(["stock-horovod", "stock-kvstore"], [1, 2], [])
    assert [(contender.name, contender.servers) for contender in chosen] == [
        ("stock-horovod", 0),
        ("stock-kvstore:1", 1),
        ("stock-kvstore:2", 2),
    ]
    assert parse_sizes(SWEEP_SIZES) == [1024 * 4**power for power in range(9)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--contenders stock", "Choose from: floor, stock-horovod"),
        ("--optimizer lamb", "sgd or adam"),
        ("--model absent:net", "no module 'absent'"),
        ("--model mlp,,deep", "empty item"),
        ("--servers 1,0", "whole numbers from 1"),
        ("--rounds 0", "Without --memory"),
        ("--seconds nan", "positive number"),
        ("--load-ms -1", "milliseconds from 0"),
        ("--wait never", "all or loss"),
        ("--model paced-0", "a depth from 2"),
        ("--sweep --wait loss", "trains nothing"),
        ("--baseline ddp", "not in this run"),
        ("--external python", "NAME=COMMAND"),
        ("--external floor=python", "Two contenders"),
        ("--external ddp=/absent/python", "no executable"),
        ("--json /absent/out.json", "another --json"),
        ("--bandwidth fast", "100Mbit"),
        ("--latency 20", "20ms for milliseconds"),
        ("--sizes 1KB", "Add --sweep"),
        ("--sweep --sizes 3B", "multiples of 4"),
        ("--sweep --memory 5", "trains nothing"),
    ],
)
def test_bad_input_names_its_cure(options, message):
    with pytest.raises(UsageError, match=message):
        CliRunner().invoke(app, ["bench", *options.split()], catch_exceptions=False)
