import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
TRAIN = [sys.executable, str(ROOT / "experiments" / "train.py")]
# 23 batches an epoch, so that each epoch ends in a short accumulation window.
OPTIONS = ["--epochs", "4", "--batch-size", "64", "--accumulate", "2", "--optimizer", "sgd"]
LAUNCHERS = {
    "horovod": ["hvdgluon", "run", "-n", "2", "--backend", "horovod", "--"],
    "kvstore": [sys.executable, str(ROOT / "launch.py"), "-n", "3", "-s", "2", "--launcher=local"],
}


def run(command, **variables):
    env = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    done = subprocess.run(command, capture_output=True, timeout=200, env=env)
    return done.returncode, (done.stdout + done.stderr).decode()


def accuracy(output):
    (value,) = re.findall(r"held-out accuracy: ([\d.]+)", output)
    return float(value)


@pytest.fixture(scope="module")
def alone():
    status, output = run([*TRAIN, *OPTIONS])
    assert status == 0, output
    return output


def test_alone_it_learns_and_its_log_is_plain_lines(alone):
    assert accuracy(alone) > 0.9
    assert "\r" not in alone
    assert "92/92" in alone


@pytest.mark.parametrize("engine", LAUNCHERS)
def test_a_job_gets_the_same_accuracy_with_one_bar(alone, engine):
    status, output = run([*LAUNCHERS[engine], *TRAIN, *OPTIONS])
    assert status == 0, output
    assert accuracy(output) == pytest.approx(accuracy(alone), abs=0.003)  # one digit of 359
    assert len({line.split("epoch")[0] for line in output.splitlines() if "/92" in line}) == 1


def test_on_a_terminal_the_bar_redraws_one_line():
    status, output = run([*TRAIN, "--epochs", "1", "--model", "cnn"], HVDGLUON_TTY="1")
    assert status == 0, output
    (bar,) = [line for line in output.split("\n") if "/12" in line]
    assert bar.count("\r") > 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--data", "absent.npz"], "no file or folder"),
        (["--optimizer", "adamm"], "Unknown optimizer 'adamm'"),
        (["--batch-size", "0"], "--batch-size must be positive"),
    ],
)
def test_bad_input_gives_one_line(options, message):
    status, output = run([*TRAIN, *options])
    assert status != 0
    (line,) = output.splitlines()
    assert message in line
