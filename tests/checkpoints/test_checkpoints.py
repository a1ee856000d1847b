"""Resuming in another job, and saves that are cut short."""

import os
import random
import shutil
import subprocess
import sys

import mxnet as mx
import numpy as np
import pytest
from conformance.world import ADAM, World, backward, batches, cosine, mlp, weights
from mxnet import gluon
from mxnet.contrib.amp.loss_scaler import LossScaler
from needs import small_tmpfs
from paths import TESTS

import hvdgluon as hg


def train(target, stop_at=None, reference=False, **options):
    """Three epochs of seven batches, the last one short, in windows of three."""
    world = World(1, None, None if reference else options)
    net = world.initialize(mlp())
    optimizer = ("adam", {**ADAM[1], "learning_rate": 0.1, "lr_scheduler": cosine()})
    trainer = world.trainer(net, optimizer, accumulate=3)
    data = gluon.data.ArrayDataset(*batches([77])[0])
    loader = hg.DataLoader(data, shuffle=True, seed=3, global_batch_size=12)
    step = 0
    if target and stop_at is None:
        step = hg.load_checkpoint(target if world.rank == 0 else "elsewhere", net, trainer, loader)
    for _ in range(loader.epoch, 3):
        for x, y in loader:
            backward(net, x.asnumpy(), y.asnumpy())
            trainer.step(len(x))
            step += 1
            if step == stop_at:
                break
        if step == stop_at:
            hg.save_checkpoint(target, net, trainer, loader, extra=step)
            break
        trainer.flush()
    return step, weights(net)


def assert_ends_like_the_reference(results):
    steps, expected = train(None, reference=True)
    for step, ours in results:
        assert step == steps == 21
        for one, other in zip(ours, expected, strict=True):
            np.testing.assert_allclose(one, other, atol=1e-5)


def test_saved_on_horovod_and_resumed_on_three_kvstore_workers(tmp_path):
    hg.spawn(train, 2, "horovod", args=(tmp_path, 11), timeout=90)

    def resume():
        return [train(tmp_path), train(tmp_path, update_on_kvstore=True)]

    for results in hg.spawn(resume, 3, "kvstore", 2, timeout=90):
        assert_ends_like_the_reference(results)


@pytest.mark.parametrize("stop_at", [1, 7, 8, 13])
def test_a_break_at_any_batch_resumes_at_the_next(tmp_path, stop_at):
    train(tmp_path, stop_at)
    assert_ends_like_the_reference([train(tmp_path)])


def test_a_checkpoint_of_format_1_still_resumes():
    assert_ends_like_the_reference([train(TESTS / "samples" / "checkpoint-1")])


def test_the_loss_scale_and_the_generators_go_on(tmp_path):
    def amp_trainer():
        trainer = hg.Trainer(net.collect_params(), "sgd")
        trainer._amp_loss_scaler = LossScaler()
        return trainer

    def draw():
        return np.random.rand(), random.random(), mx.nd.random.uniform().asscalar()

    net = mlp()
    net.initialize()
    trainer, resumed = amp_trainer(), amp_trainer()
    trainer._amp_loss_scaler._loss_scale = 64.0
    hg.save_checkpoint(tmp_path, net, trainer)
    expected = draw()
    hg.load_checkpoint(tmp_path, net, resumed)
    assert (resumed._amp_loss_scaler.loss_scale, draw()) == (64.0, expected)


def test_what_training_changed_in_the_parameters_goes_on(tmp_path):
    def build():
        net = mlp()
        net.initialize()
        net[0].collect_params().setattr("grad_req", "null")
        return net, hg.Trainer(net.collect_params(), "sgd", accumulate=2)

    net, trainer = build()
    net[0].collect_params().setattr("grad_req", "write")
    net[1].weight.lr_mult = 0.5
    backward(net[:2], *batches()[0])
    trainer.step(12, ignore_stale_grad=True)
    hg.save_checkpoint(tmp_path, net, trainer)
    resumed_net, resumed = build()
    hg.load_checkpoint(tmp_path, resumed_net, resumed)
    trainer.flush()
    resumed.flush()
    assert resumed.stats["steps"] == 1
    assert all(map(np.array_equal, weights(net), weights(resumed_net)))


