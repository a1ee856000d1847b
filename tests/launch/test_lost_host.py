"""Rank 0's host is lost with its disk, at a random moment. LOST_HOST_TRIALS sets how often."""

import json
import os
import random
import shutil
import sys
import time
from contextlib import closing

import numpy as np
import pytest
from clusters import FIRST, RUN, SECOND, ssh_hosts
from faults_hosts import TOLERANCE
from faults_job import WORKER, WatchedJob
from ssh_lab import kill_together

TRIALS = range(int(os.environ.get("LOST_HOST_TRIALS", "1")))
STEPS = 40
MOMENTS = ("save", "step", "save", "start")

pytestmark = [
    pytest.mark.system,
    pytest.mark.timeout(240),
    pytest.mark.parametrize("backend", ["horovod", "kvstore"]),
    pytest.mark.parametrize("trial", TRIALS),
]


def training(folder):
    return [sys.executable, str(WORKER), str(folder), "--any-size", "--steps", str(STEPS)]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    with closing(WatchedJob([*RUN, "-n", "1", *training(folder)], {}, str(folder))) as job:
        initial = json.loads(job.wait_for("initial").detail)
        final = json.loads(job.wait_for("final").detail)[1]
        job.wait_for("exit")
    assert np.abs(np.subtract(final, initial)).max() > 500 * TOLERANCE
    return final


def elastic(backend, folder, *flags):
    flags = ["-n", "2", "--min-workers", "1", "--max-restarts", "0", "--backend", backend, *flags]
    return [*RUN, *flags, "--", *training(folder), "--pause", "0.05"]


def survive(job, lose, has_started, trial, backend, expected):
    """Asserts that no finished save was lost, and where the run ended."""
    draw, moment = random.Random(f"{trial} {backend}"), MOMENTS[trial % len(MOMENTS)]
    if moment == "start":
        deadline = time.monotonic() + 60
        while not has_started():
            assert time.monotonic() < deadline
            time.sleep(0.02)
        time.sleep(2 * draw.random())
    else:
        for _ in range(draw.randint(1 if trial else 6, STEPS - 15)):
            job.wait_for("step")
        if moment == "save":
            job.wait_for("saving", after=time.monotonic())
        time.sleep(draw.random() * 0.06)
    lose()
    while (event := job.wait_for("final", "failed")).name == "failed":
        pass
    steps, weights = json.loads(event.detail)
    assert job.wait_for("exit").detail == "0"
    assert steps == STEPS
    np.testing.assert_allclose(weights, expected, atol=TOLERANCE)

    step = saved = 0
    for event in job.history:
        step = int(event.detail) if event.name == "step" else step
        saved = step if event.name == "saved" else saved
        assert event.name != "resumed" or int(event.detail) >= saved
    assert [event.detail for event in job.history if event.name == "size"][-1] == "1"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with ssh_hosts(2, tmp_path_factory.mktemp("ssh")) as lab:
        yield lab


def test_over_ssh(site, undisturbed, trial, backend):
    name = f"{backend}-{trial}"
    flags = ["-H", f"{FIRST},{SECOND}", "--ssh-options", site.options]
    command = elastic(backend, site.disks.path / name, *flags)

    def lose():
        if trial % 3 == 2:  # a power cut: nobody is told
            site.set_link(FIRST, "down")
        site.kill_processes(FIRST)
        shutil.rmtree(site.disks.of(FIRST) / name, ignore_errors=True)

    with closing(site.hub.call(lambda: WatchedJob(command, {}, name))) as job:
        try:
            survive(job, lose, lambda: site.processes(FIRST), trial, backend, undisturbed)
        finally:
            site.set_link(FIRST, "up")


@pytest.mark.xdist_group("slurm")
def test_in_slurm(slurm, undisturbed, trial, backend):
    name = f"{backend}-{trial}"
    allocate = ["salloc", "--quiet", "--no-kill", "--nodes=2", "--ntasks=2"]
    command = [*allocate, *elastic(backend, slurm.disks.path / name)]

    def lose():
        kill_together(slurm.processes("n1"))
        shutil.rmtree(slurm.disks.of("n1") / name, ignore_errors=True)
        # The controller would do the same after its SlurmdTimeout.
        slurm.output("scontrol", "update", "NodeName=n1", "State=DOWN", "Reason=lost")

    with closing(slurm.hub.call(lambda: WatchedJob(command, slurm.variables, name))) as job:
        try:
            survive(job, lose, lambda: slurm.processes("n1"), trial, backend, undisturbed)
        finally:
            slurm.cancel_all()
            slurm.run("scontrol", "update", "NodeName=n1", "State=RESUME")
            slurm.wait_for_both_nodes()
