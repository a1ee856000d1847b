import os
import re
import runpy
import struct
import subprocess
import sys
import time

import pytest
from paths import ROOT
from redis_server import redis_server, served
from tensorboardX.proto.event_pb2 import Event

pytestmark = pytest.mark.system

TRAIN = [sys.executable, str(ROOT / "experiments" / "train.py")]
XOR = [sys.executable, str(ROOT / "experiments" / "xor.py")]
# 23 batches an epoch, so that each epoch ends in a short accumulation window.
OPTIONS = ["--epochs", "4", "--batch-size", "64", "--accumulate", "2", "--optimizer", "sgd"]
HOROVOD = ["hvdgluon", "run", "-n", "2", "--backend", "horovod", "--"]
KVSTORE = [sys.executable, str(ROOT / "launch.py"), "-n", "2", "-s", "1", "--launcher=local"]


def run(command, **variables):
    env = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    done = subprocess.run(command, capture_output=True, timeout=200, env=env)
    output = (done.stdout + done.stderr).decode()
    assert done.returncode == 0, output
    return output


@pytest.fixture
def run_here(monkeypatch, capsys):
    """A script that needs no job runs in this process, which has MXNet loaded already."""

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "experiments" / name), run_name="__main__")
        return capsys.readouterr()

    return run_script


def accuracy(output):
    (value,) = re.findall(r"held-out accuracy: ([\d.]+)", output)
    return float(value)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tmp_path_factory.mktemp("alone")


@pytest.fixture(scope="module")
def alone(checkpoint):
    return run([*TRAIN, *OPTIONS, "--checkpoint", str(checkpoint)])


def test_alone_it_learns_and_its_log_is_plain_lines(alone):
    assert accuracy(alone) > 0.9
    assert "\r" not in alone
    assert "92/92" in alone


