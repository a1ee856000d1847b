"""`hvdgluon check` on scripts with planted mistakes, and on correct ones."""

import json
import subprocess

import pytest
from scripts import line_of, write

from hvdgluon.tools.measure.check.findings import _multiplied

pytestmark = pytest.mark.system

ACCUMULATE = {
    "before": 'params.setattr("grad_req", "add")',
    "step": "if i % 2: trainer.step(2 * len(x) * size); params.zero_grad()",
}
TIME_MAJOR = {
    "layers": "gluon.rnn.LSTM(4), nn.HybridLambda(lambda F, h: F.mean(h, axis=0))",
    "each": "x = x.T.expand_dims(2)",
    "count": "x.shape[1] * size",
}
OWN_LOSS = """
class Own(nn.HybridBlock):
    def hybrid_forward(self, F, scores, y):
        return -F.mean(F.pick(F.log_softmax(scores), y))
loss_function = Own()
loss_function.hybridize()"""
GAN = """
generator = nn.Dense(6)
generator.initialize()
hvd.broadcast_parameters(generator.collect_params(), root_rank=0, prefix="g")
second = hvd.DistributedTrainer(generator.collect_params(), "adam", prefix="g")
def train_generator(n):
    with autograd.record():
        loss = loss_function(net(generator(nd.random.normal(shape=(n, 4)))), nd.zeros(n))
    loss.backward()
    second.step({count})"""
MEAN = "loss_function(net(x), y).mean()"
DROPOUT = 'nn.Dense(10, "tanh"), nn.Dropout(0.5)'


