"""Values and optimizer state survive being stored, and bad files are refused."""

import collections
import io
import json
import zipfile

import mxnet as mx
import numpy as np
import pytest
from conformance.skips import Delegating
from conformance.world import ADAM, backward, batches, mlp, weights
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from paths import SAMPLES

import hvdgluon as hg
from hvdgluon.optim import attributes
from hvdgluon.storage import archive, codec

keys = st.text(max_size=4) | st.just("$") | st.integers() | st.tuples(st.integers(), st.none())
leaves = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.binary()
    | arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
    | st.floats(width=32).map(np.float32)
)
values = st.recursive(
    leaves,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=8,
)


def comparable(value):
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, dict):
        return [(key, comparable(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [comparable(item) for item in value]
    return repr(value)


@given(values)
def test_values_survive_bytes_and_archives(value):
    assert comparable(codec.from_bytes(codec.to_bytes(value))) == comparable(value)
    file = io.BytesIO()
    archive.write(file, "test", 1, archive.flatten({"value": value}))
    assert comparable(archive.read(file, "test", 1, "file")[0]["value"]) == comparable(value)


def test_attributes_of_a_users_optimizer_survive():
    def build():
        optimizer = mx.optimizer.SGD()
        optimizer.recent = collections.deque(maxlen=2)
        optimizer.seen = collections.defaultdict(int)
        optimizer.random = np.random.RandomState(0)
        optimizer.shape = lambda x: x
        return optimizer

    source, target = build(), build()
    source.recent.extend([1.0, 2.0])
    source.seen["a"] += 3
    source.random.rand(5)
    snapshot = codec.from_bytes(codec.to_bytes(attributes.capture(source, ["param_dict"])))
    attributes.assign(attributes.prepare(target, snapshot))
    target.recent.append(3.0)
    assert list(target.recent) == [2.0, 3.0]
    assert (target.seen["a"], target.seen["b"], target.shape(4)) == (3, 0, 4)
    assert target.random.rand() == source.random.rand()


def trainer_after(steps, optimizer=ADAM, **shape):
    net = mlp(**shape)
    net.initialize(mx.init.Constant(0.1))
    trainer = hg.Trainer(net.collect_params(), *optimizer)
    for x, y in batches([8] * steps):
        backward(net, x, y)
        trainer.step(8)
    return net, trainer


def test_an_optimizer_inside_a_users_own_resumes(tmp_path):
    net, trainer = trainer_after(3, (Delegating(), None))
    trainer.save_states(tmp_path / "states")
    other, resumed = trainer_after(0, (Delegating(), None))
    resumed.load_states(tmp_path / "states")
    pairs = zip(other.collect_params().values(), weights(net), strict=True)
    for parameter, values in pairs:
        parameter.set_data(values)
    for own_net, own_trainer in ((net, trainer), (other, resumed)):
        backward(own_net, *batches([8])[0])
        own_trainer.step(8)
    assert all(map(np.array_equal, weights(net), weights(other)))


@pytest.mark.filterwarnings("error")
def test_a_schedulers_reference_to_its_optimizer_is_not_followed():
    optimizer = mx.optimizer.SGD(lr_scheduler=mx.lr_scheduler.FactorScheduler(1, 0.5))
    optimizer.lr_scheduler.optimizer = optimizer
    scheduler = attributes.capture(optimizer)["attributes"]["lr_scheduler"]
    assert attributes.class_name(scheduler["attributes"]["optimizer"]) == "code"


def test_states_file_of_format_1_still_loads(tmp_path):
    net, trainer = trainer_after(3)
    _, resumed = trainer_after(0)
    resumed.load_states(SAMPLES / "states-1.zip")
    assert resumed.optimizer.num_update == 3
    trainer.save_states(tmp_path / "straight")
    resumed.save_states(tmp_path / "resumed")
    straight, loaded = np.load(tmp_path / "straight"), np.load(tmp_path / "resumed")
    assert len(straight.files) == 1 + 2 * len(weights(net))
    for name in set(straight.files) - {"manifest.json"}:
        np.testing.assert_allclose(loaded[name], straight[name], atol=1e-6)


def test_bad_states_files_are_refused_and_change_nothing(tmp_path):
    good = tmp_path / "good"
    trainer_after(2)[1].save_states(good)
    data = bytearray(good.read_bytes())
    (tmp_path / "cut").write_bytes(data[:-200])
    data[data.rindex(b"\x93NUMPY") + 130] ^= 1
    (tmp_path / "flipped").write_bytes(data)
    with zipfile.ZipFile(tmp_path / "newer", "w") as newer:
        newer.writestr("manifest.json", json.dumps({"kind": "optimizer state", "format": 99}))
    for name, trainer, message in [
        ("cut", trainer_after(1)[1], "damaged"),
        ("flipped", trainer_after(1)[1], "damaged"),
        ("newer", trainer_after(1)[1], "format 99.*Upgrade"),
        ("good", trainer_after(1, ("sgd", {}))[1], "Adam.*SGD"),
        ("good", trainer_after(1, hidden=(10, 8))[1], r"another model.*\(7, 10\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            trainer.load_states(tmp_path / name)
        assert trainer.optimizer.num_update == 1
