"""`--trace`, on real jobs."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
from needs import need_lab
from traces import read_trace

from hvdgluon.launch import JobSpec, run_job
from hvdgluon.launch.trace import file as trace_file
from hvdgluon.launch.trace.timeline import Trace

pytestmark = pytest.mark.timeout(120)

HVDGLUON = [sys.executable, "-m", "hvdgluon"]
IMPORTS = "import os, signal, sys, time; from kvstore import trace\n"
ONE_SPAN = IMPORTS + "with trace.span('work', 'nap'): time.sleep(0.01)\n"

TRAIN = """
import mxnet as mx, numpy as np
import hvdgluon as hg
from kvstore import trace
job = hg.init()
net = mx.gluon.nn.Dense(2, in_units=3)
net.initialize()
trainer = hg.Trainer(net.collect_params(), "sgd")
for x in hg.DataLoader(np.ones((12, 3), "float32"), 2):
    with mx.autograd.record():
        loss = net(x)
    loss.backward()
    trainer.step(len(x))
with trace.span("test", "barrier"):
    job.barrier()
"""


def command(path, code, *flags):
    return [*HVDGLUON, "run", "--trace", path, *flags, "python", "-c", code]


def run(path, code, *flags, status=0):
    done = subprocess.run(command(path, code, *flags), capture_output=True, text=True, timeout=100)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


@pytest.mark.parametrize(
    ("flags", "servers"),
    [
        ([], 0),
        (["--backend=kvstore", "-s2"], 2),
        pytest.param(["--backend=kvstore", "--bandwidth=1Gbit"], 1, marks=pytest.mark.system),
    ],
    ids=["horovod", "kvstore", "lab"],
)
def test_all_ranks_and_servers_are_on_one_clock(path, flags, servers):
    if "--bandwidth=1Gbit" in flags:
        need_lab()
    done = run(path, TRAIN, "-n2", "--env=HVDGLUON_SHARED_MEMORY=0", *flags)
    assert f"spans to {path}" in done.stderr
    trace = read_trace(path)
    workers = [trace.pop(f"worker {rank}") for rank in range(2)]
    for worker in workers:
        assert [span["args"] for span in worker["data"]] == [
            {"epoch": 0, "batch": batch} for batch in range(3)
        ]
    barriers = [worker["test"][0] for worker in workers]
    assert max(b["ts"] for b in barriers) <= min(b["ts"] + b["dur"] for b in barriers)
    assert sorted(trace) == [f"server {rank}" for rank in range(servers)]
    for server in trace.values():
        assert "greet" in {span["name"] for span in server["commands"]}
        assert "key" in server["pushes"][0]["args"]


def test_overlapping_spans_get_rows_and_any_detail_is_json(path):
    code = """
import numpy as np
now = time.perf_counter()
for start, stop in [(4, 5), (0, 2), (1, 3), (1.5, 1.6), (2, 4)]:
    trace.add("exchange", "bucket", now + start, now + stop, size=np.int64(3), norm=np.nan, by=sys)
