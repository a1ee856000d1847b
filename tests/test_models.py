import subprocess
import sys

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon

from hvdgluon.errors import UsageError
from hvdgluon.models import build_model, rank_dependent_layers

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
    assert rank_dependent_layers(net) == ([] if name == "cnn" else ["batch norm"])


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
