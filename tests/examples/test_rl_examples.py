import importlib
import re
import subprocess
import sys

import numpy as np
import pytest
from paths import ROOT

pytestmark = pytest.mark.system

EXPERIMENTS = ROOT / "experiments"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(str(EXPERIMENTS))
    return importlib.import_module


@pytest.mark.parametrize(("script", "steps"), [("dqn.py", 400), ("a3c.py", 150)])
def test_two_workers_learn_to_balance_for_longer(script, steps):
    launcher = ["hvdgluon", "run", "-n", "2", "--backend", "kvstore", "--"]
    command = [*launcher, sys.executable, str(EXPERIMENTS / script), "--steps", str(steps)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) accepted", done.stdout)[1]) > steps / 2
    # An untrained net pushes one way, and the pole falls in about 10 steps.
    assert float(re.search(r"fresh episodes: ([\d.]+)", done.stdout)[1]) > 20


def test_the_replay_memory_keeps_the_newest_transitions_whole(example):
    memory = example("dqn").ReplayMemory(5)
    for first in range(0, 9, 3):
        numbers = np.arange(first, first + 3)
        memory.add(numbers, 10 * numbers)
    numbers, tens = (field.asnumpy() for field in memory.sample(200, np.random.default_rng(0)))
    assert set(numbers) == {4, 5, 6, 7, 8}
    assert (tens == 10 * numbers).all()


def test_one_high_loss_is_dropped_but_a_lasting_rise_is_not(example):
    rule = example("dqn").OutlierRule()
    assert not any(rule.rejects(1 + number % 2) for number in range(150))
    verdicts = [rule.rejects(50) for _ in range(20)]
    assert (verdicts[0], verdicts[-1]) == (True, False)


def test_returns_stop_at_a_fall_and_take_the_critics_value_at_a_cut(example):
    fell, timed_out = np.zeros((2, 3, 3), bool)
    fell[1, 1] = timed_out[1, 2] = True
    values = np.array([[4.0] * 3, [8.0] * 3, [16.0] * 3])
    returns = example("a3c").n_step_returns(np.ones((3, 3)), values, fell, timed_out, 0.5)
    assert returns.T.tolist() == [[3.75, 5.5, 9], [1.5, 1, 9], [3.5, 5, 9]]