def test_a_job_stopped_on_horovod_ends_on_the_kvstore_with_the_same_accuracy(alone, tmp_path):
    train = [*TRAIN, *OPTIONS, "--checkpoint", str(tmp_path)]
    command = [*HOROVOD, *train, "--save-every", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as job:
        try:
            deadline = time.monotonic() + 200
            while not any(tmp_path.iterdir()) and job.poll() is None:
                assert time.monotonic() < deadline
                time.sleep(0.01)
            job.terminate()
            first = job.communicate(timeout=60)[0].decode()
        finally:
            job.kill()
    stopped = re.search(r"stopped by SIGTERM after batch (\d+)", first)
    assert stopped, first

    output = run([*KVSTORE, *train])
    assert f"resumed after batch {stopped[1]}\n" in output
    assert accuracy(output) == pytest.approx(accuracy(alone), abs=0.003)  # one digit of 359
    assert "92/92" in output
    assert len({line.split("epoch")[0] for line in output.splitlines() if "/92" in line}) == 1


def test_asynchronous_workers_learn_and_rank_0_saves(tmp_path, run_here):
    saved, logs = tmp_path / "saved", tmp_path / "logs"
    options = ["--mode=async", "--epochs=4", f"--checkpoint={saved}", f"--tensorboard={logs}"]
    output = run([*KVSTORE, *TRAIN, *options])
    assert accuracy(output) > 0.85
    assert accuracy(run_here("predict.py", saved).out) == accuracy(output)
    assert logged(logs)["held_out/accuracy"] == {48: pytest.approx(accuracy(output), abs=1e-4)}


def test_elastic_and_redis_modes_learn(run_here):
    assert accuracy(run_here("train.py", "--mode=easgd", "--epochs=6").out) > 0.85
    with redis_server() as (url, _), served(url):
        first, late = (run_here("train.py", "--mode=async", "--store", url) for _ in range(2))
    assert accuracy(first.out) == accuracy(late.out) > 0.85  # the schedule was over


def test_a_refused_redis_checkpoint_does_not_show_its_url(run_here):
    with redis_server() as (url, _):
        run_here("train.py", "--epochs=1", "--checkpoint", url)
        with pytest.raises(SystemExit, match="--epochs was 1") as caught:
            run_here("train.py", "--epochs=2", "--checkpoint", url)
    assert url not in str(caught.value)


def logged(folder):
    """{tag: {step: value}}. A record is a length, a checksum, an event and another checksum."""
    (path,) = folder.iterdir()
    content, scalars = path.read_bytes(), {}
    while content:
        (length,) = struct.unpack_from("<Q", content)
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        for value in event.summary.value:
            scalars.setdefault(value.tag, {})[event.step] = value.simple_value
    return scalars


@pytest.mark.parametrize("mode", ["sync", "easgd"])
def test_tensorboard_gets_loss_accuracy_and_the_time_split(mode, tmp_path, run_here):
    output = run_here("train.py", "--epochs=2", "--mode", mode, "--tensorboard", tmp_path).out
    scalars = logged(tmp_path)
    assert scalars.pop("held_out/accuracy") == {24: pytest.approx(accuracy(output), abs=1e-4)}
    assert all(list(curve) == [10, 20, 24] for curve in scalars.values())
    assert scalars["train/loss"][24] < scalars["train/loss"][10]
    assert scalars["train/accuracy"][24] > scalars["train/accuracy"][10]
    parts = [scalars[f"step_ms/{part}"][20] for part in ("data", "update", "wait", "communicate")]
    assert min(parts[:2]) > 0
    assert sum(parts) < scalars["step_ms/total"][20]


def test_tensorboard_without_its_library_says_what_to_install(tmp_path, run_here, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(SystemExit, match="pip install tensorboardX"):
        run_here("train.py", "--tensorboard", tmp_path)


def test_predict_repeats_the_accuracy(alone, checkpoint, run_here):
    output = run_here("predict.py", checkpoint, "--show", 3).out
    assert accuracy(output) == accuracy(alone)
    assert output.count("predicted") == 3


def test_predict_runs_code_only_if_a_flag_names_it(tmp_path, run_here, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    source, calls = tmp_path / "own_linear.py", tmp_path / "calls"
    source.write_text(
        "import mxnet, pathlib\n"
        "def build(classes):\n"
        f"    pathlib.Path({str(calls)!r}).touch()\n"
        "    return mxnet.gluon.nn.Dense(classes)\n"
    )
    model, folder = f"{source}:build", tmp_path / "run"
    monkeypatch.setenv("HVDGLUON_TTY", "1")
    trained = run_here("train.py", "--epochs", 1, "--model", model, "--checkpoint", folder)
    (bar,) = [line for line in trained.err.split("\n") if "/12" in line]
    assert bar.count("\r") > 1  # on a terminal the bar redraws one line
    monkeypatch.delenv("HVDGLUON_TTY")

    calls.unlink()
    with pytest.raises(SystemExit, match="pass it as --model"):
        run_here("predict.py", folder)
    assert not calls.exists()
    assert accuracy(run_here("predict.py", folder, "--model", model).out) == accuracy(trained.out)


def test_another_schedule_cannot_resume(alone, checkpoint, run_here):
    with pytest.raises(SystemExit, match="--epochs was 4, not 5"):
        run_here("train.py", *OPTIONS, "--epochs", 5, "--checkpoint", checkpoint)


def test_xor_trains_on_a_server_and_answers_in_another_process(tmp_path, run_here):
    assert "server" in run([*KVSTORE, *XOR, "train", str(tmp_path)]).rpartition("steps by")[2]
    answers = run_here("xor.py", "predict", tmp_path).out.splitlines()
    assert answers == [f"{a} xor {b} = {a ^ b}" for a in (0, 1) for b in (0, 1)]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["train.py", "--data", "absent.npz"], "no file or folder"),
        (["train.py", "--optimizer", "adamm"], "Unknown optimizer 'adamm'"),
        (["train.py", "--batch-size", "0"], "--batch-size must be positive"),
        (["train.py", "--mode", "easgd", "--accumulate", "2"], "needs --mode sync"),
        (["train.py", "--mode", "async", "--sync-batch-norm"], "needs --mode sync"),
        (["train.py", "--tensorboard", __file__], "takes a folder"),
        (["predict.py", "absent"], "no checkpoint"),
    ],
)
def test_bad_input_gives_one_line(command, message, run_here):
    with pytest.raises(SystemExit) as exited:
        run_here(*command)
    (line,) = str(exited.value).splitlines()
    assert message in line
