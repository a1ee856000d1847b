"""What the tests of jobs on several hosts share."""

import contextlib
import os
import pickle
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import psutil
import ssh_lab
from conformance.world import World
from needs import missing, need_lab
from paths import ROOT

RUN = [sys.executable, "-m", "hvdgluon", "run"]
FIRST, SECOND, HUB = "198.18.0.1", "198.18.0.2", "198.18.0.254"
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
# It lingers after the first signal, so that a second one would show.
SAVE_AT_EACH_SIGTERM = [
    "sh",
    "-c",
    "trap 'echo saved; stop=1' TERM; echo ready; until [ $stop ]; do sleep 0.02; done; sleep 1",
]

TRAIN = """
import os, pickle, sys
from conformance.world import World
world = World(4, sys.argv[1], {"update_on_kvstore": len(sys.argv) > 2})
job, weights = world.job, world.fit()
place = (job.rank, job.local_rank, job.local_size, os.readlink("/proc/self/ns/net"))
with open(world.path(f"rank-{job.rank}"), "wb") as file:
    pickle.dump((place, weights), file)
"""


def assert_promise_on_two_hosts(folder, first, second):
    """After four ranks of TRAIN. The hosts are namespaces of the lab."""
    ranks = [pickle.loads((folder / f"rank-{rank}").read_bytes()) for rank in range(4)]
    one, other = (os.readlink(f"/proc/self/fd/{host.descriptor}") for host in (first, second))
    expected = [(0, 0, 2, one), (1, 1, 2, one), (2, 0, 2, other), (3, 1, 2, other)]
    assert [place for place, _ in ranks] == expected
    reference = World(4, folder)
    for index, trained in enumerate(reference.fit()):
        assert not np.allclose(trained, reference.initial[index])
        np.testing.assert_allclose(ranks[0][1][index], trained, atol=1e-5)
        assert all(np.array_equal(weights[index], ranks[0][1][index]) for _, weights in ranks)


def need_sshd():
    need_lab()
    programs = [ssh_lab.SSHD, *map(shutil.which, ["ssh", "mpirun", "rsync"])]
    if not (all(programs) and os.getuid() == 0):
        missing("These need root, openssh-server, openssh-client, openmpi-bin and rsync.")


def ssh_hosts(count, folder):
    """The mark lets conftest.py find leaks. The agents are this checkout's."""
    need_sshd()
    env = {"HVDGLUON_TEST_RUN": os.environ["HVDGLUON_TEST_RUN"], "PYTHONPATH": ROOT}
    return ssh_lab.ssh_lab(count, folder, env)


def finish(launcher):
    try:
        out, err = launcher.communicate(timeout=150)
    finally:
        launcher.kill()
    return subprocess.CompletedProcess(launcher.args, launcher.returncode, out, err)


def read_until(stream, words):
    """The lines up to the first that has these words."""
    lines = []
    while not lines or words not in lines[-1]:
        lines.append(stream.readline())
        assert lines[-1], f"The stream ended without {words!r}: {''.join(lines)}"
    return "".join(lines)


def await_gone(processes):
    deadline = time.monotonic() + 30
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"{process.cmdline()} outlived the job"
                time.sleep(0.05)


def block_in_manual(page, start):
    """The code block that begins with these words."""
    text = (ROOT / "docs" / page).read_text()
    return re.search(rf"```\w+\n({re.escape(start)}.*?)```", text, re.DOTALL)[1]
