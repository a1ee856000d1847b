"""Split names, folder layouts and links."""

import io

import mxnet as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hvdgluon.data.datasets import load_data
from hvdgluon.data.datasets.split_names import TEST, TRAIN, VALIDATION, parse_split
from hvdgluon.errors import UsageError

Image.new("L", (4, 4)).save(_file := io.BytesIO(), "PNG")
PNG = _file.getvalue()


def fill(root, *folders, count=5):
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            (root / folder / f"{number}.png").write_bytes(PNG)


def write_records(path, count):
    writer = mx.recordio.MXRecordIO(str(path), "w")
    for number in range(count):
        writer.write(mx.recordio.pack(mx.recordio.IRHeader(0, number % 2, number, 0), PNG))
    writer.close()


def arrays(split, count):
    return {f"x_{split}": np.random.rand(count, 2), f"y_{split}": np.arange(count) % 2}


def sizes(source):
    data = load_data(str(source))
    return len(data.train), len(data.test)


def save_splits(root, counts):
    """The same splits as folders, as RecordIO and as arrays."""
    (root / "records").mkdir()
    named = {}
    for split, count in counts.items():
        fill(root / "images" / split, "cat", "dog", count=count // 2)
        write_records(root / "records" / f"{split}.rec", count)
        named |= arrays(split, count)
    np.savez(root / "data.npz", **named)
    return root / "images", root / "records", root / "data.npz"


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("train", "valid"),
        ("seg_train", "seg_test"),
        ("Train", "Validation"),
        ("TRAIN", "DEV"),
        ("Training Data", "Testing Data"),
        ("trainset", "evalset"),
        ("petsTrain", "petsVal"),
        ("train2017", "val2017"),
        ("trainval", "held-out"),
        ("train_480_q95", "val_256_q90"),
    ],
)
def test_split_names_in_every_form(tmp_path, train, test):
    for source in (*save_splits(tmp_path, {train: 10, test: 4}), tmp_path / f"records/{train}.rec"):
        assert sizes(source) == (10, 4), source
    assert load_data(str(tmp_path / "images")).class_names == ["cat", "dog"]


@settings(derandomize=True, deadline=None)
@given(
    st.sampled_from([("train", TRAIN), ("training", TRAIN), ("dev", VALIDATION), ("eval", TEST)]),
    st.lists(st.sampled_from(["pets", "strain", "contest", "interval", "2017"]), max_size=3),
    st.integers(0, 3),
    st.sampled_from("_- ."),
    st.sampled_from([str.lower, str.upper, str.title]),
)
def test_a_split_is_a_whole_word_anywhere_in_a_name(spelling, rest, place, separator, case):
    word, split = spelling
    name = parse_split(case(separator.join([*rest[:place], word, *rest[place:]])))
    assert (name.split, name.rest) == (split, tuple(rest))
    assert parse_split(case(separator.join(rest))).split is None


def test_the_third_split_is_named_and_not_used(tmp_path):
    sources = save_splits(tmp_path, {"Train": 10, "dev": 4, "Test": 6})
    assert list(map(sizes, sources)) == [(10, 4), (10, 4), (10, 6)]
    images, records, npz = (load_data(str(source)).summary() for source in sources)
    assert "Did not use 'Test'. Passed over 6 files" in images
    assert "Passed over 1 file ('Test.rec')" in records
    assert "Did not use 'x_dev', 'y_dev'" in npz


@pytest.mark.parametrize("splits", [("train", "Training", "val"), ("train", "val", "valid")])
def test_two_names_for_one_split_are_refused(tmp_path, splits):
    for source in save_splits(tmp_path, dict.fromkeys(splits, 4)):
        with pytest.raises(UsageError, match=r"Training.*train|train.*Training|val.*valid"):
            load_data(str(source))


def test_records_pair_only_with_their_own_data_set(tmp_path):
    counts = {"pets_train": 10, "cars_train": 20, "cars_val": 6, "toystrain": 8, "toysval": 4}
    for name, count in counts.items():
        write_records(tmp_path / f"{name}.rec", count)
    found = [sizes(tmp_path / f"{name}.rec") for name in ("pets_train", "cars_train", "toystrain")]
    assert found == [(8, 2), (20, 6), (8, 4)]
    with pytest.raises(UsageError, match="several training splits"):
        load_data(str(tmp_path))


@pytest.mark.parametrize(
    "keys",
    [
        ("xtrain", "ytrain", "xval", "yval"),
        ("train_set_x", "train_set_y", "test_set_x", "test_set_y"),
        ("train", "train_labels", "test", "test_labels"),
        ("pixel_values", "labels", "eval_pixel_values", "eval_labels"),
    ],
)
def test_npz_keys(tmp_path, keys):
    values = [*arrays("train", 10).values(), *arrays("test", 4).values()]
    extras = {"label_names": ["a", "b"], "train_ids": np.arange(10), "test_size": 0.4}
    if keys[0] == "pixel_values":
        extras["ids"] = extras.pop("train_ids")
    np.savez(tmp_path / "data.npz", **dict(zip(keys, values, strict=True)), **extras)
    data = load_data(str(tmp_path / "data.npz"))
    assert (len(data.train), len(data.test), data.shape) == (10, 4, (2,))