def check(folder, *options):
    command = ["hvdgluon", "check", *options, "--", "python", "train.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def outcome(folder, steps=6):
    done = check(folder, "--json", f"--steps={steps}")
    found = json.loads(done.stdout)
    assert (found["format"], found["error"]) == (1, None)
    assert done.returncode == bool(found["findings"])
    return found


CORRECT = {
    "a summed loss, and a rate scaled on purpose": (
        "horovod",
        {
            "loss": "loss_function(net(x), y).sum()",
            "optimizer": '"sgd", {"learning_rate": .01 * size}',
        },
    ),
    "a mean loss of a fixed global batch": (
        "horovod",
        {"loss": MEAN, "count": 1, "batch": "16 // size"},
    ),
    "a hybridized mean loss": ("horovod", {"before": OWN_LOSS, "count": 1, "batch": "16 // size"}),
    "a mean loss and the workers": ("kvstore", {"loss": MEAN, "count": "size"}),
    "a sum that nothing divides": ("kvstore", {"count": 1, "optimizer": '"sgd"'}),
    "a loss divided by the workers": ("kvstore", {"loss": f"{MEAN} / size", "count": 1}),
    "a rate that makes up for the sum": (
        "kvstore",
        {"count": "len(x)", "optimizer": '"sgd", {"learning_rate": 0.1 / size}'},
    ),
    "a total that is written in": ("kvstore", {"count": 16}),
    "an operator that sums over the batch": (
        "horovod",
        {"loss": "nd.softmax_cross_entropy(net(x), y)", "batch": "16 // size"},
    ),
    "dropout that is switched off": (
        "horovod",
        {"layers": DROPOUT, "loss": "autograd.set_training(False) * 0 + loss_function(net(x), y)"},
    ),
    "time-major batches": ("kvstore", TIME_MAJOR),
    "accumulation by hand": ("kvstore", ACCUMULATE),
    "gradients scaled by hand": (
        "kvstore",
        {"step": "[p.grad().__imul__(1 / size) for p in params.values()]; trainer.step(len(x))"},
    ),
    "our accumulation, uneven batches and dropout": (
        "hvdgluon",
        {
            "trainer": 'trainer = hg.Trainer(params, "adam", accumulate=2)',
            "batch": "3 + 5 * rank",
            "layers": DROPOUT,
        },
    ),
    "global batches, cut by rank": (
        "horovod",
        {
            "dataset": "dataset",
            "each": "x, y = (x + nd.random.normal(shape=x.shape))[rank::size], y[rank::size]",
        },
    ),
}


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_script_is_not_accused(name, tmp_path):
    kind, changes = CORRECT[name]
    write(tmp_path, kind, **changes)
    found = outcome(tmp_path)
    assert (found["findings"], found["step_scale"]) == ([], 1)


# The kind of script, its changes, the step scale, and for each finding: kind, line and cure.
MISTAKES = {
    "the root of a mean, on one iterator with noise of each rank's own": (
        "kvstore",
        {
            "before": "loader = [(0, 0)] * 8; data = mx.io.NDArrayIter(features, labels, 8)",
            "each": "b = next(data); x, y = b.data[0] + rank / 100, b.label[0]",
            "loss": f"{MEAN}.sqrt()",
            "count": 1,
        },
        2,
        [
            ("step-size", "trainer.step", "+ trainer.step(store.num_workers)"),
            ("same-data", "next(data)", "data[store.rank::store.num_workers]"),
        ],
    ),
    "the total on Horovod, without a broadcast": (
        "horovod",
        {
            "count": "len(x) * hvd.size()",
            "seed": "rank",
            "trainer": 'trainer = hvd.DistributedTrainer(params, "sgd")',
        },
        0.5,
        [
            ("step-size", "trainer.step", "+ trainer.step(len(x))"),
            ("replicas-differ", "DistributedTrainer", "hvd.broadcast_parameters("),
        ],
    ),
    "one worker's batch on the kvstore, and ignored settings": (
        "kvstore",
        {
            "count": "len(x)",
            "before": "net[0].bias.lr_mult = 2",
            "each": "i == 3 and trainer.set_learning_rate(0.01)",
        },
        2,
        [
            ("step-size", "trainer.step", "+ trainer.step(len(x) * store.num_workers)"),
            ("ignored-setting", "lr_mult", "hg.KVStoreTrainer("),
            ("ignored-setting", "set_learning_rate", "from 0.1 to 0.01"),
        ],
    ),
    "a mean loss on the kvstore, with one seed for dropout": (
        "kvstore",
        {"loss": MEAN, "count": 1, "layers": DROPOUT},
        2,
        [
            ("step-size", "trainer.step", "+ trainer.step(store.num_workers)"),
            ("same-noise", "net(x)", "+ mx.random.seed(1 + store.rank)"),
        ],
    ),
    "a fixed total in our trainer, and no sharding": (
        "hvdgluon",
        {"batch": "16 // size", "count": 16, "dataset": "dataset"},
        0.5,
        [
            ("step-size", "trainer.step", "+ trainer.step(16 / job.size)"),
            ("same-data", "DataLoader", "+ hg.DataLoader(dataset, 16 // size)"),
        ],
    ),
    "equal batches behind augmentation, and a rate on rank 0": (
        "horovod",
        {
            "dataset": "dataset.transform_first(lambda x: x + np.float32(rank))",
            "each": "i == 2 and rank == 0 and trainer.set_learning_rate(0.01)",
        },
        1,
        [
            ("replicas-differ", "trainer.step", "After update 3"),
            ("same-data", "DataLoader", ".shard(hvd.size(), hvd.rank())"),
        ],
    ),
    "a GAN's second trainer, and its noise": (
        "horovod",
        {"before": GAN.format(count="n * size"), "step": "trainer.step(8); train_generator(8)"},
        0.5,
        [
            ("step-size", "second.step", "+ second.step(n * size / hvd.size())"),
            ("same-noise", "nd.random.normal", "mx.random.seed(1 + hvd.rank())"),
        ],
    ),
    "a trainer that was not given the store": (
        "kvstore",
        {"trainer": 'trainer = gluon.Trainer(params, "sgd")'},
        None,
        [("replicas-differ", "gluon.Trainer", "+ gluon.Trainer(params, 'sgd', kvstore=store)")],
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_planted_mistake_is_found_with_its_line_and_cure(name, tmp_path):
    kind, changes, scale, expected = MISTAKES[name]
    path = write(tmp_path, kind, **changes)
    found = outcome(tmp_path)
    assert [finding["kind"] for finding in found["findings"]] == [kind for kind, *_ in expected]
    assert found["step_scale"] == scale
    for finding, (_, line, cure) in zip(found["findings"], expected, strict=True):
        assert finding["message"].startswith(f"train.py:{line_of(path, line)}: ")
        assert cure in finding["message"]


def test_the_text_gives_the_factor_at_the_real_size(tmp_path):
    write(tmp_path, "kvstore", count="len(x)", after_epoch="trainer.set_learning_rate(0.01)")
    done = check(tmp_path, "-n", "32")
    assert done.returncode == 1
    for words in (
        "2 mistakes",
        "is double",
        "With 32 workers it is 32 times",
        "ignores the change",
    ):
        assert words in done.stdout


def test_it_says_when_it_cannot_tell_and_what_it_saw(tmp_path):
    write(
        tmp_path,
        "kvstore",
        before=OWN_LOSS,
        count=1,
        each="i > 99 and trainer.set_learning_rate(1)",
    )
    found = outcome(tmp_path)
    assert (found["step_scale"], found["findings"]) == (None, [])
    notes = "\n".join(found["notes"])
    for words in ("Cannot tell", "it got 1 and 1, for 8 and 8", "the stock kvstore will ignore it"):
        assert words in notes


@pytest.mark.parametrize(
    ("kind", "changes", "status", "words"),
    [
        ("plain", {}, 0, "Split over 2 workers: hybridsequential0"),
        ("plain", {"epochs": 0}, 1, "ended without a step"),
        ("async", {}, 0, "an update of its own"),
        (
            "kvstore",
            {"each": "assert size == 1 or rank or i < 2, 'mine'"},
            1,
            "AssertionError: mine",
        ),
    ],
)
def test_a_script_that_cannot_be_judged_gets_the_reason(kind, changes, status, words, tmp_path):
    write(tmp_path, kind, **changes)
    done = check(tmp_path, "--steps=4")
    assert (done.returncode, words in done.stdout) == (status, True), done.stdout
    assert "hvdgluon-watch" not in done.stdout


def test_bad_arguments_are_refused_at_once(tmp_path):
    assert "There is no script train.py" in check(tmp_path).stderr
    assert check(tmp_path, "--steps=0").returncode == 2


@pytest.mark.parametrize(
    ("given", "divide", "right"),
    [
        ("a + b", False, "(a + b) * n"),
        ("n * b", True, "b"),
        ("b // n", False, "b"),
        ("b", True, "b / n"),
    ],
)
def test_the_corrected_argument_keeps_its_meaning(given, divide, right):
    assert _multiplied(given, "n", divide) == right
