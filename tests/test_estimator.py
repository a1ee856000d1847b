"""Estimator in a job of two, against Gluon's alone. Some runs resume here, in a job of one."""

import logging
import signal

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon.contrib import estimator as stock

import hvdgluon as hg
from hvdgluon.comm import stopping
from hvdgluon.errors import UsageError
from hvdgluon.estimator import CheckpointHandler, EarlyStoppingHandler, Estimator, MetricHandler

EPOCHS, BATCHES = 12, 3  # 19 samples are 8, 8 and 3, and the ranks' last batches differ.
STOPS = {"inside an epoch": 4, "at an epoch's last batch": 6, "in validation": "after 6"}


def dataset(seed, length):
    random = np.random.RandomState(seed)
    features = random.randn(length, 4).astype("float32")
    return gluon.data.ArrayDataset(features, (features + random.randn(length, 4)).argmax(axis=1))


class Recorder(stock.BatchEnd, stock.EpochEnd, logging.Handler):
    priority = -3000  # Before the step, and before validation.

    def __init__(self, sigterm_at):
        super().__init__()
        self.sigterm_at, self.batches, self.lines = sigterm_at, 0, []

    def batch_end(self, estimator, *args, **kwargs):
        self.batches += 1
        if self.batches == self.sigterm_at and hg.init().rank == 1:
            signal.raise_signal(signal.SIGTERM)

    def epoch_end(self, estimator, *args, **kwargs):
        if self.sigterm_at == f"after {self.batches}" and hg.init().rank == 1:
            signal.raise_signal(signal.SIGTERM)

    def emit(self, record):
        self.lines.append(record.getMessage())


def fit(kind=Estimator, *, plain=False, early=False, target=None, sigterm_at=None, **options):
    net = gluon.nn.Dense(4)
    net.initialize(mx.init.Zero())
    trainer_kind = gluon.Trainer if plain else hg.Trainer
    trainer = trainer_kind(net.collect_params(), "sgd", {"learning_rate": 0.5, "momentum": 0.9})
    data, held_out = dataset(0, 19), dataset(1, options.pop("held_out", 15))
    if plain:
        train, validation = gluon.data.DataLoader(data, 8), gluon.data.DataLoader(held_out, 4)
    else:
        train, validation = hg.DataLoader(data, global_batch_size=8), hg.DataLoader(held_out, 2)
    estimator = kind(net, gluon.loss.SoftmaxCrossEntropyLoss(), trainer=trainer)
    handlers = [recorder := Recorder(sigterm_at)]
    estimator.logger.handlers = [recorder]
    if target:
        handlers.append(CheckpointHandler(target, train, epoch_period=5))
    if early:
        early_kind = stock.EarlyStoppingHandler if plain else EarlyStoppingHandler
        handlers.append(early_kind(estimator.val_metrics[1], patience=3, mode="min"))
    if options.pop("reduce", False):
        reduce = [MetricHandler(estimator.val_metrics)]
        validate = stock.ValidationHandler(validation, estimator.evaluate, event_handlers=reduce)
        handlers += [MetricHandler(estimator.train_metrics), validate]
    estimator.fit(train, validation, event_handlers=handlers, **options or {"epochs": EPOCHS})
    stopping._requested = False  # The next run stands for a new process.
    return {
        "weights": net.weight.data().asnumpy(),
        "metrics": [metric.get()[1] for metric in estimator.train_metrics + estimator.val_metrics],
        "batches": recorder.batches,
        "log": recorder.lines,
    }


def fit_every_case(folder):
    results = {
        "three lines": fit(stock.Estimator),
        "handlers": fit(stock.Estimator, reduce=True),
        "ours": fit(),
        "one held out": fit(held_out=1),
        "early, Gluon's": fit(stock.Estimator, early=True),
        "early": fit(early=True),
        "sigterm": fit(sigterm_at=4),
        "sigterm, Gluon's": fit(stock.Estimator, early=True, sigterm_at=4),
        "batches": [fit(target=folder / "batches", batches=count) for count in (4, 9)],
    }
    for name, batch in STOPS.items():
        results[name] = fit(early=True, target=folder / name, sigterm_at=batch)
    for sigterm_at in (7, None):
        results["same size"] = fit(stock.Estimator, target=folder / "same", sigterm_at=sigterm_at)
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("estimator")


