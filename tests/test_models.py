import subprocess
import sys
from types import SimpleNamespace

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon

from hvdgluon.data.datasets import load_data
from hvdgluon.errors import UsageError
from hvdgluon.models import build_model, paced, rank_dependent_layers, usual_shape

USER_MODELS = """
from mxnet import init
from mxnet.gluon import nn
def sized(classes, shape): return nn.Dense(classes, in_units=shape[0])
def preset():
    net = nn.Dense(3, in_units=4)
    net.initialize(init.Constant(7))
    return net
def dropping(classes):
    net = nn.Sequential()
    net.add(nn.Dropout(0.5), nn.Dense(classes))
    return net
def too_wide(): return nn.Dense(5)
def misfit(): return nn.Dense(3, in_units=9)
def demanding(depth): return nn.Dense(3)
def nothing(): pass
"""


@pytest.fixture
def user_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "own_models.py").write_text(USER_MODELS)
    return tmp_path / "own_models.py"


def weights(net):
    return [param.data().asnumpy() for param in net.collect_params().values()]


@pytest.mark.parametrize(
    ("name", "widths"), [("mlp", [256, 128, 100]), ("deep", [64] * 50), ("wide", [2048] * 3)]
)
def test_dense_models_have_their_documented_widths(name, widths):
    net = build_model(name, (1, 8, 8), 7)
    assert [len(array) for array in weights(net) if array.ndim == 2] == [*widths, 7]


def test_the_seed_alone_decides_the_weights():
    first, again, other = (weights(build_model("mlp", (4,), 2, seed=s))[0] for s in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *(("cnn", shape) for shape in [(1, 8, 8), (784,), (3, 70, 45)]),
        *(("lstm", shape) for shape in [(64,), (3, 4, 5), (6, 20)]),
        *(("cifar_resnet20_v1", shape) for shape in [(1, 8, 8), (1, 28, 28), (3, 32, 32)]),
    ],
)
def test_image_models_learn_a_batch(name, shape):
    net = build_model(name, shape, 4)
    x, y = mx.nd.random.normal(shape=(8, *shape)), mx.nd.arange(8) % 4
    trainer = gluon.Trainer(net.collect_params(), "adam")
    losses = []
    for _ in range(6):
        with autograd.record():
            loss = gluon.loss.SoftmaxCrossEntropyLoss()(net(x), y)
        loss.backward()
        trainer.step(8)
        losses.append(loss.mean().asscalar())
    assert losses[-1] < 0.9 * losses[0]
    assert rank_dependent_layers(net) == (["batch norm"] if "resnet" in name else [])


@pytest.mark.parametrize(
    ("name", "depth", "dominant"),
    [
        ("paced", 8, None),
        ("paced-4", 4, None),
        ("paced-32", 32, None),
        ("paced-first", 8, 0),
        ("paced-4-last", 4, -1),
    ],
)
def test_paced_models_sleep_as_long_and_weigh_as_much(monkeypatch, name, depth, dominant):
    slept = []
    monkeypatch.setattr(paced, "time", SimpleNamespace(sleep=slept.append))
    net = build_model(name, usual_shape(name), 10)
    slept.clear()
    with autograd.record():
        scores = net(mx.nd.ones((2, *usual_shape(name))))
    scores.backward()
    mx.nd.waitall()
    assert slept == pytest.approx([0.2 / depth] * depth + [0.4 / depth] * depth)
    sizes = [array.size for array in weights(net) if array.ndim == 2]
    assert (len(sizes), sum(sizes)) == (depth, pytest.approx(8 * 256 * 256, rel=0.01))
    if dominant is None:
        assert len(set(sizes)) == 1
    else:
        assert sizes[dominant] / sum(sizes) == pytest.approx(0.75, abs=0.01)
    assert all(param.grad().norm() > 0 for param in net.collect_params().values())


@pytest.mark.parametrize(
    ("name", "rows", "storage"),
    [
        ("recommender", 100_000, ("default", "row_sparse")),
        ("recommender-1K-dense", 1000, ("default", "default")),
        ("recommender-50-row-sparse", 50, ("row_sparse", "row_sparse")),
    ],
)
def test_the_recommender_has_a_table_for_each_id(name, rows, storage):
    tables = [table.weight for table in build_model(name, (3,), 2).tables]
    assert [(t.shape, (t._stype, t._grad_stype)) for t in tables] == [((rows, 16), storage)] * 3


def test_the_recommender_learns_the_ratings():
    data = load_data("ratings")
    x, y, test_x, test_y = (
        mx.nd.array(np.stack(part))
        for split in (data.train, data.test)
        for part in zip(*(split[index] for index in range(len(split))), strict=True)
    )
    net = build_model("recommender", data.shape, data.classes)
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.3})
    for start in range(0, len(x), 64):
        with autograd.record():
            scores = net(x[start : start + 64])
            loss = gluon.loss.SoftmaxCrossEntropyLoss()(scores, y[start : start + 64])
        loss.backward()
        trainer.step(64)
    assert 0.4 < test_y.mean() < 0.6
    assert (net(test_x).argmax(1) == test_y).mean() > 0.7


@pytest.mark.parametrize("name", ["squeezenet1.1", "resnet18_v1b_0.89"])
def test_a_model_with_fixed_inputs_or_outputs_is_fitted_to_the_data(name):
    assert build_model(name, (1, 8, 8), 4)(mx.nd.ones((3, 1, 8, 8))).shape == (3, 4)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("cifar_resnet20v1", (1, 8, 8), "Did you mean cifar_resnet20_v1"),
        ("mpl", (4,), "Did you mean mlp"),
        ("yolo3_darknet53_voc", (1, 8, 8), "not an image classifier"),
        ("resnet50_v1b_kinetics400", (1, 8, 8), "not an image classifier"),
        ("cnn", (13,), "needs images"),
        ("paced-1", (4,), "a depth from 2"),
        ("paced-middle", (4,), "paced-last"),
        ("recommender-17M", (1,), "up to 16M"),
        ("recommender-sparse", (1,), "row-sparse or dense"),
        ("recommender", (1, 8, 8), "Use --data ratings"),
    ],
)
def test_a_bad_name_gets_advice(name, shape, message):
    with pytest.raises(UsageError, match=message):
        build_model(name, shape, 3)


def test_the_user_s_model(user_file):
    assert weights(build_model(f"{user_file}:sized", (4,), 3))[0].shape == (3, 4)
    assert (weights(build_model(f"{user_file}:preset", (4,), 3))[0] == 7).all()
    assert rank_dependent_layers(build_model(f"{user_file}:dropping", (4,), 3)) == ["dropout"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("too_wide", r"End it with Dense\(3\)"),
        ("misfit", r"cannot take samples of shape \(4,\)"),
        ("demanding", "depth"),
        ("nothing", "Return a gluon.Block"),
    ],
)
def test_a_bad_user_model_names_its_fault(user_file, function, message):
    with pytest.raises(UsageError, match=message):
        build_model(f"{user_file}:{function}", (4,), 3)


def test_built_in_models_do_not_load_gluoncv():
    code = "import sys, hvdgluon.models as m; m.build_model('cnn', (64,), 2); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60).split()
    assert "mxnet" in loaded
    assert "gluoncv" not in loaded
