"""Checkpoints of hosts that have disks of their own. Each rank is a host, and a folder its disk."""

import contextlib
import io
import json
import os
import shutil
import sys
from pathlib import Path

import mxnet as mx
import pytest
from conformance.world import mlp, weights
from paths import SAMPLES

import hvdgluon as hg
from hvdgluon.launch.spawn import COMMAND, call_on_ranks
from hvdgluon.launch.spec import JobSpec

HOSTS = 3


class Disk:
    def __init__(self, root, name):
        self.job, self.folder = hg.init(), Path(root, name, "run")
        self.net = mlp()
        self.net.initialize()
        self.net(mx.nd.ones((1, self.net[0].weight.shape[1] or 4)))

    def save(self, extra, **options):
        for parameter in self.net.collect_params().values():
            parameter.set_data(mx.nd.ones(parameter.shape) * extra)
        hg.save_checkpoint(self.folder, self.net, extra=extra, **options)

    def load(self):
        try:
            extra = hg.load_checkpoint(self.folder, self.net)
        except (OSError, ValueError) as error:
            return f"{type(error).__name__}: {error}"
        assert all((values == extra).all() for values in weights(self.net))
        return extra

    def on(self, ranks, change):
        self.job.barrier()
        if self.job.rank in ranks:
            change()
        self.job.barrier()

    def wipe(self):
        shutil.rmtree(self.folder)

    def names(self):
        return sorted(os.listdir(self.folder))

    def newest(self):
        return max(self.folder.glob("checkpoint-*"))


def any_host_may_be_lost(root, rank):
    disk, found = Disk(root, f"{rank}"), []
    for lost in range(HOSTS):
        disk.save(lost + 1, background=lost == 1)
        disk.on([lost], disk.wipe)
        with contextlib.redirect_stderr(io.StringIO()) as said:
            found.append(disk.load())
        assert ("on every host" in said.getvalue()) == ((lost, rank) == (0, 1))
    disk.save(9, keep=1)
    assert found == [1, 2, 3]
    assert disk.names() == ["checkpoint-000004", "latest"]
    assert hg.load_extra(disk.folder) == 9


def a_shared_folder_is_written_once(root, rank):
    for name in ("all", "first" if rank == 0 else "others"):
        disk = Disk(root, name)
        disk.save(1)
        disk.save(2, background=True)
        assert disk.load() == 2
        assert disk.names() == ["checkpoint-000001", "checkpoint-000002", "latest"]


def a_host_that_returns_does_not_win(root, rank):
    disk = Disk(root, f"{rank}")
    disk.save(1)
    disk.save(2)
    disk.on([0], lambda: shutil.rmtree(disk.newest()))
    assert disk.load() == 2


def another_runs_higher_number_does_not_win(root, rank):
    earlier, disk = Disk(root, f"earlier-{rank}"), Disk(root, f"{rank}")
    earlier.save(1)
    disk.save(2)
    disk.on([0], lambda: earlier.newest().rename(disk.folder / "checkpoint-000050"))
    assert disk.load() == 2
    disk.save(3)
    assert disk.newest().name == "checkpoint-000051"


def a_clock_that_is_ahead_does_not_win(root, rank):
    disk = Disk(root, f"{rank}")
    disk.save(1)
    manifest = json.loads((path := disk.newest() / "manifest.json").read_text())
    path.write_text(json.dumps(manifest | {"time": manifest["time"] + 3600}))
    disk.save(2)
    disk.on([0], lambda: shutil.rmtree(disk.newest()))
    assert disk.load() == 2


def a_whole_copy_stands_in_for_a_damaged_one(root, rank):
    disk = Disk(root, f"{rank}")
    disk.save(1)
    disk.save(2)
    for damaged, name in enumerate(("manifest.json", "weights.params")):
        disk.on([damaged], lambda name=name: (disk.newest() / name).write_text("{"))
        assert disk.load() == 2
    disk.on([2], lambda: (disk.newest() / "state.npz").unlink())
    assert "is damaged" in disk.load()


def a_host_that_cannot_keep_its_copy_fails_the_save(root, rank):
    disk = Disk(root, f"{rank}")
    disk.on([1], disk.folder.parent.touch)
    assert disk.load().startswith("FileNotFoundError")
    with pytest.raises(OSError, match=r"\(rank 1\), which keeps a copy: Could not save"):
        disk.save(1)
    assert disk.load() == 1


def a_released_checkpoint_is_found_on_another_host(root, rank):
    from hvdgluon.checkpoints.api import read_checkpoint
    from hvdgluon.comm.job import current_group

    disk = Disk(root, f"{rank}")
    disk.on([2], lambda: shutil.copytree(SAMPLES / "checkpoint-1", disk.folder))
    state = read_checkpoint(disk.folder, current_group())[1]
    assert state["weights"]
    assert state["extra"] == hg.load_extra(SAMPLES / "checkpoint-1")


CASES = [
    any_host_may_be_lost,
    a_shared_folder_is_written_once,
    a_host_that_returns_does_not_win,
    another_runs_higher_number_does_not_win,
    a_clock_that_is_ahead_does_not_win,
    a_whole_copy_stands_in_for_a_damaged_one,
    a_host_that_cannot_keep_its_copy_fails_the_save,
    a_released_checkpoint_is_found_on_another_host,
]


def run_cases(root):
    rank = hg.init(timeout=60).rank
    for case in CASES:
        print(case.__name__, file=sys.stderr)
        (folder := Path(root, case.__name__)).mkdir(exist_ok=True)
        case(folder, rank)
    return len(CASES)


@pytest.mark.parametrize("backend", ["horovod", pytest.param("kvstore", marks=pytest.mark.system)])
def test_hosts_with_disks_of_their_own(tmp_path, backend):
    spec = JobSpec(COMMAND, HOSTS, backend, separate_hosts=True)
    assert call_on_ranks(spec, run_cases, [str(tmp_path)], 120) == [len(CASES)] * HOSTS