@pytest.fixture(scope="module")
def ranks(folder):
    env = {"HVDGLUON_GRACE_SECONDS": "120"}
    return hg.spawn(fit_every_case, 2, args=(folder,), env=env, timeout=120)


def reference(**options):
    return fit(stock.Estimator, plain=True, **options)


def assert_same(result, expected, *names):
    assert expected["weights"].any()
    for name in ("weights", *names):
        np.testing.assert_allclose(result[name], expected[name], rtol=1e-4, atol=1e-5)


def test_fit_takes_one_processs_steps_and_has_its_metrics(ranks):
    expected, with_one = reference(), reference(held_out=1)
    for results in ranks:
        assert_same(results["three lines"], expected, "batches")
        assert_same(results["handlers"], expected, "metrics")
        assert_same(results["ours"], expected, "metrics")
        assert_same(results["one held out"], with_one, "metrics")
    assert f"validation accuracy: {expected['metrics'][2]:.4f}" in ranks[0]["ours"]["log"][-3]
    assert ranks[1]["ours"]["log"] == []


def test_all_ranks_stop_early_where_one_process_does(ranks):
    expected = reference(early=True)
    assert 6 < expected["batches"] < EPOCHS * BATCHES
    for results in ranks:
        assert_same(results["early"], expected, "batches")
        assert_same(results["early, Gluon's"], expected, "batches")


def test_sigterm_to_one_rank_stops_all(ranks):
    expected = reference(batches=4)
    for results in ranks:
        assert_same(results["sigterm"], expected, "batches")
        assert_same(results["sigterm, Gluon's"], expected, "batches")


def test_resuming_at_the_same_size_is_exact(ranks):
    for results in ranks:
        assert results["same size"]["batches"] == EPOCHS * BATCHES - 7
        np.testing.assert_array_equal(results["same size"]["weights"], results["ours"]["weights"])
        assert [run["batches"] for run in results["batches"]] == [4, 5]
        assert_same(results["batches"][1], reference(batches=9))


@pytest.mark.parametrize("name", STOPS)
def test_resuming_at_another_size_keeps_early_stopping(ranks, folder, name):
    expected, resumed = reference(early=True), fit(early=True, target=folder / name)
    assert ranks[0][name]["batches"] + resumed["batches"] == expected["batches"]
    assert_same(resumed, expected, "metrics")
    assert any(line.startswith("[Epoch 1] Begin") for line in resumed["log"][:4])

    again = fit(early=True, target=folder / name)
    assert again["batches"] == 0
    assert_same(again, expected)
    with pytest.raises(UsageError, match="is finished"):
        fit(stock.Estimator, early=True, target=folder / name)


def test_mistakes_name_their_cure(tmp_path):
    net, loss = gluon.nn.Dense(4, in_units=4), gluon.loss.SoftmaxCrossEntropyLoss()
    net.initialize()
    with pytest.raises(UsageError, match=r"hvdgluon\.Trainer"):
        Estimator(net, loss)
    estimator = Estimator(net, loss, trainer=hg.Trainer(net.collect_params(), "sgd"))
    loader = hg.DataLoader(dataset(0, 8), 4)
    for handler in (
        stock.CheckpointHandler(str(tmp_path)),
        stock.EarlyStoppingHandler(estimator.val_metrics[0], mode="max"),
        stock.MetricHandler(estimator.train_metrics),
    ):
        with pytest.raises(UsageError, match=f"Use hvdgluon.estimator.{type(handler).__name__}"):
            estimator.fit(loader, epochs=1, event_handlers=handler)
    with pytest.raises(UsageError, match=r"hvdgluon\.DataLoader"):
        CheckpointHandler(tmp_path, gluon.data.DataLoader(dataset(0, 8), 4))
    with pytest.raises(UsageError, match="batch_period"):
        CheckpointHandler(tmp_path, loader, batch_period=0)
    hg.save_checkpoint(tmp_path, net, estimator.trainer, loader)
    with pytest.raises(UsageError, match="a target of its own"):
        estimator.fit(loader, epochs=1, event_handlers=CheckpointHandler(tmp_path, loader))
