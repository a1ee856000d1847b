import json
import subprocess
import sys

from paths import ROOT

FAULTS = [sys.executable, str(ROOT / "benchmarks" / "faults.py")]


def test_killed_jobs_end_with_the_uninterrupted_weights(tmp_path):
    report = tmp_path / "kills.json"
    command = [*FAULTS, "--kills", "2", "--seed", "1", "--json", str(report)]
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
