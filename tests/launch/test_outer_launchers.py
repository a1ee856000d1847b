"""Scripts that srun, mpirun or the variables of torchrun start, with no launcher of ours."""

import contextlib
import os
import pickle
import shutil
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest
import scripts
from conformance.world import World, batches, mlp, weights
from needs import missing, need_lab
from paths import TESTS

import hvdgluon as hg
from hvdgluon.launch.lab.network import Lab

pytestmark = [pytest.mark.system, pytest.mark.timeout(180), pytest.mark.xdist_group("slurm")]

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe"]

# The child is started the way an evaluation script would be.
TRAIN = """
import fractions, os, pickle, subprocess, sys
from conformance.world import World
import hvdgluon.horovod as hvd
world = World(int(sys.argv[2]), sys.argv[1], {})
job = world.job
seen = {
    "weights": world.fit(),
    "place": (job.backend, job.rank, job.size, job.local_rank, job.local_size),
    "object": hvd.broadcast_object(fractions.Fraction(1, 3 + job.rank)),
    "network": os.readlink("/proc/self/ns/net"),
    "env": dict(os.environ),
}
if job.rank == 1:
    code = "import hvdgluon; job = hvdgluon.init(); print(job.backend, job.rank, job.size)"
    seen["child"] = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=90)
with open(world.path(f"rank-{job.rank}"), "wb") as file:
    pickle.dump(seen, file)
"""

UNTIL_STOPPED = """
import itertools, sys, time
import hvdgluon as hg
from conformance.world import World, batches, mlp
world = World(2, sys.argv[1], {})
net = world.initialize(mlp())
trainer = world.trainer(net)
for step, batch in enumerate(itertools.cycle(batches()), 1):
    trainer.step(world.backward(net, batch))
    if step == 2:
        open(world.path(f"training-{world.rank}"), "w").close()
    if trainer.should_stop:
        break
    time.sleep(0.02)
hg.save_checkpoint(world.path("saved"), net, trainer, extra={"step": step})
"""