"""
    run(path, IMPORTS + code, "-n1")
    rows = read_trace(path)["worker 0"]
    assert {name: len(spans) for name, spans in rows.items()} == {
        "exchange": 3,
        "exchange (2)": 1,
        "exchange (3)": 1,
    }
    assert rows["exchange"][0]["args"] == {"size": 3, "norm": "NaN", "by": str(sys)}
    assert rows["exchange"][0]["dur"] == pytest.approx(2e6, abs=1)


@pytest.mark.parametrize("where", [[], ["-H", "localhost:1"]], ids=["here", "agent"])
def test_killed_workers_and_their_restarts_lose_no_span(path, where):
    code = ONE_SPAN + "os.kill(os.getpid(), signal.SIGKILL)"
    run(path, code, "-n1", "--max-restarts=1", *where, status=1)
    trace = read_trace(path)
    assert list(trace) == ["worker 0", "worker 0 (restart 1)"]
    assert all(len(process["work"]) == 1 for process in trace.values())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_stopped_launcher_leaves_a_trace(path, number):
    words = command(path, ONE_SPAN + "time.sleep(100)", "-n1")
    with subprocess.Popen(words, stderr=subprocess.DEVNULL) as launcher:
        try:
            deadline = time.monotonic() + 30
            while not (path.exists() and "nap" in path.read_text()):
                assert time.monotonic() < deadline
                time.sleep(0.05)
            launcher.send_signal(number)
            launcher.wait(30)
        finally:
            launcher.kill()
    if number == signal.SIGKILL:
        path.write_text(path.read_text() + "]")  # which the format makes optional
    assert len(read_trace(path)["worker 0"]["work"]) == 1


def test_another_hosts_clock_is_brought_to_ours(path, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, time\n"
        "if sys.orig_argv[1] == '-c':  # the agent and the worker, but not the launcher\n"
        "    time.perf_counter = lambda real=time.perf_counter: real() + 5000\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    began = time.perf_counter()
    done = run(path, ONE_SPAN + "print(time.perf_counter())", "-n1", "-H", "localhost:1")
    assert float(done.stdout.split()[-1]) > began + 5000
    (span,) = read_trace(path)["worker 0"]["work"]
    assert 0 < span["ts"] / 1e6 < time.perf_counter() - began


def test_a_wrapper_that_closes_descriptors_and_takes_the_output_is_traced(path):
    wrapper = f"import subprocess; subprocess.run(['python', '-c', {ONE_SPAN!r}], stdout=-1)"
    run(path, wrapper, "-n1")
    assert len(read_trace(path)["worker 0"]["work"]) == 1


def test_the_file_and_the_spools_stay_within_the_limit(path, monkeypatch):
    monkeypatch.setattr(trace_file, "LIMIT_BYTES", 40_000)
    code = """
for n in range(20_000):
    trace.add("work", "piece", n, n + 1, n=n)
assert os.path.getsize(os.environ["HVDGLUON_TRACE"]) < 11_000
"""
    said, spec = [], JobSpec(["python", "-c", IMPORTS + code], 2)
    with trace_file.open_trace(path, said.append) as file:
        for name, jobs_left in (("first", 2), ("second", 1)):
            run_job(spec, timeout=50, trace=Trace(file, name, jobs_left))
    assert 35_000 < path.stat().st_size <= 40_000
    assert "lacks the later spans of 4 of the processes" in said[0]
    trace = read_trace(path)
    assert sorted(trace) == [f"{job}: worker {n}" for job in ("first", "second") for n in (0, 1)]
    for process in trace.values():
        numbers = [span["args"]["n"] for span in process["work"]]
        assert len(numbers) > 50 and numbers == list(range(len(numbers)))
    assert sum(e["name"] == "trace limit reached" for e in json.loads(path.read_text())) == 4


@pytest.mark.parametrize("name", ["missing/trace.json", "."])
def test_an_unwritable_file_is_refused_before_the_job(tmp_path, name):
    done = run(tmp_path / name, "print('started')", "-n1", status=2)
    assert "Cannot write the trace" in done.stderr
    assert done.stdout == ""


def test_a_failure_before_any_span_keeps_the_earlier_trace(path):
    run(path, "", "-n1", "--timeout=-1", status=2)
    assert not path.exists()
    path.write_text("an earlier trace")
    assert "trace" not in run(path, "exit(3)", "-n1", status=1).stderr
    assert path.read_text() == "an earlier trace"
    assert "is empty" in run(path, "", "-n1").stderr
    assert read_trace(path) == {}


def test_a_full_disk_does_not_end_the_job():
    assert "incomplete: No space left" in run("/dev/full", ONE_SPAN, "-n1").stderr


def test_a_job_inside_a_traced_one_records_nothing(monkeypatch):
    monkeypatch.setenv("HVDGLUON_TRACE", "/dev/null")
    lines, spec = [], JobSpec(["python", "-c", IMPORTS + "print(trace.ENABLED)"], 1)
    run_job(spec, output=lines.append, timeout=50)
    assert lines == ["[worker 0] False"]
