"""The shared-memory path's own guarantees. The conformance suite checks its steps."""

import os
import signal
import subprocess
import sys
import warnings
from unittest import mock

import numpy as np
import psutil
import pytest
from conformance.world import ADAM, World, batches, mlp
from needs import small_tmpfs
from paths import TESTS
from redis_server import wait_until

import hvdgluon as hg
from hvdgluon.errors import JobError
from hvdgluon.tensors.arrays import NetWeights


def train(world, **shape):
    net = world.initialize(mlp(**shape))
    trainer = world.trainer(net, ADAM)
    return world.train(net, trainer, batches([12] * 5)), trainer.stats


def repeat_wait_and_lose_a_peer(folder):
    world = World(3, folder, {})
    job = world.job
    (first, stats), (second, _) = train(world), train(world)
    assert all(map(np.array_equal, first, second)), "two runs must agree to the last bit"
    assert (stats["path"], stats["steps"], stats["samples"]) == ("shared-memory+fused", 5, 60)
    assert stats["bytes_sent"] == 0 and stats["update_seconds"] > 0

    waiters = job.allgather(os.getpid())[:2]
    if job.rank == 2:
        wait_until(lambda: all(psutil.Process(pid).status() == "sleeping" for pid in waiters))
    job.barrier()

    with open("/proc/self/maps") as maps:
        segments = [line for line in maps if "/dev/shm/" in line]
    # Memory without a name cannot outlive the job.
    assert segments and all(line.rstrip().endswith("(deleted)") for line in segments)

    if job.rank == 2:
        os._exit(0)  # a status that the launcher does not act on at once
    with pytest.raises(JobError, match="Lost rank"):
        job.barrier()
    open(os.path.join(folder, "noticed"), "w").close()
    os.kill(os.getpid(), signal.SIGKILL)


def test_runs_repeat_waits_sleep_and_a_dead_peer_is_noticed(tmp_path):
    before = set(os.listdir("/dev/shm"))
    with pytest.raises(JobError, match="SIGKILL"):
        hg.spawn(repeat_wait_and_lose_a_peer, 3, "kvstore", args=[str(tmp_path)], timeout=90)
    assert (tmp_path / "noticed").exists()
    # The test that runs beside this one may have files there for a moment. A leak stays.
    wait_until(lambda: set(os.listdir("/dev/shm")) <= before)


def interrupt_a_step_then_save(folder):
    world = World(2, folder, {})
    net = world.initialize(mlp())
    trainer = world.trainer(net)
    world.backward(net, batches()[0])
    interrupt = mock.patch.object(NetWeights, "note_written", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        trainer.step(6)
    hg.save_checkpoint(folder, net, trainer)


def test_half_updated_weights_are_never_saved(tmp_path):
    with pytest.raises(JobError, match=r"interrupted inside step\(\)"):
        hg.spawn(interrupt_a_step_then_save, 2, args=[str(tmp_path)], timeout=90)
    assert not os.listdir(tmp_path)


def train_twice_with_too_little_room():
    world = World(2, None, {})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        paths = [train(world, hidden=(300, 300))[1]["path"] for _ in range(2)]
    return paths, [str(w.message) for w in caught if "shared memory" in str(w.message)]


def test_too_little_shared_memory_falls_back_with_one_warning():
    private = small_tmpfs("/dev/shm", 1500)  # enough for the ranks to meet, but not for a trainer
    script = (
        "import sys; sys.path.append('comm')\n"
        "import hvdgluon as hg, test_shared_memory as t\n"
        "(paths, warned), (_, also) = hg.spawn(t.train_twice_with_too_little_room, 2, timeout=90)\n"
        "assert paths == ['horovod+fused'] * 2, paths\n"
        "assert len(warned + also) == 1 and '--shm-size' in warned[0], warned + also\n"
    )
    subprocess.run([*private, sys.executable, "-c", script], cwd=TESTS, check=True, timeout=120)