@pytest.fixture(autouse=True)
def _own_key(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def _open_mpi():
    if not shutil.which("mpirun"):
        missing("openmpi-bin is not installed.")


def check_training(folder, local_places):
    """`local_places` has each rank's local rank and local size. Returns what the ranks saw."""
    size = len(local_places)
    ranks = [pickle.loads((folder / f"rank-{rank}").read_bytes()) for rank in range(size)]
    places = [("horovod", rank, size, *local) for rank, local in enumerate(local_places)]
    assert [rank["place"] for rank in ranks] == places
    reference = World(size, folder)
    for index, trained in enumerate(reference.fit()):
        assert not np.allclose(trained, reference.initial[index])
        np.testing.assert_allclose(ranks[0]["weights"][index], trained, atol=1e-5)
        assert all(np.array_equal(r["weights"][index], ranks[0]["weights"][index]) for r in ranks)
    assert {str(rank["object"]) for rank in ranks} == {"1/3"}
    assert ranks[1]["child"] == "local 0 1\n"
    return ranks


def variable(ranks, name):
    return [rank["env"][name] for rank in ranks]


def test_srun_on_two_hosts_keeps_the_promise(slurm, tmp_path):
    flags = ["--nodes=2", "--ntasks-per-node=2", "--distribution=cyclic"]
    env = {"OMP_NUM_THREADS": "", "XDG_STATE_HOME": str(slurm.disks.path / "homes")}
    slurm.output("srun", *flags, "python", "-c", TRAIN, tmp_path, 4, env=env)
    assert [*slurm.folder.glob("disk-*/homes")] == [slurm.disks.of("n1") / "homes"]  # Slurm sent it
    ranks = check_training(tmp_path, [(0, 2), (0, 2), (1, 2), (1, 2)])
    assert variable(ranks, "SLURM_LOCALID") == ["0", "0", "1", "1"]
    assert ranks[0]["network"] == ranks[2]["network"] != ranks[1]["network"]
    assert set(variable(ranks, "HOROVOD_GLOO_RENDEZVOUS_ADDR")) == {"198.18.0.1"}
    assert max(map(int, variable(ranks, "MXNET_OMP_MAX_THREADS"))) <= max(1, os.cpu_count() // 2)


def test_two_jobs_of_an_unchanged_script_on_nodes_that_share_a_host(slurm_on_one_host, tmp_path):
    slurm = slurm_on_one_host
    show = "import os; print(size, hvd.local_rank(), hvd.local_size(), os.environ['SLURM_LOCALID'])"
    script = scripts.write(tmp_path, "horovod", before=show, seed="rank + len(sys.argv[1])")
    command = ["srun", "--nodes=2", "python", "-m", "hvdgluon.drop_in", script]
    for job in [slurm.start(*command, name, cwd=tmp_path) for name in ("a", "bb")]:
        result = slurm.finish(job)
        assert (result.returncode, result.stdout) == (0, "2 0 1 0\n" * 2), result.stderr
    a, b = ([np.load(tmp_path / f"{name}-{r}.npy") for r in range(2)] for name in ("a", "bb"))
    assert np.array_equal(*a)
    assert np.array_equal(*b)
    assert not np.allclose(a[0], b[0])


def test_a_heterogeneous_step_is_one_job(slurm, tmp_path):
    # Slurm numbers the nodes in this order, but lists them by name.
    groups = ["--nodelist=n2", "--ntasks=1", ":", "--nodelist=n1", "--ntasks=2"]
    env = {"XDG_STATE_HOME": str(slurm.disks.path / "other-homes")}
    slurm.output("srun", *groups, "python", "-c", TRAIN, tmp_path, 3, env=env)
    check_training(tmp_path, [(0, 1), (0, 2), (1, 2)])


def test_python_in_a_batch_script_is_alone_even_if_a_step_has_submitted_it(slurm, tmp_path):
    code = "from hvdgluon.launch.outer_job import engine; print(engine())"
    (tmp_path / "job.sh").write_text(f"#!/bin/sh\npython -c '{code}'\nsrun python -c '{code}'\n")
    submit = "[ $SLURM_PROCID = 0 ] || sbatch --ntasks=2 --output=out job.sh"
    slurm.output("srun", "--ntasks=2", "sh", "-c", submit, cwd=tmp_path)
    slurm.wait_until_idle()
    assert (tmp_path / "out").read_text().split() == ["local", "horovod", "horovod"]


@pytest.mark.parametrize(
    ("before", "words"),
    [("", "Rank 1 ended before it joined"), ("hg.init()", "connection to another rank broke")],
    ids=["before init", "after init"],
)
def test_a_failed_task_ends_the_others(slurm, before, words):
    code = f"import os, mxnet, hvdgluon as hg\n{before}\n"
    code += "assert os.environ['SLURM_PROCID'] == '0'\nhg.init().barrier()"
    result = slurm.run("srun", "--nodes=2", "python", "-c", code)
    assert result.returncode
    assert words in result.stderr


def check_stopping(slurm, running, folder, stop):
    slurm.wait_until(lambda: running.poll() is not None or len([*folder.glob("training-*")]) == 2)
    everyone = psutil.process_iter(["cmdline"])
    ranks = [process for process in everyone if str(folder) in (process.info["cmdline"] or [])]
    assert len(ranks) >= 2, slurm.finish(running).stderr
    stop()
    result = slurm.finish(running)
    slurm.wait_until_idle()
    slurm.wait_until(lambda: not any(map(is_alive, ranks)), seconds=20)
    assert (folder / "saved").exists(), result.stderr
    steps = hg.load_extra(folder / "saved")["step"]
    assert steps >= 2
    net = mlp()
    net.initialize()
    hg.load_checkpoint(folder / "saved", net)
    expected = World(2, folder).fit(data=(batches() * steps)[:steps])
    for saved, trained in zip(weights(net), expected, strict=True):
        np.testing.assert_allclose(saved, trained, atol=1e-3)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_a_cancelled_job_saves_and_leaves_nothing(slurm, tmp_path):
    (tmp_path / "train.py").write_text(UNTIL_STOPPED)
    script = f'srun python -c "$(cat {tmp_path}/train.py)" {tmp_path}'
    running = slurm.start("sbatch", "--wait", "-N2", "-o", tmp_path / "out", "--wrap", script)
    check_stopping(slurm, running, tmp_path, slurm.cancel_all)


@pytest.mark.usefixtures("_open_mpi")
def test_a_terminated_mpirun_saves_and_leaves_nothing(slurm, tmp_path):
    flags = ["-n", "2", "--mca", "odls_base_sigkill_timeout", "3"]
    running = slurm.start(*MPIRUN, *flags, "python", "-c", UNTIL_STOPPED, tmp_path)
    check_stopping(slurm, running, tmp_path, running.terminate)


@pytest.mark.usefixtures("_open_mpi")
def test_mpirun_from_a_third_host_keeps_the_promise(slurm, tmp_path):
    """It starts its daemons with srun, so the ranks also have the variables of a step."""
    command = [*MPIRUN, "-n", "3", "--map-by", "node", "python", "-c", TRAIN, tmp_path, 3]
    slurm.output("salloc", "--nodes=2", "--ntasks-per-node=2", *command)
    ranks = check_training(tmp_path, [(0, 2), (0, 1), (1, 2)])
    assert variable(ranks, "OMPI_COMM_WORLD_LOCAL_RANK") == ["0", "0", "1"]
    assert set(variable(ranks, "SLURM_STEP_NUM_TASKS")) == {"2"}
    assert not (tmp_path / "state").exists()  # the secret came through MPI


def test_ranks_with_torchruns_variables_keep_the_promise(tmp_path):
    """Rank 0 starts last, its port is taken, and its host maps its own name to loopback."""
    need_lab()
    with contextlib.closing(Lab(2)) as lab, contextlib.ExitStack() as stack:
        first, second = (lab.namespaces[host.address] for host in lab.hosts)
        stack.enter_context(first.call(lambda: socket.create_server(("", 29500))))

        def start(rank, host, master):
            env = {"RANK": str(rank), "WORLD_SIZE": "3", "MASTER_PORT": "29500"}
            env |= {"MASTER_ADDR": master, "KUBERNETES_SERVICE_HOST": "unused"}
            command = [sys.executable, "-c", TRAIN, tmp_path, "3"]
            process = host.call(lambda: subprocess.Popen(command, env=os.environ | env, cwd=TESTS))
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        running = [start(rank, second, lab.hosts[0].address) for rank in (2, 1)]
        running.append(start(0, first, "localhost"))
        assert [process.wait(120) for process in running] == [0, 0, 0]
    assert variable(check_training(tmp_path, [(0, 1), (0, 2), (1, 2)]), "RANK") == ["0", "1", "2"]


CRASH_ONCE = """
import os, pathlib, sys
import hvdgluon as hg
job = hg.init(timeout=60)
job.barrier()
crashed = pathlib.Path(sys.argv[1], "crashed")
if job.rank == 1 and not crashed.exists():
    crashed.touch()
    os._exit(3)
job.barrier()
"""


def test_real_torchrun_with_two_agents_survives_a_crash_on_one(tmp_path):
    need_lab()
    if not (torchrun := os.environ.get("TORCHRUN") or shutil.which("torchrun")):
        missing("python3-torch is not installed.")
    with contextlib.closing(Lab(2)) as lab, contextlib.ExitStack() as stack:
        flags = ["--nnodes=2", "--nproc_per_node=1", "--max_restarts=3", "--monitor_interval=0.5"]
        flags += [f"--master_addr={lab.hosts[0].address}", "--master_port=29500", "--no_python"]
        flags += ["--redirects=1", "--tee=1"]  # PyTorch 1.13 cannot read its own default
        agents = []
        for rank, host in enumerate(lab.hosts):
            script = [sys.executable, "-c", CRASH_ONCE + TRAIN, tmp_path, "2"]
            command = [torchrun, *flags, f"--node_rank={rank}", *script]
            # The agents may have counted different numbers of restarts.
            command[-5:-5] = ["sh", "-c", f'TORCHELASTIC_RESTART_COUNT={rank} exec "$@"', "sh"]
            agent = lab.namespaces[host.address].call(
                lambda command=command: subprocess.Popen(command, cwd=TESTS)
            )
            agents.append(stack.enter_context(agent))
            stack.callback(agent.terminate)
        assert [agent.wait(150) for agent in agents] == [0, 0]
    assert (tmp_path / "crashed").exists()
    check_training(tmp_path, [(0, 1), (0, 1)])


@pytest.mark.parametrize("backend", ["horovod", "kvstore"])
def test_a_process_that_a_rank_of_our_launcher_starts_runs_alone(backend):
    def evaluate():
        command = [
            sys.executable,
            "-c",
            "import hvdgluon; print(hvdgluon.init(timeout=20).backend)",
        ]
        before = subprocess.check_output(command, text=True)
        return before, hg.init().backend, subprocess.check_output(command, text=True)

    assert hg.spawn(evaluate, 1, backend, timeout=120) == [("local\n", backend, "local\n")]
