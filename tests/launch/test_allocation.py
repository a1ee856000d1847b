"""`hvdgluon run` and `compare` inside an allocation of a real Slurm."""

import json
import sys

import pytest
import scripts
from clusters import RUN, TRAIN, assert_promise_on_two_hosts, block_in_manual
from paths import ROOT

import hvdgluon as hg
from hvdgluon.cli.hosts import cluster_of

ALLOCATE = ["salloc", "--quiet", "--nodes=2", "--ntasks=4", "--ntasks-per-node=2"]


def on_slurm(test):
    return pytest.mark.system(pytest.mark.xdist_group("slurm")(test))


@pytest.mark.parametrize(
    ("tasks", "workers", "expected"),
    [("2(x2),1", 5, [2, 2, 1]), ("1,3(x2)", 7, [1, 3, 3]), ("1(x3)", 7, [3, 2, 2])],
)
def test_workers_follow_slurms_tasks_only_if_they_are_as_many(
    monkeypatch, tasks, workers, expected
):
    allocation = {"JOB_ID": "1", "JOB_NODELIST": "a[1-2],b", "NTASKS": "3", "TASKS_PER_NODE": tasks}
    with monkeypatch.context() as patch:
        for name, value in allocation.items():
            patch.setenv(f"SLURM_{name}", value)
        cluster = cluster_of(*[None] * 6)
        assert cluster_of("local", *[None] * 5) is cluster_of(*[None] * 6, in_lab=True) is None
    names = [host.name for host in cluster.host_of_each_worker(workers)]
    assert [names.count(name) for name in ("a1", "a2", "b")] == expected


@on_slurm
@pytest.mark.parametrize(
    ("backend", "are_apart"), [("horovod", True), ("kvstore", True), ("horovod", False)]
)
def test_a_job_in_an_allocation_keeps_the_promise(
    slurm, slurm_on_one_host, tmp_path, backend, are_apart
):
    slurm = slurm if are_apart else slurm_on_one_host
    slurm.output(*ALLOCATE, *RUN, "--backend", backend, "python", "-c", TRAIN, tmp_path)
    assert_promise_on_two_hosts(tmp_path, slurm.namespaces["n1"], slurm.namespaces["n2"])


@on_slurm
def test_a_heterogeneous_job_gets_all_its_groups(slurm, tmp_path):
    show = "echo $HOROVOD_RANK $HOROVOD_SIZE $SLURMD_NODENAME"
    (tmp_path / "job.sh").write_text(
        "#!/bin/sh\n#SBATCH -N1 -n1 -w n1 -o out\n#SBATCH hetjob\n#SBATCH -N1 -n2 -w n2\n"
        f"hvdgluon run -- sh -c '{show}'\n"
    )
    slurm.submit("job.sh", cwd=tmp_path)
    slurm.wait_until_idle()
    places = sorted(line.partition("] ")[2] for line in (tmp_path / "out").read_text().splitlines())
    assert places == ["0 3 n1", "1 3 n2", "2 3 n2"], (tmp_path / "out").read_text()


@on_slurm
def test_the_manuals_batch_file_requeues_only_the_task_of_an_array_that_was_warned(slurm, tmp_path):
    batch_file = block_in_manual("clusters.md", "#!/bin/bash\n#SBATCH")
    worker = "sh -c 'trap exit USR1 TERM; echo up; while :; do sleep 0.1; done'"
    (tmp_path / "job.sbatch").write_text(batch_file.replace("python train.py", worker))
    small = ["--nodes=1", "--ntasks-per-node=1", "--array=0-1", "--output=log-%a"]
    job = slurm.submit(*small, "job.sbatch", cwd=tmp_path)
    try:
        slurm.wait_until(
            lambda: sum("up" in log.read_text() for log in tmp_path.glob("log-*")) == 2
        )
        slurm.output("scancel", "--signal=USR1", f"{job}_1")  # the last task has the array's id
        slurm.wait_until(lambda: slurm.state(f"{job}_1") == "PENDING")
        assert slurm.state(f"{job}_0") == "RUNNING"
    finally:
        slurm.cancel_all()
        slurm.wait_until_idle()


@on_slurm
def test_a_warning_to_an_agent_that_is_starting_stops_the_job(slurm, tmp_path):
    python = tmp_path / "slow_python"
    python.write_text(f"#!/bin/sh\ntouch {tmp_path}/up\nexec sleep 60\n")
    python.chmod(0o755)
    (tmp_path / "job.sh").write_text(
        f"#!/bin/sh\nhvdgluon run --remote-python {python} true\necho status $?\n"
    )
    job = slurm.submit("--nodes=1", "--ntasks=1", "--output=log", "job.sh", cwd=tmp_path)
    slurm.wait_until((tmp_path / "up").exists)
    slurm.output("scancel", "--signal=USR1", job)
    slurm.wait_until_idle()
    assert (log := (tmp_path / "log").read_text()).endswith("status 143\n"), log


@on_slurm
def test_a_launcher_in_every_task_is_refused(slurm):
    result = slurm.run("srun", "--nodes=2", "--ntasks=2", *RUN, "-n", "2", "true")
    assert (result.returncode, result.stderr.count("a job of its own")) == (2, 2), result.stderr


@on_slurm
def test_compare_measures_on_the_allocations_nodes(slurm, tmp_path):
    scripts.write(tmp_path, "hvdgluon")
    compare = [sys.executable, "-m", "hvdgluon", "compare", "--steps=8", "--budget=0"]
    slurm.output(*ALLOCATE, *compare, "python", "train.py", cwd=tmp_path)
    results = json.loads((tmp_path / "results" / "results.json").read_text())
    assert results["hosts"] == ["n1", "n2"]
    assert [run["path"] for run in results["runs"][1:]] == ["horovod+fused", "kvstore+fused"]


@on_slurm
def test_the_manuals_batch_file_saves_when_warned_or_cancelled_and_resumes(slurm, tmp_path):
    """With updates on the servers, which the same signals reach."""
    batch_file = block_in_manual("clusters.md", "#!/bin/bash\n#SBATCH")
    worker = f"{ROOT}/benchmarks/faults_worker.py checkpoints --on-servers --pause 0.05"
    (tmp_path / "job.sbatch").write_text(batch_file.replace("train.py", worker))
    small = ["--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=1", "--output=log"]
    job = slurm.submit(*small, "job.sbatch", "--backend", "kvstore", cwd=tmp_path)

    def events(name):
        lines = (tmp_path / "log").read_text().splitlines() if (tmp_path / "log").exists() else []
        return [line.split()[-1] for line in lines if f"@ {name} " in line]

    slurm.wait_until(lambda: events("step"))
    slurm.output("scancel", "--signal=USR1", job)  # as --signal does before the time limit
    slurm.wait_until(lambda: slurm.state(job) == "PENDING")
    last = events("step")[-1]
    slurm.start_again(job)
    slurm.wait_until(lambda: events("step")[-1] != last)
    assert events("resumed") == ["0", last]
    slurm.output("scancel", job)
    slurm.wait_until_idle()
    assert slurm.state(job) == "CANCELLED"
    assert hg.load_extra(tmp_path / "checkpoints") >= int(events("step")[-1]) > int(last)
    assert len(events("final")) == 2, (tmp_path / "log").read_text()
