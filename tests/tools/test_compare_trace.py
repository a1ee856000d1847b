"""`hvdgluon compare --trace`."""

import subprocess

import pytest
from scripts import write
from traces import read_trace

pytestmark = pytest.mark.system


def compare(folder, *options):
    command = ["hvdgluon", "compare", "--trace=results/trace.json", "--budget=0", *options]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stderr, read_trace(folder / "results" / "trace.json")


def test_a_built_in_models_runs_take_turns_in_one_file(tmp_path):
    options = ["--epochs=1", "--modes=server-update,async"]
    _, trace = compare(tmp_path, *options)
    first, second = (trace[f"hvdgluon-{run}: server 0"] for run in ("server-update", "async"))
    assert first["pushes"][0]["ts"] < second["pushes"][0]["ts"] < first["pushes"][-1]["ts"]


def test_a_scripts_runs_are_traced_and_its_check_is_not(tmp_path):
    write(tmp_path, "hvdgluon", before="loader = hg.DataLoader(dataset, 8)", epochs=100)
    options = ["--steps=4", "--warm-up=1", "--modes=server-update", "python", "train.py"]
    _, trace = compare(tmp_path, *options)
    workers = ["reference: worker 0", *(f"hvdgluon-server-update: worker {n}" for n in (0, 1))]
    assert set(trace) == {*workers, "hvdgluon-server-update: server 0"}
    assert all(len(trace[name]["data"]) >= 5 for name in workers)
