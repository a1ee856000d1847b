"""A script for one process gives the same results under `--drop-in`, with its work divided."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("single-process")]

PROGRAMS = Path(__file__).with_name("programs.py")
KINDS = {name: kind for kind, name in re.findall(r"@(\w+)\ndef (\w+)", PROGRAMS.read_text())}
JOBS = {
    "horovod": ["-n", "2"],
    "horovod-apart": ["-n", "2", "--env", "HVDGLUON_SHARED_MEMORY=0"],
    "kvstore-apart": ["-n", "3", "--backend", "kvstore", "--env", "HVDGLUON_SHARED_MEMORY=0"],
}
HEAD = """
import os, random, sys, time
import mxnet as mx, numpy as np
from mxnet import autograd, gluon, nd

def train(net, batches):
    trainer = gluon.Trainer(net.collect_params(), "sgd")
    for x in batches:
        with autograd.record():
            loss = net(x)
        loss.backward()
        trainer.step(len(x))
    return loss

net = gluon.nn.Dense(1)
net.initialize()
"""


def run(folder, options, *script):
    launcher = ["hvdgluon", "run", *options, "--drop-in", "--"] if options else []
    words = [*launcher, sys.executable, *script]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=200)


def run_text(folder, text, options=("-n", "2")):
    (folder / "train.py").write_text(HEAD + text)
    return run(folder, options, "train.py")


def results_of(folder, options):
    done = run(folder, options, PROGRAMS)
    assert done.returncode == 0, done.stderr
    lines = re.findall(r"RESULT (.*)", done.stdout)
    assert len(lines) == len(KINDS) + 1
    return {name: rest for name, *rest in map(json.loads, lines)}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return results_of(tmp_path_factory.mktemp("alone"), None)


@pytest.fixture(scope="module", params=JOBS)
def together(request, tmp_path_factory):
    options = JOBS[request.param]
    return int(options[1]), results_of(tmp_path_factory.mktemp("together"), options)


@pytest.mark.parametrize("name", KINDS)
def test_a_program_gives_one_processes_results(name, alone, together):
    ranks, results = together
    rows, values = results[name]
    np.testing.assert_allclose(values, alone[name][1], rtol=1e-3, atol=2e-5)
    assert rows == (12 / ranks if KINDS[name] == "split" else 12)
    assert results["files"] == alone["files"]


def test_gradients_of_gradients_keep_the_calls_whole(tmp_path):
    text = """
mx.random.seed(1)
net.initialize(force_reinit=True)
for _ in range(4):
    x = nd.random.normal(shape=(4, 3))
    x.attach_grad()
    with autograd.record():
        first = net(x)
        (slope,) = autograd.grad(net(x).sin(), [x], create_graph=True)
        loss = (slope ** 2).sum() + first.sum()
    loss.backward()
print("RESULT", net.weight.grad().asnumpy())
"""
    done = run_text(tmp_path, text)
    assert run_text(tmp_path, text, None).stdout in done.stdout
    assert "no net. Whole on each: dense0 in training, as the script takes gradients" in done.stderr


def test_only_dropout_and_augmentation_are_a_ranks_own(tmp_path):
    """Nothing is seeded, and the ranks would part if their generators did."""
    done = run_text(
        tmp_path,
        """
def noise():
    own = np.random.default_rng().random() + random.Random().random()
    return [np.random.rand(), random.random(), nd.random.uniform().asscalar(), own]

net = gluon.nn.Sequential()
net.add(gluon.nn.Dense(64), gluon.nn.Dropout(0.5))
net.initialize()
masks = train(net, (nd.array([noise() for _ in range(4)]) for _ in range(5))).asnumpy() == 0
assert len(np.unique(masks, axis=0)) == 4
for workers in (0, 1):
    data = gluon.data.SimpleDataset([0] * 16).transform(lambda _: np.float32(noise()[:3]))
    loader = gluon.data.DataLoader(data, 4, shuffle=True, num_workers=workers)
    batches = [*loader, *loader]
    assert len(np.unique(nd.concat(*batches, dim=0).asnumpy())) == 2 * 16 * 3
    train(net, [nd.array([noise() for _ in range(4)])] * 2)