def test_only_the_last_few_are_kept_and_any_of_them_loads(tmp_path):
    net = mlp()
    net.initialize()
    (tmp_path / "checkpoint-500").mkdir()  # another tool's
    for number in range(5):
        hg.save_checkpoint(tmp_path, net, extra=number, keep=2)
    names = ["checkpoint-000004", "checkpoint-000005", "checkpoint-500", "latest"]
    assert sorted(os.listdir(tmp_path)) == names
    assert [hg.load_checkpoint(tmp_path / name, net) for name in (names[0], "")] == [3, 4]


def test_a_kill_at_any_point_of_a_save_leaves_a_whole_checkpoint(tmp_path):
    """Each child dies just before the save's next file operation, until one gets through."""
    script = """
import contextlib, itertools, os, signal, sys
from hvdgluon.checkpoints.folder import Folder

def files(number):
    write = lambda file: file.write(bytes([number]) * 1000)
    return dict.fromkeys(("weights.params", "manifest.json"), write)

def found(folder):
    with contextlib.ExitStack() as stack:
        weights, manifest = (file.read() for file in folder.read(stack)[1].values())
    assert weights == manifest == weights[:1] * 1000
    return weights[0]

for point in itertools.count():
    folder = Folder(f"{sys.argv[1]}/{point}")
    folder.write(files(1), keep=1)
    if (child := os.fork()) == 0:
        events = itertools.count()
        sys.addaudithook(lambda *_: next(events) == point and os.kill(os.getpid(), signal.SIGKILL))
        folder.write(files(2), keep=1)
        os._exit(0)
    killed = os.waitpid(child, 0)[1]
    print(found(folder) == 2, bool(killed))
    folder.write(files(3), keep=1)
    assert len(os.listdir(f"{sys.argv[1]}/{point}")) == 2
    if not killed:
        break
"""
    command = [sys.executable, "-c", script, tmp_path]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    assert set(lines) == {"False True", "True True", "True False"}


def fill_the_disk(folder):
    net = mlp()
    net.initialize()
    hg.save_checkpoint(folder, net, extra="small")
    with pytest.raises(OSError, match=r"No space left.*intact"):
        hg.save_checkpoint(folder, net, extra=np.ones(100_000))
    hg.save_checkpoint(folder, net, extra=np.ones(100_000), background=True)
    with pytest.raises(OSError, match="No space left"):
        hg.save_checkpoint(folder, net)
    assert hg.load_checkpoint(folder, net) == "small"
    hg.save_checkpoint(folder, net, extra=np.ones(100_000), background=True)


def test_a_full_disk_is_reported_and_spares_the_checkpoint_before(tmp_path):
    script = f"import checkpoints.test_checkpoints as t; t.fill_the_disk({str(tmp_path)!r})"
    command = [*small_tmpfs(tmp_path), sys.executable, "-c", script]
    result = subprocess.run(command, cwd=TESTS, capture_output=True, text=True, timeout=90)
    assert result.returncode == 1
    assert result.stderr.startswith("The last checkpoint was not saved"), result.stderr


def test_a_copy_of_latest_alone_loads_and_is_never_deleted(tmp_path):
    net = World(1, None, {}).initialize(mlp())
    hg.save_checkpoint(tmp_path / "run", net, extra=1)
    shutil.copytree(tmp_path / "run" / "latest", tmp_path / "new" / "latest")
    assert hg.load_extra(tmp_path / "new") == 1
    hg.save_checkpoint(tmp_path / "new", net, extra=2)
    assert hg.load_extra(tmp_path / "new" / "latest") == 2
    assert hg.load_extra((tmp_path / "new" / "latest").rename(tmp_path / "kept")) == 1


def test_an_asynchronous_trainer_restores_grad_req_and_leaves_the_generator(tmp_path):
    saved, loaded = (World(1, None, {}).initialize(mlp()) for _ in range(2))
    trainers = [hg.AsyncTrainer(net.collect_params(), "sgd") for net in (saved, loaded)]
    saved[0].weight.grad_req, saved[0].bias.grad_req = "add", "null"
    mx.random.seed(1)
    expected = mx.nd.random.uniform().asscalar()
    mx.random.seed(1)
    hg.save_checkpoint(tmp_path, saved, trainers[0])
    assert mx.nd.random.uniform().asscalar() == expected
    hg.load_checkpoint(tmp_path, loaded, trainers[1])
    assert (loaded[0].weight.grad_req, loaded[0].bias.grad_req) == ("add", "null")
