import json
import subprocess
import sys

import pytest
from clusters import need_sshd
from paths import ROOT

pytestmark = pytest.mark.system

FAULTS = [sys.executable, str(ROOT / "benchmarks" / "faults.py")]


def test_killed_jobs_end_with_the_uninterrupted_weights(tmp_path):
    report = tmp_path / "kills.json"
    command = [*FAULTS, "--kills", "2", "--lost-hosts", "0", "--seed", "1", "--json", str(report)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    runs = json.loads(report.read_text())
    assert [run["setting"]["engine"] for run in runs] == ["horovod", "kvstore"]
    for run in runs:
        assert len(run["kills"]) == 2
        for kill in run["kills"]:
            assert kill["blamed"] == f"{kill['victim']} was killed by SIGKILL"
        first, second, third = run["resumed_at"]
        assert first == 0 < second <= third
        assert run["final_weights"] == run["expected_weights"]
        assert run["initial_weights"] not in run["final_weights"]


@pytest.mark.parametrize(("engine", "seed"), [("horovod", 1), ("kvstore", 2)])
def test_a_job_loses_a_host_gets_it_back_and_ends_at_the_undisturbed_weights(
    tmp_path, engine, seed
):
    """The benchmark checks that the sizes are 4, 2 and 4, and that the return loses no step."""
    need_sshd()
    report = tmp_path / "losses.json"
    options = ["--kills=0", "--lost-hosts=1", f"--engine={engine}", f"--seed={seed}"]
    done = subprocess.run([*FAULTS, *options, "--json", report], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    [run] = json.loads(report.read_text())
    assert [loss["was_first_host"] for loss in run["losses"]] == [engine == "horovod"]
    assert run["weight_error"] < 1e-6 < 1e-3 < run["moved"]