""",
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Split over 2 workers: sequential0 in training.") == 1


def test_after_the_first_batch_each_sample_is_loaded_on_one_rank(tmp_path):
    done = run_text(
        tmp_path,
        """
loaded = []
data = gluon.data.SimpleDataset(range(16)).transform(lambda i: loaded.append(i) or np.float32([i]))
train(net, gluon.data.DataLoader(data, 8))
print(loaded)
""",
    )
    assert done.stdout == "[worker 0] [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]\n"


@pytest.mark.parametrize(
    "line",
    [
        "train(net, (nd.random.normal(os.getpid(), shape=(4, 2)) for _ in range(5)))",
        "train(net, (nd.random.normal(shape=(4, 2)) for _ in range(5 + rank))); net(x); net(x)",
    ],
)
def test_ranks_that_part_get_the_line(line, tmp_path):
    start = 'x, rank = nd.random.normal(shape=(4, 2)), int(os.environ["HVDGLUON_RANK"])\n'
    done = run_text(tmp_path, start + line)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert re.search(r"train.py:\d+: The ranks .* clock", done.stderr)


@pytest.mark.parametrize("backend", ["horovod", "kvstore"])
def test_files_and_output_appear_once(backend, tmp_path):
    """The first rank is ahead, and the others must not see what it has written."""
    (tmp_path / "old").mkdir()
    (tmp_path / "log").write_text("earlier\n")
    done = run_text(
        tmp_path,
        """
for number in range(2):
    time.sleep(0.3 * int(os.environ["HVDGLUON_RANK"]))
    os.mkdir(f"run-{number}")
    os.rename("new" if number else "old", "newer" if number else "new")
    os.system("echo more >> log")
    assert open("log").read() == "earlier\\n" + "more\\n" * (number + 1)
    train(net, [nd.random.normal(shape=(4, 2))] * 4)
    net.save_parameters(f"run-{number}/best.params")
    net.load_parameters(f"run-{number}/best.params")
    print("saved")
""",
        ("-n", "3", "--backend", backend),
    )
    assert (done.returncode, done.stdout) == (0, "[worker 0] saved\n" * 2), done.stderr
    assert (tmp_path / "log").read_text() == "earlier\nmore\nmore\n"
    names = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")}
    runs = {f"run-{number}{file}" for number in range(2) for file in ("", "/best.params")}
    assert names == {"log", "newer", "train.py", *runs}


@pytest.mark.parametrize(("who", "worker"), [("True", 0), ("os.getenv('HVDGLUON_RANK') == '1'", 1)])
def test_a_failure_shows_once(who, worker, tmp_path):
    done = run_text(tmp_path, f"open('log', 'w')\nif {who}:\n    raise KeyError('planted')")
    assert done.returncode == 1
    assert set(re.findall(r"\[worker (\d)\] KeyError: 'planted'", done.stderr)) == {str(worker)}


@pytest.mark.parametrize(
    "engine",
    [
        "import horovod.mxnet as hvd; hvd.init(); rank = hvd.rank()",
        "rank = mx.kv.create('dist_sync').rank",
        "import hvdgluon as hg; rank = hg.init().rank",
    ],
)
def test_a_script_that_starts_an_engine_late_runs_in_the_open(engine, tmp_path):
    text = f"print('early')\nlog = open('log', 'a')\nnet(nd.ones((2, 2)))\n{engine}\n"
    done = run_text(tmp_path, text + "log.write(str(rank))\nlog.close()")
    assert (done.returncode, done.stdout.count("early"), done.stderr) == (0, 2, "")
    assert sorted((tmp_path / "log").read_text()) == ["0", "1"]
