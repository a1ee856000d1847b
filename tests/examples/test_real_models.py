"""The examples take the steps of one process on gluon.Trainer, alone and on both engines."""

import contextlib
import importlib
import io
import re
import runpy
import sys
from unittest import mock

import numpy as np
import pytest
from mxnet import gluon
from paths import ROOT
from PIL import Image

import hvdgluon as hg
from hvdgluon.storage import codec

pytestmark = pytest.mark.system

EXPERIMENTS = ROOT / "experiments"
TEXT = "Ünïcode → the quick brown fox jumps over the lazy dog.\n"
DETECT = ["--size=32", "--width=4", "--epochs=1", "--no-flip"]
NORMALISED_NET = """\
from mxnet.gluon import nn

def build(classes):
    net = nn.HybridSequential()
    net.add(nn.Conv2D(4, 3, use_bias=False), nn.BatchNorm(), nn.Dense(classes))
    return net
"""


@pytest.fixture(autouse=True)
def _examples_are_importable(monkeypatch):
    monkeypatch.syspath_prepend(str(EXPERIMENTS))


def annotation(*objects):
    entries = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
        f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
        for name, x, y, right, bottom in objects
    )
    return f"<annotation>{entries}</annotation>"


def write_voc(folder):
    """As people keep one: mixed types and case, Windows lists, and images without objects."""
    for part in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (folder / part).mkdir(parents=True)
    random = np.random.default_rng(0)
    for i in range(8):
        pixels = random.integers(0, 256, (40, 50 + i, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"JPEGImages/img {i}.{('jpg', 'JPG', 'png')[i % 3]}")
        objects = [("Stop Sign", 0, 0, 20 + i, 21), ("50", 25, 11, 45, 30 + i)][: (2, 0, 1)[i % 3]]
        (folder / f"Annotations/img {i}.xml").write_text(annotation(*objects))
    for split, numbers in (("train", range(6)), ("val", (6, 7))):
        lines = "".join(f"img {i}\r\n" for i in numbers)
        (folder / f"ImageSets/Main/{split}.txt").write_text(f"\ufeff{lines}\r\n")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("real_models")


@pytest.fixture(scope="module")
def cases(folder):
    """A few steps each. Two ranks split the batches of 5 unevenly."""
    (folder / "text.txt").write_text(TEXT * 6)
    pixels = np.random.default_rng(0).integers(0, 256, (12, 8, 8), np.uint8)
    np.savez(folder / "images.npz", x=pixels, y=np.arange(12) % 2)
    (folder / "normalised.py").write_text(NORMALISED_NET)
    shapes = ["detect", *DETECT, "--shapes=15", "--batch-size=5"]
    common = ["--epochs=1", "--batch-size=5"]
    return {
        "shapes": shapes,
        "step-one": [*shapes, "--step-one"],
        # A rank has one image, at times without an object.
        "voc": ["detect", *DETECT, f"--voc={write_voc(folder / 'voc')}", "--batch-size=2"],
        "text": [
            *("language_model", *common, f"--text={folder / 'text.txt'}", "--bptt=6"),
            *("--width=8", "--dropout=0", "--lr=1", "--clip-norm=0.1"),
        ],
        "classifier": [
            *("train", *common, f"--data={folder / 'images.npz'}", "--optimizer=sgd"),
            *(f"--model={folder / 'normalised.py'}:build", "--sync-batch-norm"),
        ],
        "gan": ["gan", *common, f"--data={folder / 'images.npz'}", "--width=2", f"--out={folder}"],
    }


class StockTrainer(gluon.Trainer):
    should_stop = False

    def __init__(self, *arguments, clip_norm=None, accumulate=1, compression=None):
        super().__init__(*arguments)
        self.clip_norm = clip_norm

    def step(self, count):
        if self.clip_norm:
            gradients = [parameter.grad() for parameter in self._params]
            limit = self.clip_norm * count
            assert gluon.utils.clip_global_norm(gradients, limit) > limit
        super().step(count)

    def flush(self):
        pass


def run_example(command, make_trainer):
    """Returns the output, and each trainer's weights before its first step and at the end."""
    trained = []

    def weights(params):
        # Backward may still run, and asnumpy() on a transposed convolution's weight then crashes.
        return np.concatenate([codec.read(each.data()).ravel() for each in params.values()])

    def watched(params, *arguments, **options):
        trainer = make_trainer(params, *arguments, **options)
        step = trainer.step

        def first_step(count):
            learned = {name: each for name, each in params.items() if each.grad_req != "null"}
            trained.append((learned, weights(learned)))
            trainer.step = step
            step(count)

        trainer.step = first_step
        return trainer

    example = importlib.import_module(command[0])
    with (
        mock.patch.object(sys, "argv", command),
        mock.patch.object(hg, "Trainer", watched),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        example.train(example.parse_arguments())
    return output.getvalue(), [(start, weights(params)) for params, start in trained]


def run_examples(cases, **options):
    def make_trainer(*arguments, **more):
        return trainer_class(*arguments, **more, **options)

    trainer_class = hg.Trainer
    with mock.patch.object(sys, "path", [str(EXPERIMENTS), *sys.path]):
        return {name: run_example(command, make_trainer) for name, command in cases.items()}


@pytest.fixture(scope="module")
def reference(cases):
    """In one process, GluonCV's own recipe is step(1)."""
    commands = cases | {name: [*cases[name], "--step-one"] for name in ("shapes", "voc")}
    with mock.patch.object(hg, "Trainer", StockTrainer):
        return run_examples(commands)


def run_on_engine(cases):
    return run_examples(cases, shared_memory=False)


@pytest.fixture(scope="module", params=["alone", "horovod", "kvstore"])
def ranks(request, cases):
    if request.param == "alone":
        return [run_examples(cases)]
    return hg.spawn(run_on_engine, 2, request.param, args=(cases,), timeout=200)


def error_of(run, expected):
    """The distance from the reference's weights, over the distance that those moved."""
    errors = []
    for (start, end), (expected_start, expected_end) in zip(run[1], expected[1], strict=True):
        np.testing.assert_array_equal(start, expected_start)
        moved = np.linalg.norm(expected_end - expected_start)
        assert moved > 0.01
        errors.append(np.linalg.norm(end - expected_end) / moved)
    return max(errors)


def figures(output):
    return [float(figure) for figure in re.findall(r"\d+\.\d+", output.splitlines()[-1])]


@pytest.mark.parametrize("case", ["shapes", "voc", "text", "gan", "classifier"])
def test_it_takes_the_steps_of_the_reference_and_reports_its_figures(case, ranks, reference):
    assert error_of(ranks[0][case], reference[case]) < 1e-4
    assert figures(reference[case][0])
    assert figures(ranks[0][case][0]) == pytest.approx(figures(reference[case][0]), abs=2e-3)
    for other in ranks[1:]:
        assert error_of(other[case], ranks[0][case]) == 0
        assert other[case][0] == ""


def test_step_one_after_the_ssd_loss_is_right_only_alone(ranks, reference):
    error = error_of(ranks[0]["step-one"], reference["step-one"])
    if len(ranks) == 1:
        assert error < 1e-4
    else:
        assert error > 0.01
        assert "times the weight that one process gives it" in ranks[0]["step-one"][0]


def test_the_gan_writes_its_samples(reference, folder):
    with Image.open(folder / "samples.png") as grid:
        assert grid.size == (256, 256)


def test_each_row_of_a_batch_continues_the_text():
    loader = importlib.import_module("language_model").make_loader(np.arange(100), 3, 4)
    x, y = (np.hstack([part.asnumpy() for part in parts]) for parts in zip(*loader, strict=True))
    assert x.tolist() == np.arange(96).reshape(3, 32).tolist()
    assert (y == x + 1).all()


def test_a_text_saved_on_windows_is_the_same_text(tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert importlib.import_module("language_model").read_text(tmp_path / "text") == TEXT


def test_a_voc_folder_keeps_every_box_and_is_split_without_lists(tmp_path):
    read_voc = importlib.import_module("detection_data").read_voc
    data, held_out = read_voc(write_voc(tmp_path))
    assert data.classes == held_out.classes == ["50", "stop sign"]
    assert [len(label) for _, label in data] == [2, 0, 1, 2, 0, 1]
    assert data[0][1].tolist() == [[-1, -1, 19, 20, 1, 0], [24, 10, 44, 29, 0, 0]]
    assert [image.shape[1] for image, _ in held_out] == [56, 57]
    for path in tmp_path.glob("ImageSets/Main/*"):
        path.unlink()
    assert [image.shape[1] for image, _ in read_voc(tmp_path)[1]] == [50, 55]


def refusal(script, *arguments):
    with (
        mock.patch.object(sys, "argv", [script, *map(str, arguments)]),
        pytest.raises(SystemExit) as exited,
    ):
        runpy.run_path(str(EXPERIMENTS / script), run_name="__main__")
    (line,) = str(exited.value).splitlines()
    return line


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("Annotations/img 2.xml", "<annotation>", "img 2.xml is not a VOC annotation"),
        ("Annotations/img 2.xml", annotation(("cat", 9, 1, 5, 8)), "xmin < xmax"),
        ("Annotations/img 6.xml", annotation(), "needs labelled objects"),
        ("JPEGImages/img 0.jpg", "<html>", "img 0.jpg"),
        ("ImageSets/Main/val.txt", "absent", "no JPEG or PNG named 'absent'"),
    ],
)
def test_a_bad_voc_file_is_named(name, content, message, tmp_path):
    (write_voc(tmp_path) / name).write_text(content)
    assert message in refusal("detect.py", "--voc", tmp_path)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("detect.py --voc absent", "no folder absent/Annotations"),
        ("detect.py --save absent/net.params", "a folder that exists"),
        ("language_model.py --text absent.txt", "No such file"),
        ("language_model.py --text utf16.txt", "not UTF-8"),
        ("language_model.py --text empty.txt", "has 0 characters"),
        ("language_model.py --bptt 0", "--bptt must be positive"),
        ("gan.py --data ratings", "grey or RGB images"),
        ("gan.py --batch-size 5000", "do not fill a batch"),
        ("gan.py --out empty.txt", "File exists"),
    ],
)
def test_bad_input_gives_one_line(command, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "utf16.txt").write_text(TEXT, encoding="utf-16")
    (tmp_path / "empty.txt").touch()
    assert message in refusal(*command.split())
