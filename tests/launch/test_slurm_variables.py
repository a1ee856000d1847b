"""What the launcher makes of Slurm's variables, with a stand-in for srun."""

import pytest

from hvdgluon.cli.hosts import cluster_of
from hvdgluon.errors import UsageError
from hvdgluon.launch import JobSpec, run_job


@pytest.fixture
def allocate(monkeypatch, tmp_path):
    def allocate(nodes, has_srun=True, **variables):
        monkeypatch.setenv("PATH", str(tmp_path))
        if has_srun:
            (srun := tmp_path / "srun").write_text(
                '#!/bin/sh\n[ "$SLURM_CPUS_PER_TASK" ] && exit 1\n'
                'while [ "${1#--}" != "$1" ]; do shift; done\nexec "$@"\n'
            )
            srun.chmod(0o755)
        for name, value in {"JOB_ID": "1", "JOB_NODELIST": nodes, **variables}.items():
            monkeypatch.setenv(f"SLURM_{name}", value)
        return cluster_of(*[None] * 6)

    yield allocate
    monkeypatch.undo()


def test_without_srun_only_one_node_will_do(allocate):
    assert allocate("a", has_srun=False) is None
    with pytest.raises(UsageError, match="--launcher local"):
        run_job(JobSpec(["true"], 2, cluster=allocate("a[1-2]", has_srun=False)))


def test_tasks_per_node_alone_give_slots(allocate):
    cluster = allocate("a[1-2]", NTASKS_PER_NODE="3", TASKS_PER_NODE="3(x2)")
    assert [host.slots for host in cluster.hosts] == [3, 3]


@pytest.mark.system
def test_workers_see_the_size_of_a_task_and_srun_does_not(allocate):
    cluster, lines = allocate("a", CPUS_PER_TASK="6"), []
    command = ["/bin/sh", "-c", "echo $SLURM_CPUS_PER_TASK"]
    run_job(JobSpec(command, 1, cluster=cluster), output=lines.append)
    assert lines == ["[worker 0] 6"]