@pytest.mark.parametrize(
    "keys",
    ["x y train", "x y train_label_counts", "x_train y_train test_ids", "x_train y_train test"],
)
def test_a_further_array_with_a_split_s_name_is_not_used(tmp_path, keys):
    inputs, labels, further = keys.split()
    x, y = arrays("train", 10).values()
    np.savez(tmp_path / "data.npz", **{inputs: x, labels: y, further: y > 0})
    assert sizes(tmp_path / "data.npz") == (8, 2)
    assert f"Did not use '{further}'" in load_data(str(tmp_path / "data.npz")).summary()


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("seg_train/seg_train/{} seg_test/seg_test/{} seg_pred/seg_pred", (10, 10)),
        ("archive/pets/train/{} archive/pets/test/{}", (10, 10)),
        ("pets/{}", (8, 2)),
        ("{}/train {}/Test", (10, 10)),
        ("train/{} test/unknown", (8, 2)),
        ("train/{} extra/{} Unlabeled_images", (8, 2)),
        ("train/{}/images val/images test/images", (8, 2)),
        ("train/{} trainval/{} trainval/bird val/cat/more", (10, 5)),
    ],
)
def test_folder_layouts(tmp_path, layout, expected):
    fill(tmp_path, *(folder.format(name) for folder in layout.split() for name in ("cat", "dog")))
    assert sizes(tmp_path) == expected
    assert load_data(str(tmp_path)).class_names == ["cat", "dog"]


def test_classes_may_have_a_split_s_word_in_their_names(tmp_path):
    fill(tmp_path, "bullet_train", "bullet_train/more", "bus", "test_tube")
    assert load_data(str(tmp_path)).class_names == ["bullet_train", "bus", "test_tube"]


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("training_set test_set", r"named like splits \(test_set, training_set\)"),
        ("val/cat val/dog test/cat test/dog", "no training split"),
        ("learn/cat learn/dog check/cat check/dog", "either level may be the classes"),
        ("train/steam train/diesel bus", "the training split, or a class like bus"),
        ("train_a/cat train_a/dog train_b/cat train_b/dog", "training splits: train_a, train_b"),
        ("train/cat train/dog val/Cat val/Dog", r"lacks: \['Cat', 'Dog'\]"),
    ],
)
def test_an_ambiguous_layout_is_refused(tmp_path, layout, message):
    fill(tmp_path, *layout.split(), count=2)
    with pytest.raises(UsageError, match=message):
        load_data(str(tmp_path))


def test_links_are_followed_and_no_folder_is_read_twice(tmp_path):
    fill(tmp_path, "data/cat", "store/dogs", "store/kittens")
    links = {
        "data/dog": "store/dogs",
        "data/cat/young": "store/kittens",
        "data/cat/young_again": "store/kittens",
        "data/cat/neighbour": "data/dog",
        "data/cat/top": "data",
        "data/cat/itself": "data/cat/itself",
        "store/dogs/back": "data/cat",
        "store/kittens/above": ".",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert np.bincount(load_data(str(tmp_path / "data")).train.labels).tolist() == [10, 5]


@pytest.mark.parametrize(("target", "message"), [("cat", "two classes"), ("gone", "not exist")])
def test_a_link_that_repeats_or_loses_a_class_is_refused(tmp_path, target, message):
    fill(tmp_path, "cat", "dog")
    (tmp_path / "kitten").symlink_to(target)
    with pytest.raises(UsageError, match=f"kitten.*{message}"):
        load_data(str(tmp_path))


def test_the_summary_says_what_was_read(tmp_path):
    fill(tmp_path / "training_set", "cat", "dog")
    fill(tmp_path / "test_set", "cat", "dog", count=2)
    for stray in ("two\nlines.txt", "training_set/cat/0.xml", ".DS_Store"):
        (tmp_path / stray).write_text("stray")
    assert load_data(str(tmp_path)).summary() == (
        "Read 14 samples of shape (1, 4, 4) in 2 classes ('cat', 'dog'): 10 for training from "
        "'training_set', 4 held out from 'test_set'. Inputs are standardised. "
        r"Passed over 2 files ('training_set/cat/0.xml', 'two\nlines.txt')."
    )
    assert load_data("ratings").summary() == (
        "Read 4,000 samples of shape (2,) in 2 classes ('dislikes', 'likes'): 3,200 for training, "
        "800 held out (a fifth of each class). Inputs are ids, not scaled."
    )
