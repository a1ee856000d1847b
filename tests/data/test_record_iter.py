"""The manual's recipe for an mx.io iterator, run as it stands."""

import contextlib
import itertools
import os
import re
import signal

import mxnet as mx
import numpy as np
from paths import ROOT

import hvdgluon as hg
from hvdgluon.comm import stopping

IMAGES = 17  # Two parts of 9 and 8 are three batches and two.


def run_recipe(folder, stop_at=None):
    manual = (ROOT / "docs/data-loading.md").read_text()
    recipe = re.search(r"## mx.io.*?```python\n(.*?)```", manual, re.DOTALL)[1]
    os.chdir(folder)
    job, seen = hg.init(), []
    net = mx.gluon.nn.Dense(1, in_units=192)
    net.initialize(mx.init.Zero())
    trainer = hg.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.01, "momentum": 0.9})

    def train_on(images, labels):
        seen.extend(labels.asnumpy().astype(int).tolist())
        if job.rank == 0 and stop_at is not None and len(seen) >= stop_at:
            signal.raise_signal(signal.SIGTERM)
        with mx.autograd.record():
            loss = mx.gluon.loss.L2Loss()(net(images / 255), labels)
        loss.backward()
        trainer.step(len(images))

    modules = {"contextlib": contextlib, "itertools": itertools, "mx": mx, "hg": hg}
    exec(recipe, modules | {"job": job, "net": net, "trainer": trainer, "train_on": train_on})
    stopping._requested = False  # The next run stands for a new process.
    return seen, net.weight.data().asnumpy()


def run_all(root):
    whole = run_recipe(root / "whole")
    # The second stop comes at the batch that only rank 0 has.
    return whole, [run_recipe(root / "stopped", stop_at) for stop_at in (12, 5, None)]


def test_each_image_once_an_epoch_and_an_exact_resume(tmp_path):
    for name in ("whole", "stopped"):
        (tmp_path / name).mkdir()
        paths = (str(tmp_path / name / file) for file in ("train.idx", "train.rec"))
        records = mx.recordio.MXIndexedRecordIO(*paths, "w")
        for index in range(IMAGES):
            image = np.random.RandomState(index).randint(99, size=(8, 8, 3)).astype("uint8")
            header = mx.recordio.IRHeader(0, index, index, 0)
            records.write_idx(index, mx.recordio.pack_img(header, image, img_fmt=".png"))
        records.close()
    env = {"HVDGLUON_GRACE_SECONDS": "120"}
    ranks = hg.spawn(run_all, 2, args=(tmp_path,), env=env, timeout=120)

    epochs = [np.reshape(seen, (3, -1)) for (seen, _), _ in ranks]
    assert [part.shape[1] for part in epochs] == [9, 8]
    assert (np.sort(np.hstack(epochs)) == np.arange(IMAGES)).all()
    assert len({tuple(order) for order in epochs[0]}) == 3
    assert [len(seen) for seen, _ in ranks[0][1]] == [13, 5, 9]
    for (seen, weights), runs in ranks:
        assert [label for labels, _ in runs for label in labels] == seen
        assert weights.any()
        np.testing.assert_array_equal(runs[-1][1], weights)
