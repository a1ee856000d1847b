"""The launcher of an elastic job holds the newest checkpoint, whichever hosts come and go."""

import errno
import os
import shutil
import subprocess
import sys
from contextlib import closing

import mxnet as mx
import pytest
from clusters import FIRST, RUN, SECOND, ssh_hosts

import hvdgluon as hg
from hvdgluon.launch import spare
from hvdgluon.launch.channel import SOCKET_VARIABLE, Channel

IS_SEEN = spare._is_seen
MOVING = """
import os, signal, sys, time
import mxnet as mx, numpy as np
import hvdgluon as hg
folder, listing, other = sys.argv[1:]
net = mx.gluon.nn.Dense(1, in_units=1)
net.initialize()
extra = np.random.default_rng(0).random(1_000_000)
if os.environ["HVDGLUON_RESTART_COUNT"] == "0":
    hg.save_checkpoint(folder, net, extra=extra)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with open(listing + ".new", "w") as file:
        file.write(other)
    os.rename(listing + ".new", listing)
    time.sleep(60)
assert not os.path.exists(folder)
print("resumed", np.array_equal(hg.load_checkpoint(folder, net), extra))
"""
FAILING = """
import os, sys
if (attempt := os.environ["HVDGLUON_RESTART_COUNT"]) == "1":
    sys.exit(1)
import mxnet as mx, numpy as np
import hvdgluon as hg
net = mx.gluon.nn.Dense(1, in_units=1)
net.initialize()
extra = np.random.default_rng(0).random(1_000_000)
if attempt == "0":
    hg.save_checkpoint(sys.argv[1], net, extra=extra)
    sys.exit(1)
assert not os.path.exists(sys.argv[1])
print("resumed", np.array_equal(hg.load_checkpoint(sys.argv[1], net), extra))
"""


@pytest.fixture
def net():
    dense = mx.gluon.nn.Dense(1, in_units=1)
    dense.initialize()
    return dense


@pytest.fixture
def launcher(monkeypatch):
    """It does not see the folder, unless a test undoes that."""
    with closing(Channel()) as channel, monkeypatch.context() as patch:
        patch.setenv(SOCKET_VARIABLE, channel.address)
        patch.setenv(spare.VARIABLE, "1")
        patch.setattr(spare, "_is_seen", lambda described: False)
        spare.Spares(channel)
        yield patch


def names(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


@pytest.mark.parametrize("background", [False, True])
def test_a_host_without_the_newest_gets_it_once(launcher, net, tmp_path, background):
    for step in (1, 2):
        hg.save_checkpoint(tmp_path / "run", net, extra=step, background=background)
    assert hg.load_extra(tmp_path / "run") == 2
    for lost in (tmp_path / "run/checkpoint-000002", tmp_path / "run"):
        shutil.rmtree(lost)
        assert hg.load_checkpoint(tmp_path / "run", net) == hg.load_extra(tmp_path / "run") == 2
        assert names(tmp_path / "run")[-1] == "checkpoint-000002"
    with pytest.raises(FileNotFoundError):
        hg.load_extra(tmp_path / "other")


def test_a_launcher_without_room_fails_the_save_unless_it_sees_the_folder(
    launcher, net, tmp_path, monkeypatch
):
    def no_room():
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(spare.tempfile, "TemporaryFile", no_room)
    with pytest.raises(OSError, match="could not keep a spare copy"):
        hg.save_checkpoint(tmp_path, net, extra=1)
    launcher.setattr(spare, "_is_seen", IS_SEEN)
    hg.save_checkpoint(tmp_path, net, extra=2)
    assert hg.load_extra(tmp_path) == 2
    assert names(tmp_path) == ["checkpoint-000001", "checkpoint-000002"]


@pytest.mark.system
@pytest.mark.parametrize("transport", ["ssh", "mpi"])
def test_a_job_on_one_host_moves_to_another(tmp_path, transport):
    listing, script = tmp_path / "hosts", tmp_path / "hosts.sh"
    listing.write_text(FIRST)
    script.write_text(f"#!/bin/sh\ncat {listing}\n")
    script.chmod(0o755)
    env = os.environ | {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    with ssh_hosts(2, tmp_path) as site:
        flags = ["-n", "1", "--host-discovery-script", script, "--ssh-options", site.options]
        program = [sys.executable, "-c", MOVING, site.disks.path / "run", listing, SECOND]
        command = [*RUN, *flags, "--launcher", transport, "--", *program]
        done = site.hub.call(
            lambda: subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        )
    assert done.returncode == 0, done.stderr
    assert "resumed True" in done.stdout


@pytest.mark.system
@pytest.mark.xdist_group("slurm")
def test_a_spare_slurm_node_takes_over(slurm):
    """The worker fails twice on the first node, which leaves that node out."""
    flags = ["-n", "1", "--min-workers", "1"]
    program = [sys.executable, "-c", FAILING, slurm.disks.path / "spare"]
    output = slurm.output("salloc", "--quiet", "--nodes=2", *RUN, *flags, "--", *program)
    assert "resumed True" in output
